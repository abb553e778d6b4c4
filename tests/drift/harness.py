"""Drives the drift detector with synthetic metric values. It is fast, and shares no code with the simulator."""

from dataclasses import dataclass, replace

import numpy as np

from streamer.columnar.columns import RaggedArray, StringArray
from streamer.columnar.serialization import deserialize, serialize
from streamer.engine.aggregate.exposure import ExposureWindows, ItemAccumulator
from streamer.engine.aggregate.partial import (
    USER_BUCKET_COUNT,
    ItemExposure,
    PartialAggregate,
    convert_values_to_sums,
    make_empty_exposure_lists,
)
from streamer.engine.aggregate.reference_exposure import ReferenceExposure, compute_reference_window_lengths
from streamer.engine.drift.detector import DetectorCheckpoint, DriftDetector
from streamer.engine.drift.sampling import VisitSampler
from streamer.engine.metrics.plan import MetricPlan
from streamer.settings import Settings
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS, round_trip_archive

NOON = 12 * HOUR_MS
ITEM_COUNT = 400
LIST_LENGTH = 4
LIST_INTERVAL_MS = 20_000  # between the lists of one visit
MAX_BATCH_MS = 4 * DAY_MS


@dataclass(frozen=True)
class TrafficProfile:
    rate: float = 15  # lists per minute
    night_ratio: float = 0.4  # the rate in the quietest hour, as a share of the mean
    noise: float = 0.06
    daily_amplitude: float = 0.2
    sawtooth: bool = False  # Novelty falls all day, and a nightly job resets it.
    weekend_effect: float = 0.07
    utc_offset_hours: float = 0
    trend: float = -0.04  # per e-fold of the state's age
    state_age_ms: int = HOUR_MS  # at the start
    cold_user_share: float = 0.15
    bestseller_novelty: float = 1  # a factor on cold users' novelty; below 1, they all get the same list
    start_timestamp: int = START_MS  # a Thursday


