"""What a verdict shows after an acceptance, and what an undo restores."""

import pytest

from tests.drift.harness import NOON, DriftHarness, TrafficProfile, list_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS

pytestmark = pytest.mark.slow

ALS = {"model": "als"}
LAGGING_METRICS = ["serendipity", "novelty_recent"]
SHIFT_FACTOR = 0.3


def run_until_accepted(metric, incident_hours=3):
    """Returns a harness in which a fall of `metric` has just been accepted, and that incident while it was open."""
    harness = DriftHarness(TrafficProfile(rate=8), enabled_metrics=metric)
    harness.run_until(9 * DAY_MS + NOON)
    harness.run_until(harness.now + incident_hours * HOUR_MS, **{metric: SHIFT_FACTOR})
    incident = harness.get_verdict(metric=metric).incidents[-1]
    assert incident.end is None
    harness.detector.accept(ALS)
    return harness, incident


@pytest.mark.parametrize("metric", LAGGING_METRICS)
def test_a_lagging_metric_is_learning_after_an_acceptance_and_its_value_stays_current(metric):
    harness, incident = run_until_accepted(metric)
    harness.run_until(harness.now + 40 * MINUTE_MS)
    verdict = harness.get_verdict(metric=metric)
    assert (verdict.drift, verdict.reason, verdict.expected) == (None, "learning", None)
    assert verdict.value == pytest.approx(incident.expected, rel=0.3)

    assert not harness.run_until(harness.now + 3 * HOUR_MS)
    assert harness.get_verdict(metric=metric).drift == 0


@pytest.mark.parametrize("metric", LAGGING_METRICS)
def test_an_undo_after_a_repair_raises_no_alert(metric):
    harness, _ = run_until_accepted(metric)
    harness.run_until(harness.now + 30 * MINUTE_MS)
    harness.detector.accept(ALS, undo=True)
    assert not harness.run_until(harness.now + DAY_MS)


@pytest.mark.parametrize(("incident_hours", "undo_minutes"), [(3, 0), (3, 20), (30, 300)])
@pytest.mark.parametrize("metric", [*LAGGING_METRICS, "novelty"])
def test_an_undo_reopens_the_incident_with_its_start_and_cause(metric, incident_hours, undo_minutes):
    harness, incident = run_until_accepted(metric, incident_hours)
    harness.run_until(harness.now + undo_minutes * MINUTE_MS, **{metric: SHIFT_FACTOR})
    harness.restart()
    harness.detector.accept(ALS, undo=True)
    (reopened,) = harness.get_verdict(metric=metric).incidents
    assert (reopened.start, reopened.end, reopened.accepted) == (incident.start, None, False)
    assert (reopened.severity, reopened.cause.items) == (incident.severity, incident.cause.items)

    alerts = harness.run_until(harness.now + 2 * HOUR_MS, **{metric: SHIFT_FACTOR})
    assert list_transitions(alerts, metric=metric)[-1] != "resolved"
    assert [later.start for later in harness.get_verdict(metric=metric).incidents] == [incident.start]
    assert list_transitions(harness.run_until(harness.now + DAY_MS), metric=metric) == ["resolved"]


@pytest.mark.parametrize(("accepted_at", "accepted_factor"), [(NOON, 1), (3 * DAY_MS, 1), (9 * DAY_MS, 0.88)])
def test_an_undo_does_not_resolve_a_later_collapse(accepted_at, accepted_factor):
    harness = DriftHarness(TrafficProfile(rate=4))
    harness.run_until(accepted_at - 3 * HOUR_MS)
    harness.run_until(accepted_at, novelty=accepted_factor)
    harness.detector.accept(ALS)
    harness.run_until(harness.now + 2 * DAY_MS, novelty=accepted_factor)
    assert list_transitions(harness.run_until(harness.now + HOUR_MS, novelty=0.4))[-1] == "critical"
    harness.detector.accept(ALS, undo=True)
    assert not harness.run_until(harness.now + HOUR_MS, novelty=0.4)
    assert list_transitions(harness.run_until(harness.now + HOUR_MS)) == ["resolved"]
