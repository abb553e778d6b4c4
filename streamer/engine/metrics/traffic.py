"""Traffic columns: summed like metrics, but not exported. Counters, drift detection and input checks read them."""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.listed_items import Items
from streamer.settings.values import SECOND_MS

# The names of the columns are keys in snapshots.
COLD_ITEMS_COLUMN = "strange_items"
COLD_USER_COLUMN = "strange_users"
INTERACTION_GAP_COLUMN = "silence"
SERVED_TRAFFIC_COLUMNS = (
    "lists",  # 1
    "length",  # L; no value for an empty list
    "log_users",  # ln N
    COLD_ITEMS_COLUMN,  # the share of cold items; no value while N is 0
    COLD_USER_COLUMN,  # 1 if the list names a user with no history; no value if it names none, or while N is 0
    "in_stall",  # 1 if a busy stream of interactions had been silent for longer than the feedback window
    INTERACTION_GAP_COLUMN,  # seconds since the latest interaction; no value before the first
    "state_age",  # seconds since the first interaction; no value before it
)
SETTLING_TRAFFIC_COLUMNS = (
    "unidentified",  # 1 if the list has neither user nor request id
    "stalled",  # 1 if its entire feedback window was in a stall
)


def compute_served_traffic(
    items: Items, time: Array, has_user: Array, in_stall: Array, interaction_times: Array
) -> list[Array]:
    """Returns the columns of SERVED_TRAFFIC_COLUMNS. `interaction_times` holds the latest times, sorted."""
    lists = items.lists
    user_count = np.where(lists.users > 0, lists.users, np.nan)
    previous_interaction_time = np.append(np.nan, interaction_times)[interaction_times.searchsorted(time)]
    return [
        np.ones(len(lists)),
        np.where(lists.length > 0, lists.length, np.nan),
        np.log(user_count),
        np.where(user_count > 0, items.reduce(items.cold), np.nan),
        np.where((user_count > 0) & has_user, lists.profile_size == 0, np.nan),
        in_stall,
        (time - previous_interaction_time) / SECOND_MS,
        (lists.state_age + time - lists.time) / SECOND_MS,
    ]
