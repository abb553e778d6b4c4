"""Maps segments to series. An observation counts in its segment's series, and in that of its *model group*.

A model group, or *group* in this package, is all models that have the same other labels, and has the label `model="*"`.
Segments that differ only in rollout labels are each other's *siblings*. A shadow model's lists are shown to nobody,
so it has no group or siblings.

Invariants:
- `series_by_row[row].record` is a view of `table[row]`. Growing the table replaces all of these views.
- The population is in POPULATION_ROW, and is the first value of `series_by_row`.
- A row of `table` that is not in `series_by_row` is all zeros.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from streamer.columnar.columns import Array, Record, ensure_capacity
from streamer.engine.aggregate.segments import OTHER_SEGMENT
from streamer.engine.drift.observations import NO_SERIES, POPULATION_ROW
from streamer.engine.drift.series import SERIES_DTYPE
from streamer.engine.drift.thresholds import POPULATION_METRIC, build_thresholds
from streamer.engine.metrics.plan import MetricPlan
from streamer.model.drift import Incident
from streamer.settings import Settings

MODEL_LABEL = "model"
VERSION_LABEL = "version"
ALL_MODELS = "*"

_MAX_SERIES_PER_OBSERVATION = 2  # the group's and the segment's

type _SeriesKey = tuple[str, frozenset[tuple[str, str]]]  # the metric and the labels


class RolloutLabels:
    """The labels that say what serves a list rather than where: `model`, `version` and the `variant_label` setting."""

    def __init__(self, settings: Settings) -> None:
        self._names = {MODEL_LABEL, VERSION_LABEL, settings.variant_label}
        self.model_labels = tuple(name for name in settings.labels if name in self._names - {VERSION_LABEL})

    def mask(self, labels: dict[str, str]) -> dict[str, str]:
        """Returns `labels` with `*` for each rollout label."""
        return {name: ALL_MODELS if name in self._names else value for name, value in labels.items()}


@dataclass(eq=False)
class MonitoredSeries:
    """A series' record, together with the Python objects that do not fit into the table."""

    row: int
    labels: dict[str, str]
    metric: str
    incidents: tuple[Incident, ...] = ()  # oldest first
    record: Record = None
    segments: list[int] = field(default_factory=list)  # the segments whose observations it counts
    # One list that the group shares: the group's series of this metric, and then each model's. A segment that is in no
    # group has only its own series here, and the population has none.
    group_series: list[MonitoredSeries] = field(default_factory=list)
    # One list that siblings share: the series of this metric of each of them. It is empty for a shadow model.
    rollout_series: list[MonitoredSeries] = field(default_factory=list)

    def get_group(self) -> MonitoredSeries:
        """Returns the series of all models in the group together, or this series if it is in no group."""
        return self.group_series[0] if self.group_series else self

    def get_group_members(self) -> list[MonitoredSeries]:
        """Returns the series of each model in the group, sorted by model."""
        return sorted(self.group_series[1:], key=lambda member: member.labels[MODEL_LABEL])


