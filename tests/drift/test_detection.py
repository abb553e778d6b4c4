"""Changes that must be detected, and how incidents end."""

import numpy as np
import pytest

from tests.drift.harness import (
    NOON,
    DriftHarness,
    TrafficProfile,
    filter_alerts,
    filter_critical,
    get_transition,
    list_transitions,
)
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS

NOVELTY_AND_PERSONALIZATION = {"enabled_metrics": "novelty,personalization"}


@pytest.mark.parametrize(
    ("day", "metric", "factor", "deadline", "severity"),
    [
        (1, "novelty", 0.7, 15 * MINUTE_MS, "critical"),
        (7, "novelty", 0.7, 5 * MINUTE_MS, "critical"),
        (7, "novelty", 0.9, 30 * MINUTE_MS, "warning"),
        (7, "novelty", 1.15, 30 * MINUTE_MS, "warning"),
        (7, "novelty", 2.2, 10 * MINUTE_MS, "warning"),
        (7, "novelty", 0.95, 3 * HOUR_MS, "warning"),
        (7, "unexpectedness", 0.5, 30 * MINUTE_MS, "warning"),
        (7, "serendipity", 0.5, 6 * HOUR_MS, "warning"),
        (7, "serendipity", 2, 6 * HOUR_MS, "warning"),
    ],
)
@pytest.mark.slow
def test_an_incident_is_one_timely_alert(day, metric, factor, deadline, severity):
    harness = DriftHarness(enabled_metrics=metric)
    start = day * DAY_MS + NOON + 20_000
    assert not harness.run_until(start)
    alerts = filter_alerts(harness.run_until(start + 5 * HOUR_MS, **{metric: factor}), metric=metric)
    firing = alerts[-1]
    verdict = harness.get_verdict(metric=metric)
    assert list_transitions(alerts, metric=metric) in ([severity], ["warning", "critical"])
    assert get_transition(firing) == severity
    assert (verdict.severity, verdict.drift) == (firing.severity, np.sign(factor - 1))
    assert firing.time - start <= deadline
    assert verdict.value / verdict.expected == pytest.approx(factor, rel=0.25)
    assert not verdict.low <= verdict.value <= verdict.high
    assert list_transitions(harness.run_until(start + 2 * DAY_MS), metric=metric) == ["resolved"]
    assert harness.get_verdict(metric=metric).incidents[-1].end - START_MS < start + 14 * HOUR_MS


@pytest.mark.parametrize("warning_factor", [1.13, 1.2, 0.92])
@pytest.mark.slow
def test_an_open_warning_hides_no_collapse_and_the_repair_is_not_a_rise(warning_factor):
    harness = DriftHarness()
    harness.run_until(12 * DAY_MS + NOON)
    assert list_transitions(harness.run_until(harness.now + 3 * HOUR_MS, novelty=warning_factor)) == ["warning"]
    assert (
        list_transitions(harness.run_until(harness.now + 5 * MINUTE_MS, novelty=0.6 * warning_factor))[-1] == "critical"
    )
    assert not filter_alerts(harness.run_until(harness.now + DAY_MS, novelty=0.6 * warning_factor))
    assert list_transitions(harness.run_until(harness.now + 15 * MINUTE_MS)) == ["resolved"]
    assert not filter_alerts(harness.run_until(harness.now + 9 * DAY_MS))


def test_a_rise_of_under_a_tenth_is_not_a_warning():
    harness = DriftHarness()
    harness.run_until(12 * DAY_MS + NOON)
    assert not harness.run_until(harness.now + DAY_MS, novelty=1.07)


def test_the_end_of_a_large_rise_is_not_critical():
    harness = DriftHarness()
    harness.run_until(9 * DAY_MS)
    harness.run_until(harness.now + 2 * DAY_MS, novelty=2)
    assert list_transitions(harness.run_until(harness.now + 9 * DAY_MS)) == ["resolved"]


