"""Floors, acceptance, excluded dates, changed settings and traces."""

import numpy as np
import pytest

import streamer
from streamer.columnar.serialization import serialize
from streamer.errors import StreamerError
from streamer.settings import Settings
from tests.drift.harness import NOON, DriftHarness, TrafficProfile, filter_alerts, list_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS

ALS = {"model": "als"}


@pytest.mark.parametrize("rate", [15, 0.2])
def test_a_floor_holds_from_the_first_hours_and_accept_does_not_lift_it(rate):
    harness = DriftHarness(TrafficProfile(rate=rate, night_ratio=1, trend=0), drift_floor="novelty=3")
    assert not harness.run_until(2 * HOUR_MS)
    assert list_transitions(harness.run_until(5 * HOUR_MS, novelty=0.5)) == ["critical"]
    harness.detector.accept(ALS)
    assert not filter_alerts(harness.run_until(2 * DAY_MS, novelty=0.5))
    verdict = harness.get_verdict()
    assert (verdict.drift, verdict.low, verdict.expected, verdict.incidents[-1].floor) == (-1, 3, 3, 3)
    assert verdict.value < 2.5
    assert list_transitions(harness.run_until(harness.now + 5 * HOUR_MS))[0] == "resolved"


def test_a_floor_on_another_metric_is_a_warning_and_resolves_when_it_is_removed():
    harness = DriftHarness(enabled_metrics="unexpectedness", drift_metrics="none", drift_floor="unexpectedness=0.9")
    assert list_transitions(harness.run_until(HOUR_MS), metric="unexpectedness") == ["warning"]
    harness.restart(drift_metrics="usual", drift_floor="none")
    assert list_transitions(harness.run_until(2 * HOUR_MS), metric="unexpectedness") == ["resolved"]


@pytest.mark.parametrize("delay", [2 * MINUTE_MS, 2 * DAY_MS])
@pytest.mark.slow
def test_an_accepted_change_is_the_new_normal(delay):
    harness = DriftHarness(models=("als", "knn"))
    start = 9 * DAY_MS + NOON
    harness.run_until(start)
    harness.levels["als"] = 0.5
    assert list_transitions(harness.run_until(start + delay)) == ["critical"]
    assert harness.detector.accept({"model": "mf"}) == 0
    assert harness.detector.accept(ALS) == 2  # the model and its group
    verdict = harness.get_verdict()
    assert verdict.drift == 0
    assert verdict.accepted_at - harness.profile.start_timestamp == harness.now
    assert verdict.incidents[-1].accepted is True
    assert verdict.low <= verdict.value <= verdict.high
    harness.restart()
    later_alerts = harness.run_until(start + delay + 16 * DAY_MS)
    assert list_transitions(later_alerts) == ["resolved"]
    assert "firing" not in [alert.state for alert in later_alerts]
    assert list_transitions(harness.run_until(harness.now + 30 * MINUTE_MS, novelty=0.88)) == ["warning"]


def test_accepting_twice_equals_accepting_once():
    checkpoints = []
    for accept_count in (1, 3):
        harness = DriftHarness()
        harness.run_until(3 * DAY_MS)
        harness.run_until(harness.now + 2 * MINUTE_MS, novelty=0.5)
        for attempt in range(3):
            if attempt < accept_count:
                harness.detector.accept(ALS)
            harness.run_until(harness.now + attempt * 20 * MINUTE_MS, novelty=0.5)
        assert list_transitions(harness.alerts) == ["critical", "resolved"]
        checkpoints.append(serialize(harness.detector.create_checkpoint()))
    np.testing.assert_equal(*checkpoints)


@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_mistaken_accept_can_be_undone(is_repaired):
    harness = DriftHarness()
    harness.run_until(9 * DAY_MS)
    harness.run_until(harness.now + HOUR_MS, novelty=0.45)
    harness.detector.accept(ALS)
    assert list_transitions(harness.run_until(harness.now + 5 * HOUR_MS, novelty=0.45)) == ["resolved"]
    if is_repaired:
        assert list_transitions(harness.run_until(harness.now + HOUR_MS)) == ["warning"]
    harness.restart()
    assert [harness.detector.accept(ALS, undo=True) for _ in range(2)] == [2, 0]
    assert (harness.get_verdict().drift, harness.get_verdict().accepted_at) == (0 if is_repaired else -1, None)
    assert list_transitions(harness.run_until(harness.now + HOUR_MS, novelty=1 if is_repaired else 0.45)) == [
        "resolved" if is_repaired else "critical"
    ]
    assert list_transitions(harness.run_until(harness.now + 3 * DAY_MS)) == ["resolved"] * (not is_repaired)


@pytest.mark.parametrize("when", ["beforehand", "afterwards", "never"])
@pytest.mark.slow
def test_excluded_dates_stay_out_of_the_baseline(when):
    """A sale creeps in too gently to alert, and ends at once."""
    dates = {"drift_excluded_dates": "2026-01-13..2026-01-14"}
    harness = DriftHarness(TrafficProfile(trend=0), **dates if when == "beforehand" else {})
    harness.run_until(12 * DAY_MS)
    harness.run_until(14 * DAY_MS, novelty=lambda time: 1 - 0.09 * (time - 12 * DAY_MS) / (2 * DAY_MS))
    harness.restart(**dates if when == "afterwards" else {})
    assert ("warning" in list_transitions(harness.run_until(22 * DAY_MS))) == (when == "never")


