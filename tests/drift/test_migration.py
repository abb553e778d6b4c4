"""Restores a format 1 snapshot, taken during an incident, 33 hours into the log of `test_released_formats`."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from streamer.columnar.serialization import load_deferred
from streamer.engine.engine import Engine
from streamer.snapshots.archive import SnapshotReader
from streamer.worker.state import WorkerState
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS
from tests.snapshots import test_released_formats as released

SNAPSHOT_TIME_MS = 33 * HOUR_MS


@pytest.fixture
def state():
    with gzip.open(Path(__file__).with_name("format-1-incident.npz.gz")) as file:
        return WorkerState(Engine(released.SETTINGS), load_deferred(SnapshotReader(file, "fixture").load_checkpoint()))


def get_novelty_verdicts(state):
    return {
        verdict.labels["model"]: verdict
        for verdict in state.runner.build_report().drift.verdicts
        if verdict.metric == "novelty"
    }


def test_verdicts_incidents_and_traces_are_available_immediately(state):
    healthy, collapsed = get_novelty_verdicts(state)["A"], get_novelty_verdicts(state)["B"]
    assert (healthy.drift, collapsed.drift, collapsed.severity) == (0, -1, "page")
    (incident,) = collapsed.incidents
    assert 0 < incident.start - START_MS - released.COLLAPSE_AT_MS < 30 * MINUTE_MS
    assert {shift.item for shift in incident.cause.items[:2]} == {"i0", "i1"}
    cause_total = incident.cause.from_items + incident.cause.from_popularity + incident.cause.from_traffic
    assert cause_total == pytest.approx(collapsed.value - collapsed.expected)
    trace = state.runner.call_with_engine(lambda engine: engine.get_drift_trace(collapsed.labels, "novelty"))
    assert trace.time[0] - START_MS < 3 * HOUR_MS
    assert trace.value[-1] < 0.2 * np.median(trace.value)


@pytest.mark.slow
def test_the_incident_continues_with_no_new_alert_and_resolves_with_the_repair(state, monkeypatch):
    _, alerts = released.apply_events(state, SNAPSHOT_TIME_MS, 3 * DAY_MS, 3 * DAY_MS)
    assert not alerts
    monkeypatch.setattr(released, "COLLAPSE_AT_MS", 9 * DAY_MS)
    _, alerts = released.apply_events(state, 3 * DAY_MS, 4 * DAY_MS, 4 * DAY_MS)
    assert {(alert.labels["model"], alert.state) for alert in alerts if alert.metric == "novelty"} == {
        ("B", "resolved"),
        ("*", "resolved"),
    }


@pytest.mark.slow
def test_a_redefined_metric_starts_again_and_the_others_continue(state):
    verdicts = {
        verdict.metric: verdict
        for verdict in state.runner.build_report().drift.verdicts
        if verdict.labels["model"] == "A"
    }
    assert verdicts["unexpectedness"].expected is not None
    assert (verdicts["serendipity"].drift, verdicts["serendipity"].expected) == (None, None)
    trace = state.runner.call_with_engine(
        lambda engine: engine.get_drift_trace(verdicts["serendipity"].labels, "serendipity")
    )
    assert np.isnan(trace.value).all()
    assert not [
        alert
        for alert in released.apply_events(state, SNAPSHOT_TIME_MS, 4 * DAY_MS, 4 * DAY_MS)[1]
        if alert.metric == "serendipity"
    ]