def test_a_fall_over_a_day_escalates_from_warning_to_critical():
    harness = DriftHarness()
    start = 15 * DAY_MS
    harness.run_until(start)
    assert list_transitions(
        harness.run_until(start + DAY_MS, novelty=lambda time: 1 - 0.45 * (time - start) / DAY_MS)
    ) == [
        "warning",
        "critical",
    ]
    assert len(harness.get_verdict().incidents) == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_collapse_at_one_list_in_five_minutes_is_critical_within_three_hours(seed):
    harness = DriftHarness(TrafficProfile(rate=0.2), seed)
    assert not filter_critical(harness.run_until(9 * DAY_MS + NOON))
    assert list_transitions(harness.run_until(harness.now + 3 * HOUR_MS, novelty=0.5))[-1] == "critical"


def test_all_of_fifty_uneven_segments_get_verdicts():
    harness = DriftHarness(TrafficProfile(rate=3), models=())
    harness.traffic = {name: 1 / rank for rank, name in enumerate(map(chr, range(65, 115)), 1)}
    assert not filter_critical(harness.run_until(10 * DAY_MS))
    metric_verdicts = [verdict for verdict in harness.detector.build_report().verdicts if verdict.metric != "traffic"]
    assert min(verdict.judged_share for verdict in metric_verdicts) > 0.8


@pytest.mark.parametrize("share", [1, 0.92])
def test_identical_lists_are_critical_although_novelty_is_unchanged(share):
    harness = DriftHarness(**NOVELTY_AND_PERSONALIZATION)
    assert not harness.run_until(8 * DAY_MS + NOON)
    harness.fallback_shares["als"] = share
    alerts = harness.run_until(harness.now + 15 * MINUTE_MS)
    assert list_transitions(alerts, metric="personalization")[-1] == "critical"
    assert not filter_alerts(alerts)
    assert harness.get_verdict(metric="personalization").expected == pytest.approx(0.99, abs=0.02)


@pytest.mark.parametrize(("day", "factor", "days"), [(1, 0.5, 3), (8, 0.7, 12), (15, 0.6, 20)])
@pytest.mark.slow
def test_a_long_critical_incident_keeps_firing_and_stays_out_of_the_baseline(day, factor, days):
    harness = DriftHarness(TrafficProfile(rate=6))
    start = day * DAY_MS + NOON
    harness.run_until(start)
    assert list_transitions(harness.run_until(start + days * DAY_MS, novelty=factor)) in (
        ["critical"],
        ["warning", "critical"],
    )
    assert harness.get_verdict().value / harness.get_verdict().expected == pytest.approx(factor, rel=0.15)
    assert list_transitions(harness.run_until(harness.now + 3 * DAY_MS)) == ["resolved"]
    assert all(
        0.9 < alert.value / alert.expected < 1.1 for alert in filter_alerts(harness.run_until(harness.now + 6 * DAY_MS))
    )


def test_a_small_shift_becomes_the_new_normal():
    harness = DriftHarness()
    harness.run_until(15 * DAY_MS + NOON)
    assert list_transitions(harness.run_until(35 * DAY_MS, novelty=0.9)) == ["warning", "resolved"]


def test_the_same_collapse_is_detected_each_time():
    harness = DriftHarness()
    for start in (9 * DAY_MS, 9 * DAY_MS + 4 * HOUR_MS, 10 * DAY_MS, 12 * DAY_MS, 16 * DAY_MS):
        assert not filter_alerts(harness.run_until(start))
        assert list_transitions(harness.run_until(start + 10 * MINUTE_MS, novelty=0.7))[-1] == "critical"
        harness.run_until(start + 3 * HOUR_MS, novelty=0.7)
        assert list_transitions(harness.run_until(harness.now + 40 * MINUTE_MS)) == ["resolved"]


def test_a_collapse_soon_after_a_repair_is_measured_from_the_healthy_level():
    harness = DriftHarness(TrafficProfile(rate=0.1, night_ratio=1, cold_user_share=0), **NOVELTY_AND_PERSONALIZATION)
    harness.run_until(12 * DAY_MS)
    for share, hours in ((1, 3), (0, 8), (1, 3)):
        harness.fallback_shares["als"] = share
        harness.run_until(harness.now + hours * HOUR_MS)
    assert list_transitions(harness.alerts, metric="personalization") == ["critical", "resolved", "critical"]
    assert harness.get_verdict(metric="personalization").expected == pytest.approx(0.99, abs=0.03)


