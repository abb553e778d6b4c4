"""Estimates how fast popular items are replaced, and suggests values of `history` and `fresh_for` to match.

The match probability at a lag is the probability that two interactions that far apart have the same item. The
half-life is the shortest lag from which that probability stays at or below half of its value at a lag of one hour.
The estimate does not use the time at which an item first appears, so the start of the log does not bias it.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import compute_fingerprints
from streamer.model.events import ERASURE, UNLIMITED, InteractionBatch
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS

_MAX_SAMPLE_SIZE = 200_000
_LAGS_HOURS = (2, 3, 4, 6, 9, 12, 18, 24, 36, 48, 72, 96, 120, 168, 240, 336, 504, 720)
_MIN_MATCH_COUNT = 200  # With fewer pairs that have the same item, the estimated probability is too noisy.
_HISTORY_HALF_LIVES = 4
_FRESH_FOR_HALF_LIVES = 2
_WARNING_RATIO = 3  # There is a warning only if a setting is at least this multiple of its suggested value.


class TurnoverEstimator:
    """Keeps a uniform sample of the interactions. Whenever it exceeds _MAX_SAMPLE_SIZE, the sampling rate is halved."""

    def __init__(self) -> None:
        # Each chunk has a column for each interaction, and three rows: hour, user fingerprint and item fingerprint.
        self._sample_chunks = [np.empty((3, 0), np.int64)]
        self._sample_size = 0
        self._sampling_rate = 1.0
        self._rng = np.random.default_rng(0)

    def add_interactions(self, interactions: InteractionBatch) -> None:
        is_sampled = self._rng.random(len(interactions)) < self._sampling_rate
        row_indices = np.flatnonzero(is_sampled & (interactions.kind != ERASURE))
        hours = interactions.time[row_indices] // HOUR_MS
        user_keys = compute_fingerprints(interactions.user)[row_indices]
        item_keys = compute_fingerprints(interactions.item)[row_indices]
        self._sample_chunks.append(np.stack([hours, user_keys, item_keys]))
        self._sample_size += len(row_indices)
        while self._sample_size > _MAX_SAMPLE_SIZE:
            sample = np.concatenate(self._sample_chunks, axis=1)[:, self._rng.random(self._sample_size) < 0.5]
            self._sample_chunks = [sample]
            self._sample_size = sample.shape[1]
            self._sampling_rate /= 2

    def estimate_half_life_ms(self) -> int | None:
        """Returns None if there is too little data, or the probability does not halve within half of the log's span."""
        hours, item_codes = self._select_first_interactions()
        if not len(hours):
            return None
        max_lag_hours = (np.percentile(hours, 99) - np.percentile(hours, 1)) / 2
        hours = hours - hours.min()
        # The stride is so large that adding a lag to the key of one item never gives a key of another.
        item_stride = hours.max() + _LAGS_HOURS[-1] + 1
        item_hour_histogram = np.unique(item_codes * item_stride + hours, return_counts=True)
        hour_histogram = np.unique(hours, return_counts=True)

        baseline_match_count = _count_pairs(*item_hour_histogram, lag=1)
        if baseline_match_count < _MIN_MATCH_COUNT:
            return None
        baseline_probability = baseline_match_count / _count_pairs(*hour_histogram, lag=1)

        # The search starts at the longest lag, because with a daily cycle of interests the probability rises again.
        half_life_ms = None
        for lag in reversed([lag for lag in _LAGS_HOURS if lag <= max_lag_hours]):
            expected_match_count = baseline_probability * _count_pairs(*hour_histogram, lag=lag)
            if expected_match_count < _MIN_MATCH_COUNT:
                continue
            if _count_pairs(*item_hour_histogram, lag=lag) > expected_match_count / 2:
                break
            half_life_ms = lag * HOUR_MS
        return half_life_ms

    def _select_first_interactions(self) -> tuple[Array, Array]:
        """Returns the hour and a dense item code of each user's first interaction with each item.

        A repeated interaction says nothing about the item's popularity. All anonymous interactions are included.
        """
        hours, user_keys, item_keys = np.concatenate(self._sample_chunks, axis=1)
        order = np.lexsort([hours, user_keys, item_keys])
        hours, user_keys, item_keys = hours[order], user_keys[order], item_keys[order]
        is_new_item = np.diff(item_keys, prepend=0) != 0
        is_new_user = np.diff(user_keys, prepend=0) != 0
        is_anonymous = user_keys == 0
        is_first = is_new_item | is_new_user | is_anonymous
        return hours[is_first], np.cumsum(is_new_item)[is_first]


def describe_half_life(half_life_ms: int) -> str:
    return f"items turn over: their popularity has a half-life of about {_format_duration(half_life_ms)}"


def suggest_history_settings(half_life_ms: int, settings: Settings) -> str | None:
    """Returns a warning with suitable values if `history` or `fresh_for` is much too long, and otherwise None."""
    suggested_durations_ms = {
        "history": max(_HISTORY_HALF_LIVES * half_life_ms, DAY_MS),
        "fresh_for": _FRESH_FOR_HALF_LIVES * half_life_ms,
    }
    if all(
        (getattr(settings, name) or UNLIMITED) < _WARNING_RATIO * duration_ms
        for name, duration_ms in suggested_durations_ms.items()
    ):
        return None
    assignments = [f"{name} to {_format_duration(duration_ms)}" for name, duration_ms in suggested_durations_ms.items()]
    return (
        "popularity is counted over a much longer period than items stay popular, so currently popular items look "
        f"novel and old items look popular: set {' and '.join(assignments)}"
    )


def _count_pairs(keys: Array, counts: Array, lag: int) -> float:
    """Returns the number of pairs of rows whose keys differ by `lag`, from a histogram with sorted, distinct `keys`."""
    partner_indices = np.minimum(keys.searchsorted(keys + lag), len(keys) - 1)
    partner_counts = np.where(keys[partner_indices] == keys + lag, counts[partner_indices], 0)
    return float(counts @ partner_counts)


def _format_duration(duration_ms: int) -> str:
    return f"{duration_ms // HOUR_MS}h" if duration_ms % DAY_MS else f"{duration_ms // DAY_MS}d"