class DriftHarness:
    """Times are milliseconds since `profile.start_timestamp`. Attributes may change between calls of `run_until`."""

    def __init__(self, profile=None, seed=0, models=("als",), custom_metrics=(), **settings):
        self.profile = profile or TrafficProfile()
        self.now = 0
        self.alerts = []
        self.segments = {}  # by model
        self.traffic = dict.fromkeys(models, 1.0)  # by model, in units of the profile's rate
        self.levels = {}  # by model: a factor on its metric values
        self.fallback_shares = {}  # by model: the share of its lists that are one and the same list
        self.log_user_count_shift = 0.0  # It is added to ln(number of users), and so to novelty.
        self.stalled_since = None
        self._rng = np.random.default_rng(seed)
        self._sampler = VisitSampler()
        self._custom_metrics = custom_metrics
        self._settings = {"enabled_metrics": "novelty"} | settings
        self._create_detector()
        self.detector.add_segment(0, {"model": "other", "surface": "other"})

    def restart(self, custom_metrics=None, **changed_settings):
        tree = round_trip_archive(serialize(self.detector.create_checkpoint()))
        self._settings = self._settings | changed_settings
        self._custom_metrics = custom_metrics or self._custom_metrics
        self._create_detector()
        self.detector.restore(deserialize(DetectorCheckpoint, tree))

    def run_until(self, end, **metric_factors):
        """Returns the new alerts. Each keyword scales that metric meanwhile, by a number or a function of time."""
        previous_alert_count = len(self.alerts)
        while self.now < end:
            batch_end = min(end, self.now + MAX_BATCH_MS)
            self.feed(self.generate_lists(batch_end, **metric_factors), batch_end)
        return self.alerts[previous_alert_count:]

    def get_verdict(self, model="als", metric="novelty"):
        verdicts = self.detector.build_report().verdicts
        return next(verdict for verdict in verdicts if (verdict.labels["model"], verdict.metric) == (model, metric))

    def generate_lists(self, end, **metric_factors):
        """Returns the columns of the lists from now to `end`, by name and in time order."""
        profile = self.profile
        rng = self._rng
        time, model_indices, users, is_cold_user = self._generate_visits(end)
        count = len(time)
        state_age = np.minimum(time + profile.state_age_ms, 30 * DAY_MS)

        level = self._compute_seasonal_factors(time)
        level *= (1 + profile.trend * np.log(state_age / DAY_MS)) * self._look_up(self.levels, model_indices, default=1)
        novelty = 4 * level * (1 + 0.08 * np.sin(users) + profile.noise * rng.standard_normal(count))
        columns = {
            "novelty": novelty * np.where(is_cold_user, profile.bestseller_novelty, 1),
            "novelty_recent": novelty / 2,
            "unexpectedness": 0.3 * level * rng.gamma(16, 1 / 16, count),
            "serendipity": level * rng.poisson(0.6, count) * rng.exponential(0.3, count),
            "cold_item_share": rng.binomial(10, 0.01, count) / 10,
        }
        for metric, factor in metric_factors.items():
            columns[metric] = columns.get(metric, 1) * (factor(time) if callable(factor) else factor)
        columns["novelty"] += self.log_user_count_shift

        # A list is LIST_LENGTH consecutive items from `first_item` on.
        is_fallback = rng.random(count) < self._look_up(self.fallback_shares, model_indices, default=0)
        is_fallback |= is_cold_user & (profile.bestseller_novelty < 1)
        first_items = np.where(is_fallback, 0, rng.integers(ITEM_COUNT - LIST_LENGTH, size=count))
        is_stalled = self.stalled_since is not None
        interaction_gap_seconds = (time - self.stalled_since) / 1000 if is_stalled else rng.exponential(2, count)
        self._register_models(model_indices)
        columns |= {
            "time": time,
            "user": users,
            "segment": self._look_up(self.segments, model_indices, default=0).astype(np.int32),
            "first_item": first_items,
            "strange_users": is_cold_user,
            "silence": interaction_gap_seconds,
            "log_users": np.log(state_age) * 0.8 + self.log_user_count_shift,
        }
        return merge_by_time(columns)

    def feed(self, lists, end):
        """Passes `lists` to the detector as both stages, and advances the watermark to `end`."""
        start = self.profile.start_timestamp
        timestamps = start + lists["time"]
        segments = lists["segment"]
        count = len(timestamps)
        kinds = self._sampler.classify_lists(
            timestamps, lists["user"], segments, np.ones(count, bool), lists["strange_users"]
        )
        items = (1 + lists["first_item"][:, None] + np.arange(LIST_LENGTH)).ravel().astype(np.int32)
        exposure = ItemExposure(items, np.tile([1, LIST_LENGTH**-0.5, 1], (len(items), 1)))
        shown = RaggedArray(np.arange(count + 1) * LIST_LENGTH, exposure)
        labels = StringArray.make_missing(count)
        buckets = (lists["user"] % USER_BUCKET_COUNT).astype(np.uint8)

        stages = []
        for stage in (self.plan.served, self.plan.settling):
            sums = convert_values_to_sums(np.column_stack([lists.get(name, np.zeros(count)) for name in stage.columns]))
            stages.append(
                PartialAggregate(
                    timestamps, timestamps, labels, buckets, kinds, sums, shown, make_empty_exposure_lists(count)
                )
            )
        alerts = self.detector.add_lists(stages, [segments, segments], timestamps, start + end)
        self.alerts += [replace(alert, time=alert.time - start) for alert in alerts]
        self.now = end

    def _generate_visits(self, end):
        """Returns each list's time, model index and user, and whether the user is cold. A visit has 1 to 3 lists."""
        profile = self.profile
        rng = self._rng
        traffic = np.array(list(self.traffic.values()))
        candidate_count = rng.poisson(profile.rate * traffic.sum() * (end - self.now) / MINUTE_MS)
        starts = rng.integers(self.now, end, candidate_count)
        intensity = 1 - (1 - profile.night_ratio) * np.cos(2 * np.pi * (self._compute_day_phase(starts) - 0.15))
        starts = starts[2 * rng.random(candidate_count) < intensity]

        visit_count = len(starts)
        visits = np.arange(visit_count).repeat(rng.integers(1, 4, visit_count))
        model_indices = rng.choice(len(traffic), visit_count, p=traffic / traffic.sum())
        users = rng.integers(1, 10**6, visit_count)
        is_cold_user = rng.random(visit_count) < profile.cold_user_share
        ranks_in_visit = np.arange(len(visits)) - visits.searchsorted(visits)
        time = np.minimum(starts[visits] + ranks_in_visit * LIST_INTERVAL_MS, end - 1)
        return time, model_indices[visits], users[visits], is_cold_user[visits]

    def _compute_seasonal_factors(self, time):
        profile = self.profile
        phase = self._compute_day_phase(time)
        if profile.sawtooth:
            daily_wave = 0.5 - (phase - 0.17) % 1
        else:
            daily_wave = np.sin(2 * np.pi * phase) * (0.5 + np.cos(2 * np.pi * phase) / 4)
        weekday = (self._to_local_time(time) // DAY_MS + 3) % 7  # Monday is 0, and the epoch was a Thursday.
        return (1 + profile.daily_amplitude * daily_wave) * (1 + profile.weekend_effect * (weekday >= 5))

    def _compute_day_phase(self, time):
        return self._to_local_time(time) % DAY_MS / DAY_MS

    def _to_local_time(self, time):
        return self.profile.start_timestamp + time + self.profile.utc_offset_hours * HOUR_MS

    def _look_up(self, values_by_model, model_indices, default):
        return np.array([values_by_model.get(model, default) for model in self.traffic])[model_indices]

    def _register_models(self, model_indices):
        models = list(self.traffic)
        for model_index in np.unique(model_indices):
            model = models[model_index]
            if model not in self.segments:
                self.segments[model] = len(self.segments) + 1
                self.detector.add_segment(self.segments[model], {"model": model, "surface": "home"})

    def _create_detector(self):
        settings = Settings.parse(**self._settings)
        self.plan = MetricPlan(settings, self._custom_metrics)
        exposure = ExposureWindows(compute_reference_window_lengths(settings), ItemAccumulator(lambda: ITEM_COUNT + 1))
        reference = ReferenceExposure(settings, exposure, lambda items: [(str(item), None) for item in items])
        self.detector = DriftDetector(settings, self.plan, reference)


def merge_by_time(*batches):
    order = np.argsort(np.concatenate([batch["time"] for batch in batches]), kind="stable")
    return {name: np.concatenate([batch[name] for batch in batches])[order] for name in batches[0]}


def filter_alerts(alerts, model="als", metric="novelty"):
    return [alert for alert in alerts if (alert.labels.get("model"), alert.metric) == (model, metric)]


def filter_critical(alerts):
    return [alert for alert in alerts if get_transition(alert) == "critical"]


def get_transition(alert):
    """Returns `critical`, `warning` or `resolved`."""
    return {"page": "critical", "notice": "warning"}[alert.severity] if alert.state == "firing" else alert.state


def list_transitions(alerts, model="als", metric="novelty"):
    return [get_transition(alert) for alert in filter_alerts(alerts, model, metric)]