class SeriesRegistry:
    def __init__(self, settings: Settings, plan: MetricPlan) -> None:
        self._metrics = plan.monitored_metrics
        self._shadow_models = settings.shadow_models
        self._thresholds_by_metric = {
            metric: build_thresholds(metric, settings, plan) for metric in (POPULATION_METRIC, *plan.monitored_metrics)
        }
        self._series_by_key: dict[_SeriesKey, MonitoredSeries] = {}
        self._rollout_series_by_key: dict[_SeriesKey, list[MonitoredSeries]] = {}  # by masked labels
        self.rollout_labels = RolloutLabels(settings)
        self.labels_by_segment: dict[int, dict[str, str]] = {}
        self.table: Array = np.zeros(1, SERIES_DTYPE)
        self.series_by_row = {POPULATION_ROW: MonitoredSeries(POPULATION_ROW, {}, POPULATION_METRIC)}
        # [segment, metric]: the rows of `table` in which an observation counts, padded with NO_SERIES
        self.series_rows: Array = np.zeros((1, len(self._metrics), _MAX_SERIES_PER_OBSERVATION), np.int64)
        self.relink_segments()

    @property
    def population(self) -> MonitoredSeries:
        return self.series_by_row[POPULATION_ROW]

    def list_series(self) -> list[MonitoredSeries]:
        """Returns all series, with the population first."""
        return list(self.series_by_row.values())

    def list_rollout_series(self, labels: dict[str, str], metric: str) -> list[MonitoredSeries]:
        """Returns the sorted series of `metric` of the segments that differ from `labels` only in rollout labels."""
        rollout_series = self._rollout_series_by_key.get(_make_key(self.rollout_labels.mask(labels), metric), [])
        return sorted(rollout_series, key=lambda monitored: tuple(monitored.labels.values()))

    def add_segment(self, segment: int, labels: dict[str, str]) -> None:
        """Links `segment` to its series of each monitored metric, and creates those that do not exist."""
        self.labels_by_segment[segment] = labels
        self.series_rows = ensure_capacity(self.series_rows, segment + 1)
        label_sets = [labels | {MODEL_LABEL: ALL_MODELS}, labels] if self._has_group(segment, labels) else [labels]
        for metric_index, metric in enumerate(self._metrics):
            linked_series = [self._get_or_create_series(label_set, metric) for label_set in label_sets]
            group_series = linked_series[0].group_series
            for index, monitored in enumerate(linked_series):
                self.series_rows[segment, metric_index, index] = monitored.row
                monitored.group_series = group_series
                if not monitored.segments:
                    group_series.append(monitored)
                monitored.segments.append(segment)
            if labels.get(MODEL_LABEL) not in (ALL_MODELS, *self._shadow_models):
                self._link_siblings(linked_series)

    def relink_segments(self) -> list[MonitoredSeries]:
        """Rebuilds all links from `labels_by_segment`. Returns the unused series, which the caller must remove."""
        self.series_rows[:] = NO_SERIES
        self._series_by_key = {}
        self._rollout_series_by_key = {}
        for monitored in self.series_by_row.values():
            monitored.record = self.table[monitored.row]
            monitored.segments = []
            monitored.group_series = []
            monitored.rollout_series = []
            self._series_by_key[_make_key(monitored.labels, monitored.metric)] = monitored
        self.population.record["thresholds"] = self._thresholds_by_metric[POPULATION_METRIC]
        for segment, labels in self.labels_by_segment.items():
            self.add_segment(segment, labels)
        self._series_by_key = {key: monitored for key, monitored in self._series_by_key.items() if monitored.segments}
        return [monitored for monitored in self.list_series()[1:] if not monitored.segments]

    def remove_series(self, monitored: MonitoredSeries) -> None:
        del self.series_by_row[monitored.row]
        self.table[monitored.row] = 0

    def _link_siblings(self, linked_series: list[MonitoredSeries]) -> None:
        """`linked_series` ends with one segment's series, which is added to its siblings."""
        segment_series = linked_series[-1]
        key = _make_key(self.rollout_labels.mask(segment_series.labels), segment_series.metric)
        rollout_series = self._rollout_series_by_key.setdefault(key, [])
        rollout_series.append(segment_series)
        for monitored in linked_series:
            monitored.rollout_series = rollout_series

    def _has_group(self, segment: int, labels: dict[str, str]) -> bool:
        if segment == OTHER_SEGMENT and len(labels) > 1:  # The overflow segment mixes surfaces, so no group fits it.
            return False
        return labels.get(MODEL_LABEL) not in (None, ALL_MODELS, *self._shadow_models)

    def _get_or_create_series(self, labels: dict[str, str], metric: str) -> MonitoredSeries:
        key = _make_key(labels, metric)
        if key not in self._series_by_key:
            self._series_by_key[key] = self._create_series(labels, metric)
        monitored = self._series_by_key[key]
        monitored.record["thresholds"] = self._thresholds_by_metric[metric]
        monitored.record["is_group"] = labels.get(MODEL_LABEL) == ALL_MODELS
        return monitored

    def _create_series(self, labels: dict[str, str], metric: str) -> MonitoredSeries:
        free_row = next(row for row in itertools.count() if row not in self.series_by_row)
        table = ensure_capacity(self.table, free_row + 1)
        if table is not self.table:
            self.table = table
            for monitored in self.series_by_row.values():
                monitored.record = table[monitored.row]
        self.series_by_row[free_row] = MonitoredSeries(free_row, labels, metric, record=table[free_row])
        return self.series_by_row[free_row]


def _make_key(labels: dict[str, str], metric: str) -> _SeriesKey:
    return metric, frozenset(labels.items())
