"""Computes the exposure metrics, such as coverage and Gini, for each segment and window.

Merging a window's sums by item is slow. The values are therefore cached, and each report refreshes as many as its work
budget allows: first the missing values, and then those that were computed longest ago.

*Uptake* is the count of relevant interactions by item. It is kept only if the metric `uptake_gini` is enabled.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from streamer.columnar.columns import Array, RaggedArray
from streamer.engine.aggregate.exposure import ExposureWindows, PaneCheckpoint
from streamer.engine.aggregate.partial import (
    COUNT,
    NORMALIZED_SUM,
    SERVE_COUNT,
    SUM,
    ExposureColumns,
    InteractionSums,
    ItemExposure,
)
from streamer.engine.metrics.exposure import compute_gini, measure_exposure

ALL_INTERACTIONS = -1  # the pseudo-segment whose uptake is all interactions, whether or not they follow a list
UPTAKE_GINI = "uptake_gini"
_REFRESH_OVERHEAD_ROWS = 5000  # Refreshing one entry costs at least as much as reading this many rows.


@dataclass(frozen=True)
class UptakeCheckpoint:
    panes: dict[int, dict[int, PaneCheckpoint]]


class ExposureMetrics:
    def __init__(self, metric_names: list[str], window_lengths: list[int], exposure: ExposureWindows) -> None:
        """`exposure` has the served items. It is only read here: the caller fills it and saves it."""
        self._metric_names = metric_names
        self._window_lengths = window_lengths
        self._exposure = exposure
        self._has_uptake = UPTAKE_GINI in metric_names
        self._uptake = ExposureWindows(window_lengths if self._has_uptake else [], exposure.accumulator)
        # Metric values by segment and window length, in the order in which they were computed.
        self._cache: dict[tuple[int, int], dict[str, float]] = {}

    def get_values(self, segment: int, window_ms: int) -> dict[str, float]:
        """Returns the cached values by metric name. A metric without a value is omitted."""
        return self._cache.get((segment, window_ms), {})

    def add_relevant_items(
        self, timestamps: Array, segments: Array, items: RaggedArray[ExposureColumns], watermark: int
    ) -> None:
        self._uptake.add_rows(timestamps, segments, items, watermark)

    def add_interactions(self, sums: InteractionSums, watermark: int) -> None:
        self._uptake.add_rows(sums.time, np.full(len(sums), ALL_INTERACTIONS, np.int32), sums.items, watermark)

    def refresh_values(self, length_sums: Mapping[int, Array], is_known_item: Array, work_budget: int | None) -> None:
        """Recomputes cache entries until `work_budget` rows have been read, or all of them if it is None.

        `length_sums[window_ms][segment]` is the SUM and COUNT of list lengths: the number of served items and of
        non-empty lists. Entries are dropped for other windows, and for segments without such a list.
        """
        if not self._metric_names:
            return
        required_keys = {
            (segment, window_ms)
            for window_ms, sums in length_sums.items()
            for segment in np.flatnonzero(sums[:, COUNT]).tolist()
        }
        if self._has_uptake:
            required_keys |= {(ALL_INTERACTIONS, window_ms) for window_ms in length_sums}
        cache = {key: values for key, values in self._cache.items() if key in required_keys}
        missing_keys = sorted(required_keys - cache.keys(), reverse=True)
        known_item_count = int(np.count_nonzero(is_known_item))
        read_row_count = 0
        for segment, window_ms in [*missing_keys, *cache]:
            if work_budget is not None and read_row_count >= work_budget:
                break
            exposure_runs = self._exposure.get_runs(window_ms, [segment])
            uptake_runs = self._uptake.get_runs(window_ms, [segment]) if self._has_uptake else []
            read_row_count += sum(map(len, exposure_runs + uptake_runs)) + _REFRESH_OVERHEAD_ROWS
            values = _compute_values(
                self._exposure.merge_runs(exposure_runs),
                self._uptake.merge_runs(uptake_runs),
                length_sums[window_ms][segment],
                is_known_item,
                known_item_count,
            )
            cache.pop((segment, window_ms), None)  # Inserting the key again moves it to the end.
            cache[segment, window_ms] = {name: values[name] for name in self._metric_names if name in values}
        self._cache = cache

    def remove_segment(self, segment: int) -> None:
        self._uptake.remove_segment(segment)
        for window_ms in self._window_lengths:
            self._cache.pop((segment, window_ms), None)

    def mark_items(self, is_in_use: Array) -> None:
        self._uptake.mark_items(is_in_use)

    def create_checkpoint(self) -> UptakeCheckpoint:
        return UptakeCheckpoint(self._uptake.create_checkpoint())

    def restore(self, checkpoint: UptakeCheckpoint, watermark: int) -> None:
        self._uptake.restore(checkpoint.panes, watermark)


def _compute_values(
    exposure: ItemExposure, uptake: ItemExposure, length_sums: Array, is_known_item: Array, known_item_count: int
) -> dict[str, float]:
    """Returns one segment's metric values in one window. `length_sums` is the SUM and COUNT of its list lengths."""
    values = {}
    serve_counts = exposure.sums[:, SERVE_COUNT]
    # The two totals differ if exposure metrics were enabled within the window, so that `exposure` is incomplete.
    if len(exposure) and serve_counts.sum() == length_sums[SUM]:
        normalized_sums = exposure.sums[:, NORMALIZED_SUM]
        is_known = is_known_item[exposure.item]
        values = measure_exposure(serve_counts, normalized_sums, is_known, known_item_count, length_sums[COUNT])
    uptake_counts = uptake.sums[is_known_item[uptake.item], SERVE_COUNT]
    if len(uptake_counts):
        values[UPTAKE_GINI] = compute_gini(uptake_counts, known_item_count)
    return values
