"""Drives the drift detector with the traffic of a site whose segments have any labels, and whose lists may be empty."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streamer.columnar.columns import StringArray
from streamer.columnar.serialization import deserialize, serialize
from streamer.engine.aggregate.exposure import ExposureWindows, ItemAccumulator
from streamer.engine.aggregate.partial import (
    USER_BUCKET_COUNT,
    PartialAggregate,
    convert_values_to_sums,
    make_empty_exposure_lists,
    make_empty_item_lists,
)
from streamer.engine.aggregate.reference_exposure import ReferenceExposure, compute_reference_window_lengths
from streamer.engine.drift.detector import DetectorCheckpoint, DriftDetector
from streamer.engine.drift.sampling import VisitSampler
from streamer.engine.metrics.plan import MetricPlan
from streamer.settings import Settings
from tests.drift.harness import get_transition, merge_by_time
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS, round_trip_archive

LIST_INTERVAL_MS = 30_000  # between the lists of one visit


def is_always_open(time):
    return np.ones(len(time), bool)


def is_daytime(time):
    return (time % DAY_MS >= 8 * HOUR_MS) & (time % DAY_MS < 18 * HOUR_MS)


def is_office_hours(time):
    return is_daytime(time) & ((time // DAY_MS + 3) % 7 < 5)  # Monday is 0, and day 0 is a Thursday.


@dataclass
class Stream:
    """The lists of one segment."""

    rate: float = 4  # lists per minute
    lists_per_visit: float = 1  # the mean of a geometric distribution
    intensity: Callable = is_always_open  # the share of `rate` at each time
    length: int = 10
    empty_share: float = 0  # of the lists, independently of each other
    empty_user_share: float = 0  # of the users, all of whose lists are empty
    novelty: float = 4


class SiteHarness:
    """Times are milliseconds since START_MS. `streams` is keyed by label values, and may change between runs."""

    def __init__(self, streams, seed=0, interactions=None, **settings):
        self.streams = streams
        self.interactions = interactions or Stream()  # Only its times are used.
        self.is_stalled = False
        self.now = 0
        self.alerts = []
        self.segments = {}  # by label values
        self.list_batches = []
        self.interaction_batches = []
        self._rng = np.random.default_rng(seed)
        self._sampler = VisitSampler()
        self._settings = {"enabled_metrics": "novelty,empty_share,list_length"} | settings
        self._create_detector()
        self.detector.add_segment(0, dict.fromkeys(self.settings.labels, "other"))

    def restart(self, **changed_settings):
        tree = round_trip_archive(serialize(self.detector.create_checkpoint()))
        self._settings |= changed_settings
        self._create_detector()
        self.detector.restore(deserialize(DetectorCheckpoint, tree))

    def run_for(self, duration, split_count=0):
        """Returns the new alerts. With `split_count`, it feeds batches of random sizes, with random restarts."""
        previous_alert_count = len(self.alerts)
        end = self.now + duration
        lists = merge_by_time(*(self._generate_lists(labels, stream, end) for labels, stream in self.streams.items()))
        interaction_times = np.sort(self._generate_visits(self.interactions, end)[0])
        self.list_batches.append(lists)
        self.interaction_batches.append(interaction_times)
        rng = np.random.default_rng(end)
        for batch_end in (*np.sort(rng.integers(self.now, end, split_count)).tolist(), end):
            rows = slice(*lists["time"].searchsorted([self.now, batch_end]))
            interaction_rows = slice(*interaction_times.searchsorted([self.now, batch_end]))
            self.feed(
                {name: column[rows] for name, column in lists.items()}, interaction_times[interaction_rows], batch_end
            )
            if split_count and rng.random() < 0.3:
                self.restart()
        return self.alerts[previous_alert_count:]

    def feed(self, lists, interaction_times, end):
        timestamps = START_MS + lists["time"]
        segments = lists["segment"].astype(np.int32)
        count = len(timestamps)
        kinds = self._sampler.classify_lists(
            timestamps, lists["user"], segments, lists["list_length"] > 0, np.zeros(count, bool)
        )
        columns = lists | {"log_users": np.full(count, 9.0), "in_stall": np.full(count, float(self.is_stalled))}
        sums = convert_values_to_sums(
            np.column_stack([columns.get(name, np.zeros(count)) for name in self.plan.served.columns])
        )
        labels = StringArray.make_missing(count)
        buckets = (lists["user"] % USER_BUCKET_COUNT).astype(np.uint8)
        served = PartialAggregate(
            timestamps,
            timestamps,
            labels,
            buckets,
            kinds,
            sums,
            make_empty_item_lists(count),
            make_empty_exposure_lists(count),
        )
        stages = [served, PartialAggregate.make_empty(len(self.plan.settling.columns))]
        alerts = self.detector.add_lists(stages, [segments, segments[:0]], START_MS + interaction_times, START_MS + end)
        self.alerts += [replace(alert, time=alert.time - START_MS) for alert in alerts]
        self.now = end

    def get_segment(self, labels):
        if labels not in self.segments:
            self.segments[labels] = len(self.segments) + 1
            self.detector.add_segment(self.segments[labels], dict(zip(self.settings.labels, labels, strict=True)))
        return self.segments[labels]

    def get_verdict(self, labels, metric):
        verdicts = self.detector.build_report().verdicts
        return next(
            verdict for verdict in verdicts if (tuple(verdict.labels.values()), verdict.metric) == (labels, metric)
        )

    def _generate_visits(self, stream, end):
        """Returns the time and the visit of each list up to `end`. A visit is cut off there."""
        rng = self._rng
        starts = rng.integers(
            self.now, end, rng.poisson(stream.rate / stream.lists_per_visit * (end - self.now) / MINUTE_MS)
        )
        starts = starts[rng.random(len(starts)) < stream.intensity(starts)]
        visits = np.arange(len(starts)).repeat(rng.geometric(1 / stream.lists_per_visit, len(starts)))
        time = starts[visits] + (np.arange(len(visits)) - visits.searchsorted(visits)) * LIST_INTERVAL_MS
        return time[time < end], visits[time < end]

    def _generate_lists(self, labels, stream, end):
        rng = self._rng
        time, visits = self._generate_visits(stream, end)
        count = len(time)
        visit_count = visits.max(initial=0) + 1
        is_empty = (rng.random(visit_count) < stream.empty_user_share)[visits] | (
            rng.random(count) < stream.empty_share
        )
        return {
            "time": time,
            "user": rng.integers(1, 10**9, visit_count)[visits],
            "segment": np.full(count, self.get_segment(labels)),
            "empty_share": is_empty.astype(float),
            "list_length": np.where(is_empty, 0.0, stream.length),
            "novelty": np.where(is_empty, np.nan, stream.novelty * (1 + 0.06 * rng.standard_normal(count))),
        }

    def _create_detector(self):
        self.settings = Settings.parse(**self._settings)
        self.plan = MetricPlan(self.settings)
        exposure = ExposureWindows(compute_reference_window_lengths(self.settings), ItemAccumulator(lambda: 1))
        self.detector = DriftDetector(
            self.settings, self.plan, ReferenceExposure(self.settings, exposure, lambda _: [])
        )


def select_transitions(alerts, labels, metric):
    """Returns the transitions of the series with the label values `labels`."""
    selected = [alert for alert in alerts if (tuple(alert.labels.values()), alert.metric) == (labels, metric)]
    return [get_transition(alert) for alert in selected]