def test_slow_decay_is_one_warning_with_an_expected_value_that_has_occurred():
    harness = DriftHarness(TrafficProfile(rate=8))
    start = 31 * DAY_MS
    assert not filter_alerts(harness.run_until(start))
    (firing,) = filter_alerts(
        harness.run_until(start + 14 * DAY_MS, novelty=lambda time: 0.99 ** ((time - start) / DAY_MS))
    )
    trace = harness.detector.get_trace(firing.labels, "novelty")
    assert get_transition(firing) == "warning"
    assert firing.value < firing.expected < np.nanmax(trace.value)


@pytest.mark.parametrize(("day", "hours"), [(2, 1), (9, 0.2), (9, 6)])
@pytest.mark.slow
def test_a_crawler_that_starts_and_stops_alerts_only_on_the_population(day, hours):
    harness = DriftHarness()
    for start, steps in ((day * DAY_MS + NOON, range(1, 13)), ((day + 5) * DAY_MS + NOON, range(11, -1, -1))):
        harness.run_until(start)
        for step_number, twelfths in enumerate(steps, 1):
            harness.log_user_count_shift = np.log(1 + twelfths / 12)
            harness.run_until(start + round(step_number / 12 * hours * HOUR_MS))
        assert harness.detector.build_report().population.drift == (1 if harness.log_user_count_shift else -1)
    harness.run_until(harness.now + 9 * DAY_MS)
    assert (
        list_transitions(harness.alerts, None, "population")
        == ["warning", "resolved"] * 2
        == [get_transition(alert) for alert in harness.alerts]
    )


def test_a_crawler_hides_no_collapse():
    harness = DriftHarness()
    harness.run_until(9 * DAY_MS)
    harness.log_user_count_shift = 0.7
    harness.run_until(harness.now + HOUR_MS)
    assert list_transitions(harness.run_until(harness.now + 10 * MINUTE_MS, novelty=0.5)) == ["critical"]


def make_fresh_share(get_age_days):
    """Returns a news model's share of fresh items as a function of time. It falls with the model's age."""
    return lambda time: np.random.default_rng(time[:1]).binomial(10, (0.9 - 0.4 * get_age_days(time)).clip(0)) / 10


def test_a_news_model_whose_nightly_training_stops_is_a_warning_within_a_day():
    harness = DriftHarness(TrafficProfile(rate=9), enabled_metrics="fresh_item_share")
    assert not harness.run_until(9 * DAY_MS, fresh_item_share=make_fresh_share(lambda time: time % DAY_MS / DAY_MS))
    alerts = harness.run_until(10 * DAY_MS, fresh_item_share=make_fresh_share(lambda time: time / DAY_MS - 8))
    assert list_transitions(alerts, metric="fresh_item_share") == ["warning"]


def test_a_share_at_its_maximum_is_not_expected_to_rise_further():
    harness = DriftHarness(TrafficProfile(rate=9), enabled_metrics="fresh_item_share")
    harness.run_until(9 * DAY_MS, fresh_item_share=make_fresh_share(lambda time: 2 * (time % DAY_MS / DAY_MS)))
    assert not harness.run_until(12 * DAY_MS, fresh_item_share=lambda time: np.ones(len(time)))


@pytest.mark.parametrize("seed", range(3))
def test_a_thin_segment_with_similar_lists_is_critical_when_they_become_identical(seed):
    harness = DriftHarness(
        TrafficProfile(rate=0.3, night_ratio=1, cold_user_share=0), seed, **NOVELTY_AND_PERSONALIZATION
    )
    rng = np.random.default_rng(seed)
    end = 16 * DAY_MS
    lists = harness.generate_lists(end)
    # Most lists are bestsellers, and two of those in a row share three of their four items.
    lists["user"] = 1 + np.arange(len(lists["time"]))
    is_popular = rng.random(len(lists["time"])) < 0.7
    lists["first_item"][is_popular] = np.arange(is_popular.sum()) % 2
    harness.feed(lists, end)
    assert not filter_critical(harness.alerts)
    harness.fallback_shares["als"] = 1
    assert list_transitions(harness.run_until(end + 3 * HOUR_MS), metric="personalization")[-1] == "critical"
