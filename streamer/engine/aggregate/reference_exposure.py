"""Compares the items that segments serve during an incident with those that they served before it.

- Recent exposure comes from up to three windows, of which the longest reaches back at most a day.
- For older periods there are *weekly summaries*: once a week, the top items of the longest window are saved.
- In a summary, the code 0, which no item has, holds the sums of all remaining items.
"""

from collections.abc import Callable

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.aggregate.exposure import ExposureWindows
from streamer.engine.aggregate.partial import EXPOSURE_COLUMN_COUNT, SERVE_COUNT, SURPRISAL_SUM, ItemExposure
from streamer.engine.aggregate.windows import PANES_PER_WINDOW
from streamer.model.drift import ItemShift
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS

type ItemDescriber = Callable[[Array], list[tuple[str, str | None]]]  # returns the id and title of each item code
WeeklySummaries = dict[
    int, dict[int, ItemExposure]
]  # by the timestamp at which a summary was taken, and then by segment

_MAX_REPORTED_ITEM_COUNT = 10
_MAX_SUMMARY_ITEM_COUNT = 300
_MAX_SUMMARY_COUNT = 2
_REMAINDER_CODE = 0
# Share changes are rounded, because their last digits depend on the order of summation and must not break ties.
_SHARE_DECIMALS = 12
_MIN_SHARE_CHANGE = 1e-12


def compute_reference_window_lengths(settings: Settings) -> list[int]:
    """Returns window lengths in ascending order.

    The longest is at most a day. It is shorter if it would retain item ids for much longer than `history` and
    `windows` do.
    """
    retention_ms = max(settings.history or DAY_MS, *settings.windows.values())
    return sorted({5 * MINUTE_MS, HOUR_MS, min(max(retention_ms, HOUR_MS), DAY_MS)})


class ReferenceExposure:
    def __init__(self, settings: Settings, exposure: ExposureWindows, describe_items: ItemDescriber) -> None:
        self.exposure = exposure
        # This dict is replaced and never mutated, so a checkpoint needs no copy.
        self.weekly_summaries: WeeklySummaries = {}
        self._window_lengths = compute_reference_window_lengths(settings)
        self._describe_items = describe_items

    def save_weekly_summary(self, timestamp: int, segment_limit: int) -> None:
        """Saves a summary of the longest window, and drops the oldest summaries beyond _MAX_SUMMARY_COUNT."""
        summary = {}
        for segment in range(segment_limit):
            exposure = self.exposure.merge_runs(self.exposure.get_runs(self._window_lengths[-1], [segment]))
            if len(exposure):
                summary[segment] = _summarize_top_items(exposure)
        retained_timestamps = sorted(self.weekly_summaries)[1 - _MAX_SUMMARY_COUNT :]
        self.weekly_summaries = {taken_at: self.weekly_summaries[taken_at] for taken_at in retained_timestamps} | {
            timestamp: summary
        }

    def sum_period(self, segments: list[int], start: int, end: int, now: int) -> ItemExposure:
        """Sums the panes that lie within [`start`, `end`). Each period comes from the shortest window that has it."""
        runs = []
        for window_ms in self._window_lengths:
            pane_ms = window_ms // PANES_PER_WINDOW
            covered_start = max(start, now - window_ms)
            first_pane_start = -(-covered_start // pane_ms) * pane_ms  # rounded up
            runs += self.exposure.get_runs(window_ms, segments, first_pane_start, end - pane_ms + 1)
            end = min(end, first_pane_start)
        return self.exposure.merge_runs(runs)

    def sum_oldest_summary(self, segments: list[int], timestamp: int) -> ItemExposure:
        """Sums `segments` in the oldest summary that has any of them and was taken by `timestamp`. May be empty."""
        for taken_at, summary in sorted(self.weekly_summaries.items()):
            runs = [summary[segment] for segment in segments if segment in summary]
            if runs and taken_at <= timestamp:
                return self.exposure.merge_runs(runs)
        return ItemExposure.make_empty()

    def compare_periods(self, before: ItemExposure, after: ItemExposure) -> tuple[tuple[ItemShift, ...], float]:
        """Returns the items whose share of the serves has changed most, and the mean change in surprisal.

        That mean is over the items that were served in both periods, each weighted by the smaller of its two shares.
        """
        if not len(before) or not len(after):
            return (), 0.0
        item_codes = np.union1d(before.item, after.item)
        is_item = item_codes != _REMAINDER_CODE
        sums = np.zeros((2, len(item_codes), EXPOSURE_COLUMN_COUNT))  # [before or after, item, column]
        sums[0, item_codes.searchsorted(before.item)] = before.sums
        sums[1, item_codes.searchsorted(after.item)] = after.sums
        shares = sums[:, :, SERVE_COUNT] / sums[:, :, SERVE_COUNT].sum(axis=1, keepdims=True)

        is_in_both = shares.all(axis=0) & is_item
        surprisal_change = 0.0
        if is_in_both.any():
            mean_surprisals = sums[:, is_in_both, SURPRISAL_SUM] / sums[:, is_in_both, SERVE_COUNT]
            weights = shares.min(axis=0)[is_in_both]
            surprisal_change = float(np.average(mean_surprisals[1] - mean_surprisals[0], weights=weights))

        share_changes = np.abs(shares[1] - shares[0]).round(_SHARE_DECIMALS) * is_item
        min_reported_change = max(np.sort(share_changes)[-_MAX_REPORTED_ITEM_COUNT:][0], _MIN_SHARE_CHANGE)
        rows = np.flatnonzero(share_changes >= min_reported_change)
        descriptions = self._describe_items(item_codes[rows])
        ranking = sorted(zip(-share_changes[rows], descriptions, shares.T[rows].tolist(), strict=True))  # ties by id
        item_shifts = tuple(
            ItemShift(item_id, title, share_before, share_after)
            for _, (item_id, title), (share_before, share_after) in ranking[:_MAX_REPORTED_ITEM_COUNT]
        )
        return item_shifts, surprisal_change

    def remove_segment(self, segment: int) -> None:
        """Removes `segment` from the summaries. The owner of `exposure` removes it from the windows."""
        self.weekly_summaries = {
            taken_at: {index: exposure for index, exposure in summary.items() if index != segment}
            for taken_at, summary in self.weekly_summaries.items()
        }

    def mark_items(self, is_in_use: Array) -> None:
        for summary in self.weekly_summaries.values():
            for exposure in summary.values():
                is_in_use[exposure.item] = True


def _summarize_top_items(exposure: ItemExposure) -> ItemExposure:
    """Keeps the _MAX_SUMMARY_ITEM_COUNT most served items, except for a tie at the cutoff, and sums the rest."""
    serve_counts = exposure.sums[:, SERVE_COUNT]
    max_omitted_count = np.sort(np.append(serve_counts, 0))[-_MAX_SUMMARY_ITEM_COUNT - 1 :][0]
    is_kept = serve_counts > max_omitted_count
    remainder = ItemExposure(np.array([_REMAINDER_CODE], np.int32), exposure.sums[~is_kept].sum(axis=0, keepdims=True))
    return ItemExposure.concat([exposure[is_kept], remainder])
