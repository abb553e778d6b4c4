"""Recognizes that one traffic group's lists have moved to a *neighbor*, whose labels differ in one value.

Segments that differ only in rollout labels are one group. These tests are for a label of any other name, such as
`build`, which only the traffic can tell from a label such as `surface`.
"""

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.engine.drift.time_units import MINUTES_PER_DAY, MINUTES_PER_HOUR
from streamer.engine.drift.traffic.counts import REFERENCE_DAYS, RING_MINUTES, get_list_counts
from streamer.engine.drift.traffic.silence import MARGIN_MINUTES

MIN_MOVED_SHARE = 0.25  # of the lists that the silent group is missing
MIN_GROWTH_FACTOR = 1.5

REPLACEMENT_PERIOD_MINUTES = MINUTES_PER_HOUR  # A new group can replace another one during this time.
REPLACED_LOOKBACK_MINUTES = 4 * MINUTES_PER_DAY
REPLACED_MIN_SILENT_MINUTES = 3
REPLACED_SILENCE_FACTOR = 2
REPLACED_MIN_MISSING_LISTS = 12


def are_neighbors(labels: dict[str, str], other_labels: dict[str, str]) -> bool:
    return sum(value != other_labels[name] for name, value in labels.items()) == 1


def has_taken_over(neighbor: Record, silent_group: Record, minute: int) -> bool:
    """Returns whether `neighbor` has the lists of the window in which `silent_group` fired the silence rule.

    The window is compared with the latest day on which `silent_group` had lists at that time. The neighbor's rate must
    have grown by half, and by a quarter of the missing rate. It must also have had no lists then, or be a recent
    addition, so that the ordinary variation of an established surface does not hide a silence.
    """
    start_minute = minute - int(silent_group["incident_window_minutes"])
    offset = MINUTES_PER_DAY
    while not get_list_counts(silent_group, start_minute - offset, minute - offset).any():  # The rule found such a day.
        offset += MINUTES_PER_DAY
    range_start = start_minute - offset - MARGIN_MINUTES
    range_end = minute - offset + MARGIN_MINUTES

    missing_rate = get_list_counts(silent_group, range_start, range_end).mean()
    previous_rate = get_list_counts(neighbor, range_start, range_end).mean()
    rate = get_list_counts(neighbor, start_minute, minute).mean()
    has_grown = rate >= max(MIN_GROWTH_FACTOR * previous_rate, previous_rate + MIN_MOVED_SHARE * missing_rate)
    recent_start_minute = max(silent_group["first_minute"] + MINUTES_PER_DAY, minute - REFERENCE_DAYS * MINUTES_PER_DAY)
    return bool(has_grown and (previous_rate == 0 or neighbor["first_minute"] >= recent_start_minute))


def list_active_minutes(site: Record, minute: int) -> Array:
    """Returns the minutes of the last four days in which the site had events."""
    minutes = np.arange(minute - REPLACED_LOOKBACK_MINUTES, minute)
    return np.asarray(minutes[site["event_counts"][minutes % RING_MINUTES] > 0])


def has_replaced(new_group: Record, neighbor: Record, active_minutes: Array) -> bool:
    """Returns whether `neighbor` has stopped since about when `new_group` began, and `new_group` has its lists.

    Only the site's `active_minutes` count, so that a pause or a night changes nothing. The reference is the neighbor's
    last 60 of them before that. Its silence must be over twice the longest there, and lack 12 lists at that rate.
    """
    silent_minutes = active_minutes[active_minutes >= neighbor["silence_start_minute"]]
    if not REPLACED_MIN_SILENT_MINUTES <= len(silent_minutes) <= REPLACEMENT_PERIOD_MINUTES:
        return False
    reference_end_minute = min(neighbor["silence_start_minute"], new_group["first_minute"])
    reference_minutes = active_minutes[active_minutes < reference_end_minute][-MINUTES_PER_HOUR:]
    reference_counts = neighbor["list_counts"][reference_minutes % RING_MINUTES]
    missing_list_count = reference_counts.sum() / MINUTES_PER_HOUR * len(silent_minutes)
    moved_list_count = new_group["list_counts"][silent_minutes % RING_MINUTES].sum()
    return bool(
        len(silent_minutes) > REPLACED_SILENCE_FACTOR * _find_longest_gap_minutes(reference_counts)
        and missing_list_count >= REPLACED_MIN_MISSING_LISTS
        and moved_list_count >= MIN_MOVED_SHARE * missing_list_count
    )


def _find_longest_gap_minutes(list_counts: Array) -> int:
    """Returns the length of the longest run of zeros.

    >>> _find_longest_gap_minutes(np.array([0, 3, 0, 0, 1]))
    2
    """
    return int(np.diff(np.flatnonzero(list_counts), prepend=-1, append=len(list_counts)).max()) - 1
