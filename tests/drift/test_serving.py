"""Empty lists and short lists."""

import pytest

from tests.drift.harness import filter_critical
from tests.drift.site_harness import SiteHarness, Stream, select_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS

HOME = ("als", "home")


def start_site(duration=3 * DAY_MS, seed=0, **stream_fields):
    stream = Stream(**stream_fields)
    harness = SiteHarness({HOME: stream}, seed)
    assert not harness.run_for(duration)
    return harness, stream


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("field", "value", "metric", "deadline_minutes"),
    [
        ("empty_share", 1, "empty_share", 10),
        ("empty_share", 0.3, "empty_share", 30),
        ("length", 2, "list_length", 10),
        ("length", 5, "list_length", 30),
    ],
)
@pytest.mark.slow
def test_a_fault_is_critical_after_a_constant_baseline_and_its_recovery_is_not(
    seed, field, value, metric, deadline_minutes
):
    harness, stream = start_site(seed=seed)
    setattr(stream, field, value)
    assert select_transitions(harness.run_for(deadline_minutes * MINUTE_MS), HOME, metric)[-1:] == ["critical"]
    assert not select_transitions(harness.run_for(6 * HOUR_MS), HOME, metric)
    verdict = harness.get_verdict(HOME, metric)
    assert (verdict.drift, verdict.expected) == (
        (1, pytest.approx(0, abs=0.02)) if metric == "empty_share" else (-1, pytest.approx(10, abs=0.2))
    )
    assert not verdict.low <= verdict.value <= verdict.high

    harness.streams[HOME] = Stream()
    assert select_transitions(harness.run_for(HOUR_MS), HOME, metric) == ["resolved"]
    assert {alert.state for alert in harness.run_for(2 * DAY_MS)} <= {"resolved"}


@pytest.mark.parametrize("rate", [0.2, 400])
def test_empty_lists_are_critical_at_any_rate(rate):
    harness, stream = start_site(DAY_MS, rate=rate, empty_share=0.02)
    stream.empty_share = 1
    assert select_transitions(harness.run_for(HOUR_MS if rate < 1 else MINUTE_MS), HOME, "empty_share") == ["critical"]


@pytest.mark.parametrize(("field", "value", "metric"), [("empty_share", 0.06, None), ("length", 6, "list_length")])
def test_a_smaller_change_is_at_most_a_warning(field, value, metric):
    harness, stream = start_site(9 * DAY_MS)
    setattr(stream, field, value)
    alerts = harness.run_for(6 * HOUR_MS)
    assert not filter_critical(alerts)
    assert not metric or select_transitions(alerts, HOME, metric) == ["warning"]


@pytest.mark.parametrize("lists_per_visit", [1, 12])
@pytest.mark.parametrize("empty_user_share", [0.001, 0.02, 0.3])
@pytest.mark.slow
def test_users_who_always_get_empty_lists_are_not_critical(empty_user_share, lists_per_visit):
    harness = SiteHarness({HOME: Stream(empty_user_share=empty_user_share, lists_per_visit=lists_per_visit)})
    assert not filter_critical(harness.run_for(21 * DAY_MS))


def test_empty_lists_are_critical_while_learning_and_during_a_stall():
    harness, stream = start_site(2 * HOUR_MS)
    harness.is_stalled = True
    harness.run_for(10 * MINUTE_MS)
    stream.empty_share = 1
    assert select_transitions(harness.run_for(10 * MINUTE_MS), HOME, "empty_share") == ["critical"]
    assert harness.get_verdict(HOME, "novelty").reason == "stalled"


def test_a_surface_that_has_only_served_empty_lists_is_critical_until_it_is_accepted():
    harness = SiteHarness({HOME: Stream(empty_share=1)})
    assert select_transitions(harness.run_for(15 * MINUTE_MS), HOME, "empty_share") == ["critical"]
    assert not harness.run_for(2 * DAY_MS)
    harness.detector.accept({"surface": "home"})
    assert select_transitions(harness.run_for(2 * DAY_MS), HOME, "empty_share") == ["resolved"]


def test_the_end_of_longer_lists_is_not_critical():
    harness, stream = start_site()
    stream.length = 30
    harness.run_for(2 * HOUR_MS)
    stream.length = 10
    assert not filter_critical(harness.run_for(DAY_MS))


def test_a_gradual_rise_of_empty_lists_escalates():
    harness, stream = start_site(9 * DAY_MS)
    for step in range(1, 25):
        stream.empty_share = step / 50
        harness.run_for(HOUR_MS)
    assert select_transitions(harness.alerts, HOME, "empty_share")[-1:] == ["critical"]


@pytest.mark.parametrize(
    ("field", "value", "metric"), [("empty_share", 0.5, "empty_share"), ("length", 3, "list_length")]
)
def test_a_new_model_is_compared_with_its_sibling(field, value, metric):
    harness, _ = start_site()
    harness.streams["canary", "home"] = Stream(**{field: value})
    assert select_transitions(harness.run_for(20 * MINUTE_MS), ("canary", "home"), metric)[-1:] == ["critical"]
