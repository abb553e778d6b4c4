"""The reference detector: a simple step test that raises critical alerts on drops in novelty, from the eighth day on.

Each user contributes at most one observation per 15 minutes. The mean of the latest 4 to 128 observations is compared
with the mean of the 300 before them. An alert needs a drop of over 15% that is also 1.8 times the median of the last
21 days' largest drops. Further alerts are suppressed until three hours pass without such a drop. The test has no
warnings, does not resolve incidents and reports no cause.
"""

import numpy as np
import pandas as pd

from benchmarks.drift.logs import DAY_SECONDS, HOUR_SECONDS
from benchmarks.drift.recommenders import ServedLists

_VISIT_SECONDS = 15 * 60
_WINDOW_SIZES = (4, 8, 16, 32, 64, 128)
_BASELINE_SIZE = 300
_CALIBRATION_DAYS = 21
_THRESHOLD_FACTOR = 1.8
_MIN_DROP = 0.15
_SUPPRESSION_SECONDS = 3 * HOUR_SECONDS
WARM_UP_DAYS = 7


def compute_visit_start_mask(lists: ServedLists) -> np.ndarray:
    """Marks each list that starts a visit. A visit is _VISIT_SECONDS of one user's lists."""
    visit_ends: dict[int, int] = {}
    is_visit_start = np.zeros(len(lists.timestamps), bool)
    for index, (timestamp, user) in enumerate(zip(lists.timestamps.tolist(), lists.users.tolist(), strict=True)):
        if timestamp >= visit_ends.get(user, 0):
            visit_ends[user] = timestamp + _VISIT_SECONDS
            is_visit_start[index] = True
    return is_visit_start


def run_step_test(lists: ServedLists, novelty: np.ndarray) -> np.ndarray:
    """Returns the timestamps of the alerts, given the `novelty` of each list."""
    is_observation = compute_visit_start_mask(lists)
    timestamps = lists.timestamps[is_observation]
    observations = pd.Series(novelty[is_observation]).fillna(0)
    day_indices = (timestamps - timestamps[0]) // DAY_SECONDS
    exceeds_threshold = np.zeros(len(timestamps), bool)
    for window_size in _WINDOW_SIZES:
        baseline = observations.rolling(_BASELINE_SIZE).mean().shift(window_size)
        drops = 1 - observations.rolling(window_size).mean() / baseline
        daily_max_drops = drops[drops > 0].groupby(day_indices[drops > 0]).max().reindex(range(1, day_indices[-1] + 1))
        median_max_drops = daily_max_drops.rolling(_CALIBRATION_DAYS, min_periods=1).median().shift(1)
        thresholds = np.maximum(_THRESHOLD_FACTOR * median_max_drops.reindex(day_indices).to_numpy(), _MIN_DROP)
        exceeds_threshold |= (day_indices >= WARM_UP_DAYS) & (drops.to_numpy() > thresholds)
    drop_timestamps = timestamps[exceeds_threshold]
    return drop_timestamps[np.diff(drop_timestamps, prepend=0) > _SUPPRESSION_SECONDS]
