"""Buffers list counts and outcome sums by serving time, until no further outcome can be credited to those lists.

An outcome can arrive days after its list, but the A/B test needs both in the stratum in which the list was served.

- Serving time is divided into *periods* of whole minutes. A period's key is its last millisecond.
- A period is complete once the watermark passes its end by the longest outcome window plus `feedback_grace`.
- Within one period, the lists of all variants have had the same time to earn outcomes. An incomplete period can
  therefore be compared too, without bias toward either arm.
"""

import numpy as np

from streamer.columnar.columns import Array, ensure_capacity
from streamer.engine.aggregate.partial import COUNT, SUM, USER_BUCKET_COUNT, SegmentRows
from streamer.engine.metrics.outcomes import DISCOVERY, OUTCOME_KINDS, OutcomeRate
from streamer.engine.metrics.plan import Stage
from streamer.settings import Settings
from streamer.settings.values import MINUTE_MS

_PERIODS_PER_WINDOW = 168  # A window of 7 days has periods of one hour.
_RATES_PER_OUTCOME = 3  # as in `declare_outcome_rates`: the count, the value and the count of discoveries
_LIST_COLUMNS = slice(0, 1)
_RATE_COLUMNS = slice(1, None)


class PendingOutcomes:
    def __init__(self, settings: Settings, stage: Stage[OutcomeRate]) -> None:
        """The first column of `stage` counts lists, and the others are the outcome rates."""
        longest_window_ms = max(outcome.window for outcome in settings.outcomes.values())
        self._stage = stage
        self._completion_delay_ms = longest_window_ms + settings.feedback_grace
        self._period_ms = max(longest_window_ms // _PERIODS_PER_WINDOW // MINUTE_MS, 1) * MINUTE_MS
        self._sums_by_period: dict[int, Array] = {}  # [segment, bucket, column]

    def add_lists(self, served: SegmentRows) -> None:
        self._accumulate(served, served.sums[:, COUNT, _LIST_COLUMNS], _LIST_COLUMNS)

    def add_outcomes(self, outcomes: SegmentRows) -> None:
        """`outcomes.time` must be the time at which each outcome's list was served."""
        row_count = len(outcomes)
        rate_count = len(self._stage.columns) - 1
        # [row, outcome, kind, count or value]
        sums_by_kind = outcomes.sums[:, SUM].reshape(row_count, rate_count // _RATES_PER_OUTCOME, len(OUTCOME_KINDS), 2)
        counts_and_values = sums_by_kind.sum(axis=2)
        discovery_counts = sums_by_kind[:, :, DISCOVERY, :1]
        rate_sums = np.concatenate([counts_and_values, discovery_counts], axis=2)
        self._accumulate(outcomes, rate_sums.reshape(row_count, rate_count), _RATE_COLUMNS)

    def pop_complete_rows(self, watermark: int) -> SegmentRows:
        """Removes and returns the sums of the periods that are complete at `watermark`."""
        complete_ends = [end for end in self._sums_by_period if end + self._completion_delay_ms < watermark]
        return self._convert_to_rows({end: self._sums_by_period.pop(end) for end in complete_ends})

    def get_incomplete_rows(self) -> SegmentRows:
        return self._convert_to_rows(self._sums_by_period)

    def remove_segment(self, segment: int) -> None:
        for sums in self._sums_by_period.values():
            sums[segment : segment + 1] = 0  # The slice is empty if the array is too short to have the segment.

    def create_checkpoint(self) -> dict[int, Array]:
        return {end: sums.copy() for end, sums in self._sums_by_period.items()}

    def restore(self, sums_by_period: dict[int, Array], saved_columns: list[str]) -> None:
        """Restores nothing if an outcome is new or redefined, because the saved lists lack some of its events."""
        if set(self._stage.saved_columns) <= set(saved_columns):
            self._sums_by_period = {
                end: np.array(self._stage.align_columns(sums, saved_columns, 0.0))
                for end, sums in sums_by_period.items()
            }

    def _accumulate(self, rows: SegmentRows, values: Array, columns: slice) -> None:
        """Adds each row of `values` to `columns` of the period, segment and bucket that `rows` gives for it."""
        period_ends = rows.time // self._period_ms * self._period_ms + self._period_ms - 1
        for end in np.unique(period_ends).tolist():
            is_in_period = period_ends == end
            sums = self._sums_by_period.get(end, np.zeros((1, USER_BUCKET_COUNT, len(self._stage.columns))))
            sums = ensure_capacity(sums, rows.segment.max() + 1)
            np.add.at(
                sums[:, :, columns], (rows.segment[is_in_period], rows.bucket[is_in_period]), values[is_in_period]
            )
            self._sums_by_period[end] = sums

    def _convert_to_rows(self, sums_by_period: dict[int, Array]) -> SegmentRows:
        """Returns a row for each period, segment and bucket that has lists, in time order.

        Every column's count is the list count, so that each mean is a rate per list.
        """
        empty_sums = np.empty((0, 2, len(self._stage.columns)))
        chunks = [SegmentRows(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.uint8), empty_sums)]
        for end, period_sums in sorted(sums_by_period.items()):
            segments, buckets = np.nonzero(period_sums[:, :, _LIST_COLUMNS.start])
            sums = period_sums[segments, buckets]
            counts = np.broadcast_to(sums[:, _LIST_COLUMNS], sums.shape)
            chunks.append(
                SegmentRows(
                    np.full(len(sums), end),
                    segments.astype(np.int32),
                    buckets.astype(np.uint8),
                    np.stack([sums, counts], axis=1),
                )
            )
        return SegmentRows.concat(chunks)
