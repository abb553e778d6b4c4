"""Compares the rules on serving health with their reference implementations, under random batches and restarts."""

from collections import defaultdict

import numpy as np
import pytest

import streamer
from tests.drift.harness import DriftHarness, TrafficProfile, filter_alerts, get_transition, merge_by_time
from tests.drift.naive_observations import compute_weighted_sums, sample_rows_by_minute
from tests.drift.naive_series import NaiveSeries
from tests.drift.naive_serving import NaiveServingSeries
from tests.drift.naive_traffic import NaiveTraffic
from tests.drift.site_harness import SiteHarness, Stream, is_always_open, is_daytime, is_office_hours
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS

HOME = ("als", "home")


def to_minutes(times):
    return ((START_MS + times) // MINUTE_MS).tolist()


def select_alerts(harness, labels, metric):
    return [alert for alert in harness.alerts if (tuple(alert.labels.values()), alert.metric) == (labels, metric)]


def list_timed_transitions(alerts):
    return [((START_MS + alert.time) // MINUTE_MS, get_transition(alert)) for alert in alerts]


def create_naive_traffic(harness, excluded_days=()):
    """The first label is the model."""
    lists = merge_by_time(*harness.list_batches)
    minutes_by_group = defaultdict(list)
    for (_, *group), segment in harness.segments.items():
        minutes_by_group[tuple(group)] += to_minutes(lists["time"][lists["segment"] == segment])
    return NaiveTraffic(minutes_by_group, to_minutes(np.concatenate(harness.interaction_batches)), excluded_days)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("metric", ["empty_share", "list_length"])
@pytest.mark.slow
def test_empty_and_short_lists_alert_as_in_the_naive_detector(metric, seed):
    rng = np.random.default_rng(seed)
    healthy = {
        "rate": rng.choice([1, 4, 12]),
        "lists_per_visit": rng.choice([1, 5]),
        "empty_share": rng.choice([0, 0.03]),
        "empty_user_share": rng.choice([0, 0.02]),
    }
    harness = SiteHarness({HOME: Stream(**healthy)}, seed, drift_metrics=metric)
    harness.run_for((3, 19)[seed % 2] * HOUR_MS, split_count=3)
    while harness.now < 36 * HOUR_MS:
        faults = [{"empty_share": 1}, {"empty_share": 0.35}, {"empty_user_share": 0.7}, {"length": 1}, {"length": 5}]
        harness.streams[HOME] = Stream(**healthy | faults[rng.integers(len(faults))])
        harness.run_for(int(rng.integers(10, 90)) * MINUTE_MS, split_count=1)
        harness.streams[HOME] = Stream(**healthy)
        harness.run_for(int(rng.integers(60, 200)) * MINUTE_MS, split_count=1)

    lists = merge_by_time(*harness.list_batches)
    values_by_minute = defaultdict(lambda: defaultdict(list))
    for minute, user, value in zip(to_minutes(lists["time"]), lists["user"], lists[metric], strict=True):
        values_by_minute[minute][user % 32].append(value)
    naive = NaiveServingSeries(metric, min(values_by_minute))
    for minute, values_by_bucket in values_by_minute.items():
        naive.add_minute(minute + 1, values_by_bucket)

    alerts = select_alerts(harness, HOME, metric)
    assert list_timed_transitions(alerts) == [alert[:2] for alert in naive.alerts] != []
    assert [(alert.value, alert.expected) for alert in alerts] == [pytest.approx(alert[2:]) for alert in naive.alerts]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_silence_alerts_as_in_the_naive_detector(seed):
    rng = np.random.default_rng(seed)
    schedule = (is_always_open, is_daytime, is_office_hours, is_always_open)[seed]
    rate = (2, 3, 2, 0.2)[seed]
    home = Stream(rate=rate, lists_per_visit=rng.choice([1, 3]), intensity=schedule)
    streams = {HOME: home, ("als", "cart"): Stream(rate=0.5)}
    harness = SiteHarness(
        streams, seed, Stream(rate=1), drift_metrics="traffic", drift_excluded_dates="2026-01-03..2026-01-04"
    )
    while harness.now < 17 * DAY_MS:
        home.rate = rate
        harness.run_for(int(rng.integers(10, 50)) * HOUR_MS, split_count=2)
        home.rate = rate * rng.choice([0, 0, 0.02])
        harness.run_for(int(rng.integers(10, 600)) * MINUTE_MS, split_count=2)
    streams["als", "start"] = Stream(rate=rate, intensity=schedule)  # The surface is renamed.
    home.rate = 0
    harness.run_for(DAY_MS, split_count=2)

    naive = create_naive_traffic(harness, excluded_days=[START_MS // DAY_MS + 2, START_MS // DAY_MS + 3])
    for surface in ("home", "cart"):
        expected = naive.list_alerts((surface,), (START_MS + harness.now) // MINUTE_MS)
        assert list_timed_transitions(select_alerts(harness, ("*", surface), "traffic")) == expected
    assert len(select_alerts(harness, ("*", "home"), "traffic")) >= 2


@pytest.mark.parametrize("seed", range(6))
def test_a_replacement_is_recognized_as_in_the_naive_detector(seed):
    rng = np.random.default_rng(seed)
    old = Stream(rate=rng.choice([1, 4]), lists_per_visit=rng.choice([1, 3]))
    harness = SiteHarness({("als", "1"): old}, seed, labels="model,build", drift_metrics="novelty")
    harness.run_for(DAY_MS)
    harness.streams["als", "2"] = Stream(rate=4)
    harness.run_for(int(rng.integers(1, 20)) * MINUTE_MS)
    old.rate = 0
    first_minute_with_prior = None
    while not first_minute_with_prior and harness.now < DAY_MS + 2 * HOUR_MS:
        harness.run_for(MINUTE_MS)
        if harness.detector.create_checkpoint().series_arrays["allowance"].any():
            first_minute_with_prior = (START_MS + harness.now) // MINUTE_MS
    assert first_minute_with_prior == create_naive_traffic(harness).find_replacement_minute(("2",), ("1",)) is not None


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_ceiling_mirrors_the_floor_of_the_naive_detector(seed):
    @streamer.metric
    def margin(items):
        return items.rank

    rng = np.random.default_rng(seed)
    harness = DriftHarness(
        TrafficProfile(rate=2, cold_user_share=0),
        seed,
        custom_metrics=[margin],
        enabled_metrics="margin",
        drift_ceiling="margin=-3.8",
    )
    batches = []
    for hour in range(1, 18):  # The segment is still learning, so no other rule applies.
        lists = harness.generate_lists(hour * HOUR_MS, novelty=rng.choice([0.7, 0.9, 1, 1.2]))
        harness.feed(lists | {"margin": -lists["novelty"]}, hour * HOUR_MS)
        harness.restart()
        batches.append(lists)

    lists = merge_by_time(*batches)
    sums_by_minute = compute_weighted_sums(lists, "novelty", sample_rows_by_minute(lists, START_MS)[0])
    naive = NaiveSeries(min(sums_by_minute) - 1, floor=3.8)
    expected = []
    for minute, sums in sums_by_minute.items():
        was_below_floor = naive.is_below_floor
        naive.add_tick(minute, *sums)
        if naive.is_below_floor != was_below_floor:
            expected.append((minute, "resolved" if was_below_floor else "warning"))
    assert list_timed_transitions(filter_alerts(harness.alerts, metric="margin")) == expected
    assert len(expected) >= 3