@pytest.mark.parametrize("is_reset", [True, False])
def test_a_changed_pair_sample_is_not_drift(is_reset):
    harness = DriftHarness(enabled_metrics="novelty,unexpectedness")
    harness.run_until(9 * DAY_MS + 7 * MINUTE_MS)
    if is_reset:
        harness.detector.reset_pair_metrics()
    assert bool(harness.run_until(9 * DAY_MS + NOON, unexpectedness=1.6)) != is_reset
    assert (harness.get_verdict(metric="unexpectedness").reason, harness.get_verdict().reason) == (
        "learning" if is_reset else None,
        None,
    )


def test_a_restart_with_a_changed_definition_is_not_drift():
    harness = DriftHarness(enabled_metrics="novelty,serendipity")
    harness.run_until(8 * DAY_MS)
    harness.restart(top_k=3)
    assert not harness.run_until(18 * DAY_MS, novelty=0.7, serendipity=30)


def make_margin_metrics(revision):
    @streamer.metric(revision=revision)
    def margin(items):
        return items.rank

    return [margin]


@pytest.mark.parametrize(("level", "spread", "shifted_level"), [(-300, 40, -150), (0, 1, 3), (1e-6, 2e-7, 4e-7)])
def test_a_custom_metric_is_monitored_on_any_scale_and_starts_again_with_a_new_revision(level, spread, shifted_level):
    def make_normal_noise(mean):
        return lambda time: np.random.default_rng(time[:1]).normal(mean, spread, len(time))

    harness = DriftHarness(
        TrafficProfile(rate=6),
        custom_metrics=make_margin_metrics("1"),
        enabled_metrics="novelty,margin",
        drift_metrics="margin",
    )
    assert not harness.run_until(10 * DAY_MS, margin=make_normal_noise(level))
    assert list_transitions(
        harness.run_until(harness.now + HOUR_MS, margin=make_normal_noise(shifted_level)), metric="margin"
    ) == ["warning"]
    harness.restart(custom_metrics=make_margin_metrics("2"))
    assert list_transitions(harness.run_until(13 * DAY_MS, margin=make_normal_noise(5)), metric="margin") == [
        "resolved"
    ]


def test_a_restart_with_other_metrics_keeps_the_history_of_those_that_remain():
    harness = DriftHarness(enabled_metrics="novelty,unexpectedness")
    harness.run_until(2 * DAY_MS)
    harness.run_until(2 * DAY_MS + HOUR_MS, novelty=0.5, unexpectedness=0.3)
    harness.restart(enabled_metrics="serendipity,diversity,novelty", drift_metrics="serendipity,novelty")
    alerts = harness.run_until(2 * DAY_MS + 2 * HOUR_MS, novelty=0.5)
    assert {(alert.metric, alert.state) for alert in alerts} == {("unexpectedness", "resolved")}
    verdicts = {verdict.metric: (verdict.drift, verdict.reason) for verdict in harness.detector.build_report().verdicts}
    assert verdicts == {"novelty": (-1, None), "serendipity": (None, "learning")}
    harness.restart(drift_metrics="none")
    assert list_transitions(harness.run_until(3 * DAY_MS)) == ["resolved"]
    assert not harness.detector.build_report().verdicts
    harness.restart(drift_metrics="novelty")
    assert not harness.run_until(5 * DAY_MS)
    assert harness.get_verdict().drift == 0


def test_a_trace_shows_the_band_and_the_incident():
    harness = DriftHarness(enabled_metrics="novelty,cold_item_share")
    labels = {"model": "als", "surface": "home"}
    harness.run_until(5 * DAY_MS + 20 * MINUTE_MS)
    harness.run_until(harness.now + 20 * MINUTE_MS, novelty=0.5)
    harness.run_until(10 * DAY_MS)
    harness.run_until(10 * DAY_MS + 20 * MINUTE_MS, novelty=0.5)
    trace = harness.detector.get_trace(labels, "novelty")
    time = trace.time - harness.profile.start_timestamp
    assert (np.diff(time) > 0).all()
    assert (time[0] < 3 * HOUR_MS, time[-1]) == (True, harness.now)
    is_outside = (trace.value < trace.low) | (trace.value > trace.high)
    assert set(time[is_outside] // HOUR_MS) == {5 * 24, 10 * 24}
    assert is_outside[-10:].all()
    assert np.isnan(trace.expected[time < NOON]).all()
    shares = harness.detector.get_trace(labels, "cold_item_share")
    assert np.nanmin(shares.low) == 0 < np.nanmax(shares.high) <= 1
    assert harness.detector.get_trace({"model": "mf", "surface": "home"}, "novelty") is None
    assert harness.detector.get_trace({}, "population").value[-1] == pytest.approx(
        harness.detector.build_report().population.value
    )


def test_floors_and_dates_are_parsed():
    assert Settings.parse(drift_floor=2.5).drift_floor == {"novelty": 2.5}
    assert Settings.parse(drift_floor={"serendipity": 0.01}).drift_floor == {"serendipity": 0.01}
    assert Settings.parse(drift_floor="novelty=2, serendipity=1e-2").drift_floor == {"novelty": 2, "serendipity": 0.01}
    dates = Settings.parse(drift_excluded_dates="1970-01-03, 1970-02-01..1970-02-02").drift_excluded_dates
    assert dates == ((2, 2), (31, 32))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drift_floor": "novelty=low"}, "expected a number"),
        (
            {"drift_floor": "2", "enabled_metrics": "diversity"},
            "drift_floor names novelty, which enabled_metrics leaves",
        ),
        ({"drift_metrics": "gini", "enabled_metrics": "all"}, "names gini.*choose from novelty,.*personalization"),
        ({"drift_excluded_dates": "27/11/2026"}, "such as 2026-11-27"),
        ({"drift_excluded_dates": "2026-11-27..2026-11-01"}, "end after it starts"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(settings, message):
    with pytest.raises(StreamerError, match=message):
        DriftHarness(**settings)
