"""Measures the evidence that the two streams' timestamps differ by a given offset.

A click's lag is its timestamp minus that of a list with the same join key. Lags are grouped into quarters of an hour,
since every zone's offset is a multiple of that. If the clocks agree, most lags are in quarter 0.

A click and a list may also share a key by chance, or the click may really come hours later. So each click has a
control: the timestamp of another click from the same hour. This gives a paired sign test for each quarter. A click has
the sign +1 if its lag is in the range of typical click delays within that quarter and its control's lag is not, and -1
in the opposite case. Unless clicks follow their lists closely at that offset, the signs cancel out.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from streamer.columnar.columns import Array, Columns, compute_offsets
from streamer.diagnostics.timezone.sample import SampledRows
from streamer.settings.values import HOUR_MS, MINUTE_MS, SECOND_MS

QUARTER_HOUR_MS = 15 * MINUTE_MS
_MAX_CLOCK_SKEW_MS = 150 * SECOND_MS  # A quarter starts this much early, because clocks are never exact.
# The edges of the delay bins within a quarter. They are dense near a delay of 0, where the clicks begin.
_BIN_EDGES_MS = np.array(
    [
        -_MAX_CLOCK_SKEW_MS,
        *(-64_000 // 4 ** np.arange(4)),
        0,
        *(250 * 2 ** np.arange(12)),
        QUARTER_HOUR_MS - _MAX_CLOCK_SKEW_MS,
    ]
)
_BIN_COUNT = len(_BIN_EDGES_MS) + 1  # The first and the last bin are outside the quarter.
# Each (first, last) range of bins within the quarter, and a matrix of which bins each range includes.
_BIN_RANGES = list(combinations_with_replacement(range(1, _BIN_COUNT - 1), 2))
_IS_BIN_IN_RANGE = np.array([[first <= index <= last for index in range(_BIN_COUNT)] for first, last in _BIN_RANGES])
_MAX_PAIR_COUNT = 400_000
_MIN_CLICK_COUNT_TO_SHUFFLE = 8


@dataclass(frozen=True, eq=False)
class SignedClicks(Columns):
    """The observations of the sign test for one quarter. Ties are omitted."""

    click_index: Array  # a row of the sampled clicks
    list_index: Array  # a row of the sampled lists
    sign: Array  # +1 or -1


class PairLags:
    """The observed lag and the control lag of each pair of a click and a list with the same join key."""

    def __init__(self, clicks: SampledRows, lists: SampledRows) -> None:
        matched_click_indices, pair_matches, self._list_indices = _join_keys(clicks.key, lists.key)
        self._click_indices = matched_click_indices[pair_matches]
        click_timestamps = clicks.timestamp[matched_click_indices]
        list_timestamps = lists.timestamp[self._list_indices]
        self._observed_lags_ms = click_timestamps[pair_matches] - list_timestamps
        self._control_lags_ms = _draw_control_timestamps(click_timestamps)[pair_matches] - list_timestamps
        self._observed_quarters = _convert_to_quarters(self._observed_lags_ms)
        self._control_quarters = _convert_to_quarters(self._control_lags_ms)

    def find_quarters(self, min_pair_count: int) -> list[int]:
        """Returns the quarters that have at least `min_pair_count` observed lags."""
        quarters, pair_counts = np.unique(self._observed_quarters, return_counts=True)
        return list(map(int, quarters[pair_counts >= min_pair_count]))

    def compute_signs(self, quarter: int) -> SignedClicks:
        pairs = np.flatnonzero((self._observed_quarters == quarter) | (self._control_quarters == quarter))
        offset_ms = quarter * QUARTER_HOUR_MS
        observed_bins = _BIN_EDGES_MS.searchsorted(self._observed_lags_ms[pairs] - offset_ms, "right")
        control_bins = _BIN_EDGES_MS.searchsorted(self._control_lags_ms[pairs] - offset_ms, "right")
        first_bin, last_bin = _find_typical_delay_range(observed_bins, control_bins)
        is_observed_typical = (first_bin <= observed_bins) & (observed_bins <= last_bin)
        is_control_typical = (first_bin <= control_bins) & (control_bins <= last_bin)
        signs = is_observed_typical.astype(int) - is_control_typical
        pairs, signs = pairs[signs != 0], signs[signs != 0]
        # A click is one observation, however many lists share its key. The pairs of one click are adjacent.
        click_starts = np.flatnonzero(np.diff(self._click_indices[pairs], prepend=-1))
        first_pairs = pairs[click_starts]
        click_signs = np.sign(np.add.reduceat(signs, click_starts))
        signed_clicks = SignedClicks(self._click_indices[first_pairs], self._list_indices[first_pairs], click_signs)
        return signed_clicks[click_signs != 0]


def _convert_to_quarters(lags_ms: Array) -> Array:
    return np.asarray(np.clip((lags_ms + _MAX_CLOCK_SKEW_MS) // QUARTER_HOUR_MS, -128, 127).astype(np.int8))


def _find_typical_delay_range(observed_bins: Array, control_bins: Array) -> tuple[int, int]:
    """Returns the first and the last bin of the range that maximizes the sign test's z = (p - n) / sqrt(p + n + 1).

    p counts the pairs with only the observed lag in the range, and n those with only the control lag in it.
    """
    flat_counts = np.bincount(observed_bins * _BIN_COUNT + control_bins, minlength=_BIN_COUNT**2)
    pair_counts = flat_counts.reshape(_BIN_COUNT, _BIN_COUNT)
    positive_counts = (_IS_BIN_IN_RANGE @ pair_counts * ~_IS_BIN_IN_RANGE).sum(axis=1)
    negative_counts = (_IS_BIN_IN_RANGE @ pair_counts.T * ~_IS_BIN_IN_RANGE).sum(axis=1)
    z_scores = (positive_counts - negative_counts) / np.sqrt(positive_counts + negative_counts + 1)
    first_bin, last_bin = _BIN_RANGES[np.argmax(z_scores)]
    return first_bin, last_bin


def _join_keys(click_keys: Array, list_keys: Array) -> tuple[Array, Array, Array]:
    """Pairs clicks and lists with equal keys, up to _MAX_PAIR_COUNT pairs.

    Returns the indices of the matched clicks and, for each pair, an index into those and the index of its list.
    """
    click_order, list_order = click_keys.argsort(), list_keys.argsort()
    click_keys, list_keys = click_keys[click_order], list_keys[list_order]
    list_starts = list_keys.searchsorted(click_keys)
    list_counts = list_keys.searchsorted(click_keys, "right") - list_starts
    # A click with fewer candidate lists is more informative, so those are taken first.
    matches = np.flatnonzero(list_counts)[list_counts[list_counts > 0].argsort()]
    matches = matches[list_counts[matches].cumsum() <= _MAX_PAIR_COUNT]
    pair_matches = np.repeat(np.arange(len(matches)), list_counts[matches])
    pair_to_list_shifts = list_starts[matches] - compute_offsets(list_counts[matches])[:-1]
    sorted_list_indices = pair_to_list_shifts[pair_matches] + np.arange(len(pair_matches))
    return click_order[matches], pair_matches, list_order[sorted_list_indices]


def _draw_control_timestamps(timestamps: Array) -> Array:
    """Shuffles the timestamps within each hour. In an hour with few clicks, it draws uniform ones instead."""
    rng = np.random.default_rng(0)
    hours = timestamps // HOUR_MS
    uniform_timestamps = hours * HOUR_MS + rng.integers(HOUR_MS, size=len(timestamps))
    shuffled_timestamps = np.empty_like(timestamps)
    shuffled_timestamps[hours.argsort()] = timestamps[uniform_timestamps.argsort()]
    _, hour_codes, click_counts = np.unique(hours, return_inverse=True, return_counts=True)
    return np.where(click_counts[hour_codes] < _MIN_CLICK_COUNT_TO_SHUFFLE, uniform_timestamps, shuffled_timestamps)
