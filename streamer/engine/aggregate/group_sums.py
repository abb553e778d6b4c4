"""The sums and metric values of each item group, such as a brand or a candidate source, within each segment.

- There can be many groups, so only the longest configured window and the unbounded window are kept.
- The sums are stored as exposure, with a group code instead of an item code.
- A report names the `max_groups` most served groups of each label, and adds the rest to the group `other`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray
from streamer.engine.aggregate.exposure import ExposureWindows, ItemAccumulator, PaneCheckpoint
from streamer.engine.aggregate.partial import (
    EXPOSURE_COLUMN_COUNT,
    GROUP_ITEM_COUNT,
    GROUP_VALUE_COUNT,
    GROUP_VALUE_SUM,
)
from streamer.engine.stores.items.groups import OTHER_GROUP, ItemGroups
from streamer.model.events import UNKNOWN_LABEL
from streamer.model.report import UNBOUNDED_WINDOW, GroupReport
from streamer.settings import Settings

# The sources of the sums. Their names are keys in snapshot files.
SERVED_SOURCE = "served"
SETTLING_SOURCE = "settled"
INTERACTION_SOURCE = "interacted"
INTERACTION_SEGMENT = 0  # Interactions have no segment, so all are stored under this index.
_UNBOUNDED_WINDOW_MS = 10 * 2**55  # A window of this length has a single pane, which never expires.


@dataclass(frozen=True)
class GroupSumsCheckpoint:
    windows: dict[str, dict[int, dict[int, PaneCheckpoint]]]  # by source, window length and pane start


class _Group(NamedTuple):
    label: str
    value: str


class _ReportLayout(NamedTuple):
    row_by_code: Array  # the row to which each group code is added
    groups: list[_Group]  # by row; row 0 has the codes that belong to no configured label


class GroupSums:
    def __init__(self, settings: Settings, item_groups: ItemGroups) -> None:
        longest_window = max(settings.windows, key=settings.windows.__getitem__)
        self._window_lengths = {
            longest_window: settings.windows[longest_window],
            UNBOUNDED_WINDOW: _UNBOUNDED_WINDOW_MS,
        }
        self._item_groups = item_groups
        self._max_groups = settings.max_groups
        sources = (SERVED_SOURCE, SETTLING_SOURCE, INTERACTION_SOURCE) if item_groups.labels else ()
        self._windows_by_source = {
            source: ExposureWindows(
                list(self._window_lengths.values()), ItemAccumulator(lambda: item_groups.names.code_limit)
            )
            for source in sources
        }

    def add_rows(self, source: str, timestamps: Array, segments: Array, sums: RaggedArray[Any], watermark: int) -> None:
        if self._windows_by_source:
            self._windows_by_source[source].add_rows(timestamps, segments, sums, watermark)

    def remove_segment(self, segment: int) -> None:
        for source in self._windows_by_source.keys() - {INTERACTION_SOURCE}:
            self._windows_by_source[source].remove_segment(segment)

    def build_reports(self, labels_by_segment: Mapping[int, dict[str, str]]) -> Iterator[GroupReport]:
        """All segments report the same groups: those that were served most in all segments together."""
        if not self._windows_by_source:
            return
        name_table = self._item_groups.names
        group_names = name_table.get_ids(np.arange(name_table.code_limit)).tolist()
        groups = [_Group(label, value) for label, _, value in (name.partition("=") for name in group_names)]
        for window, window_ms in self._window_lengths.items():
            overall_served = self._sum_by_code(SERVED_SOURCE, window_ms, list(labels_by_segment), len(groups))
            layout = self._select_reported_groups(groups, overall_served[:, GROUP_ITEM_COUNT])
            interactions = self._sum_by_row(INTERACTION_SOURCE, window_ms, INTERACTION_SEGMENT, layout)
            for segment, labels in labels_by_segment.items():
                served = self._sum_by_row(SERVED_SOURCE, window_ms, segment, layout)
                settled = self._sum_by_row(SETTLING_SOURCE, window_ms, segment, layout)
                for item_label in self._item_groups.labels:
                    label_groups = {row: group for row, group in enumerate(layout.groups) if group.label == item_label}
                    yield from _build_label_reports(
                        labels, window, label_groups, served, settled, interactions[:, GROUP_ITEM_COUNT]
                    )

    def create_checkpoint(self) -> GroupSumsCheckpoint:
        return GroupSumsCheckpoint(
            {source: windows.create_checkpoint() for source, windows in self._windows_by_source.items()}
        )

    def restore(self, checkpoint: GroupSumsCheckpoint, watermark: int) -> None:
        for source in self._windows_by_source.keys() & checkpoint.windows.keys():
            self._windows_by_source[source].restore(checkpoint.windows[source], watermark)

    def _sum_by_code(self, source: str, window_ms: int, segments: list[int], code_limit: int) -> Array:
        """Returns the sums of `segments` together, as [group code, column]."""
        windows = self._windows_by_source[source]
        sparse_sums = windows.merge_runs(windows.get_runs(window_ms, segments))
        dense_sums = np.zeros((code_limit, EXPOSURE_COLUMN_COUNT))
        dense_sums[sparse_sums.item] = sparse_sums.sums
        return dense_sums

    def _sum_by_row(self, source: str, window_ms: int, segment: int, layout: _ReportLayout) -> Array:
        """Returns the sums of `segment`, as [row of `layout`, column]."""
        sums = self._sum_by_code(source, window_ms, [segment], len(layout.row_by_code))
        return np.stack([np.bincount(layout.row_by_code, column, len(layout.groups)) for column in sums.T], axis=1)

    def _select_reported_groups(self, groups: list[_Group], serve_counts: Array) -> _ReportLayout:
        """Gives each label a row for each of its most served groups, and then one for the rest.

        `groups` and `serve_counts` are indexed by group code.
        """
        row_by_code = np.zeros(len(groups), np.int64)
        reported_groups = [_Group("", "")]
        for label in self._item_groups.labels:
            label_codes = [code for code, group in enumerate(groups) if group.label == label]
            ranking = sorted(
                (-serve_counts[code], groups[code].value, code)
                for code in label_codes
                if groups[code].value != OTHER_GROUP
            )
            other_row = len(reported_groups) + min(len(ranking), self._max_groups)
            row_by_code[label_codes] = other_row
            for _, _, code in ranking[: self._max_groups]:
                row_by_code[code] = len(reported_groups)
                reported_groups.append(groups[code])
            reported_groups.append(_Group(label, OTHER_GROUP))
        return _ReportLayout(row_by_code, reported_groups)


def _build_label_reports(
    segment_labels: dict[str, str],
    window: str,
    groups_by_row: dict[int, _Group],
    served: Array,
    settled: Array,
    interaction_counts: Array,
) -> Iterator[GroupReport]:
    """Yields the reports of one item label's groups, in one segment and window. The arrays are indexed by row."""
    rows = list(groups_by_row)
    total_served = served[rows, GROUP_ITEM_COUNT].sum()
    if not total_served:
        return
    total_relevant = settled[rows, GROUP_VALUE_SUM].sum()
    # An interaction gets its groups from the catalogue. For a label that only lists carry, they are all unknown.
    is_catalogue_label = any(
        interaction_counts[row] and group.value != UNKNOWN_LABEL for row, group in groups_by_row.items()
    )
    total_interactions = interaction_counts[rows].sum() if is_catalogue_label else 0
    for row, group in groups_by_row.items():
        serve_count = served[row, GROUP_ITEM_COUNT]
        if serve_count or (interaction_counts[row] and is_catalogue_label):
            yield GroupReport(
                labels=segment_labels,
                window=window,
                item_label=group.label,
                group=group.value,
                items=int(serve_count),
                exposure_share=float(serve_count / total_served),
                interaction_share=_divide_or_none(interaction_counts[row], total_interactions),
                relevant_share=_divide_or_none(settled[row, GROUP_VALUE_SUM], total_relevant),
                novelty=_divide_or_none(served[row, GROUP_VALUE_SUM], served[row, GROUP_VALUE_COUNT]),
                precision=_divide_or_none(settled[row, GROUP_VALUE_SUM], settled[row, GROUP_VALUE_COUNT]),
            )


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
