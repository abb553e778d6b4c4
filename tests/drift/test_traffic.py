"""Traffic that stops, and traffic that only seems to."""

import numpy as np
import pytest

from tests.drift.harness import NOON
from tests.drift.site_harness import SiteHarness, Stream, is_daytime, is_office_hours, select_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS

HOME = ("als", "home")
CART = ("als", "cart")
HOME_TRAFFIC = ("*", "home")


def start_site(duration, **settings):
    harness = SiteHarness({HOME: Stream(), CART: Stream()}, **settings)
    assert not harness.run_for(duration)
    return harness


@pytest.mark.parametrize("days", [1, 9])
@pytest.mark.parametrize("silent_segments", [[HOME], [HOME, CART]])
@pytest.mark.slow
def test_silence_is_critical_while_other_events_go_on_and_resolves_with_the_lists(days, silent_segments):
    harness = start_site(days * DAY_MS + NOON)
    for segment in silent_segments:
        harness.streams[segment].rate = 0
    assert select_transitions(harness.run_for(20 * MINUTE_MS), HOME_TRAFFIC, "traffic") == ["critical"]
    assert harness.get_verdict(HOME, "novelty").reason == "no_recent_lists"
    assert not harness.run_for(21 * HOUR_MS)
    verdict = harness.get_verdict(HOME_TRAFFIC, "traffic")
    assert (verdict.drift, verdict.value, verdict.expected) == (-1, 0, pytest.approx(4, rel=0.4))

    harness.streams = {HOME: Stream(), CART: Stream()}
    assert select_transitions(harness.run_for(10 * MINUTE_MS), HOME_TRAFFIC, "traffic") == ["resolved"]
    assert not harness.run_for(9 * DAY_MS)
    assert harness.get_verdict(HOME, "novelty").drift == harness.get_verdict(HOME_TRAFFIC, "traffic").drift == 0


def test_earlier_outages_at_the_same_time_of_day_do_not_hide_a_silence():
    harness = start_site(2 * DAY_MS + NOON, drift_metrics="traffic")
    for _ in range(9):
        harness.streams[HOME].rate = 0
        assert select_transitions(harness.run_for(30 * MINUTE_MS), HOME_TRAFFIC, "traffic") == ["critical"]
        harness.streams[HOME].rate = 4
        harness.run_for(DAY_MS - 30 * MINUTE_MS)


def test_a_stray_list_does_not_resolve_the_incident():
    harness = start_site(2 * DAY_MS)
    harness.streams[HOME].rate = 0.01
    assert select_transitions(harness.run_for(12 * HOUR_MS), HOME_TRAFFIC, "traffic") == ["critical"]


@pytest.mark.parametrize(
    "stream",
    [
        Stream(intensity=is_daytime),
        Stream(intensity=is_office_hours),
        Stream(intensity=lambda time: is_daytime(time + HOUR_MS * (time > 10 * DAY_MS))),  # a clock change
        Stream(rate=600, intensity=lambda time: time % HOUR_MS < MINUTE_MS),  # an hourly batch
        Stream(rate=0.05),
        Stream(lists_per_visit=15),
    ],
)
@pytest.mark.slow
def test_a_surface_with_regular_pauses_does_not_alert_beside_a_busy_one(stream):
    harness = SiteHarness({HOME: stream, CART: Stream(rate=10)}, drift_metrics="traffic")
    assert not harness.run_for(28 * DAY_MS)


def test_a_surface_that_does_not_open_is_critical_after_the_first_week():
    harness = SiteHarness({HOME: Stream(intensity=is_office_hours), CART: Stream()})
    harness.run_for(11 * DAY_MS)
    harness.streams[HOME].rate = 0
    (alert,) = harness.run_for(DAY_MS)
    assert 11 * DAY_MS + 9 * HOUR_MS < alert.time < 11 * DAY_MS + 10 * HOUR_MS


@pytest.mark.parametrize("remaining_share", [0, 0.02])
@pytest.mark.slow
def test_a_closed_shop_and_a_holiday_do_not_alert(remaining_share):
    streams = {HOME: Stream(rate=4), CART: Stream(rate=100)}
    harness = SiteHarness(streams, interactions=Stream(rate=100), drift_metrics="traffic")
    harness.run_for(9 * DAY_MS + NOON)
    for stream in (*streams.values(), harness.interactions):
        stream.intensity = lambda time: np.where(time < 11 * DAY_MS, remaining_share, 1)
    harness.run_for(4 * DAY_MS)
    assert not harness.alerts


def test_a_segment_with_no_recent_lists_has_no_verdict_although_nothing_alerts():
    harness = start_site(2 * DAY_MS)
    harness.streams["knn", "home"] = Stream()
    harness.streams[HOME].rate = 0
    assert not harness.run_for(31 * MINUTE_MS)
    for metric in ("novelty", "empty_share", "list_length"):
        verdict = harness.get_verdict(HOME, metric)
        assert (verdict.drift, verdict.reason, verdict.value) == (None, "no_recent_lists", None)
    assert harness.get_verdict(HOME_TRAFFIC, "novelty").drift == harness.get_verdict(HOME_TRAFFIC, "traffic").drift == 0


@pytest.mark.parametrize("label", ["version", "build"])
@pytest.mark.parametrize("shares", [[1], [0.05, 0.5, 1], [1, 1, 1, 0]])
@pytest.mark.slow
def test_a_handover_and_a_rollback_do_not_alert_and_a_later_silence_does(label, shares):
    old = Stream()
    new = Stream()
    streams = {("als", "home", "1"): old, ("als", "cart", "1"): Stream()}
    harness = SiteHarness(streams, labels=f"model,surface,{label}")
    harness.run_for(3 * DAY_MS + NOON)
    streams["als", "home", "2"] = new
    for share in shares:
        old.rate = 4 * (1 - share)
        new.rate = 4 * share
        harness.run_for(2 * DAY_MS)
    assert not harness.alerts
    old.rate = new.rate = 0
    (alert,) = harness.run_for(30 * MINUTE_MS)
    assert (alert.metric, alert.labels["surface"]) == ("traffic", "home")


def test_a_shadow_model_is_not_traffic():
    harness = SiteHarness({HOME: Stream(), ("next", "home"): Stream()}, shadow_models="next")
    harness.run_for(2 * DAY_MS)
    harness.streams[HOME].rate = 0
    assert select_transitions(harness.run_for(30 * MINUTE_MS), HOME_TRAFFIC, "traffic") == ["critical"]


def test_a_retired_surface_can_be_accepted_and_that_can_be_undone():
    harness = start_site(9 * DAY_MS)
    harness.streams[HOME].rate = 0
    harness.run_for(HOUR_MS)
    incident = harness.get_verdict(HOME_TRAFFIC, "traffic").incidents[-1]
    assert harness.detector.accept({"surface": "cart"}, "traffic") == 0
    assert harness.detector.accept({"surface": "home"}, "traffic") == 1
    assert select_transitions(harness.run_for(3 * DAY_MS), HOME_TRAFFIC, "traffic") == ["resolved"]
    assert harness.get_verdict(HOME_TRAFFIC, "traffic").reason == "no_recent_lists"
    assert harness.detector.accept({"surface": "home"}, "traffic", undo=True) == 1
    assert select_transitions(harness.run_for(MINUTE_MS), HOME_TRAFFIC, "traffic") == ["critical"]
    assert harness.get_verdict(HOME_TRAFFIC, "traffic").incidents == (incident,)


def test_the_incident_resolves_when_traffic_is_no_longer_monitored():
    harness = start_site(2 * DAY_MS)
    harness.streams[HOME].rate = 0
    harness.run_for(HOUR_MS)
    harness.restart(drift_metrics="novelty")
    assert select_transitions(harness.run_for(DAY_MS), HOME_TRAFFIC, "traffic") == ["resolved"]


def test_the_trace_shows_the_silence_below_its_band():
    harness = start_site(2 * DAY_MS)
    harness.streams[HOME].rate = 0
    harness.run_for(HOUR_MS)
    trace = harness.detector.get_trace({"model": "*", "surface": "home"}, "traffic")
    assert (trace.time[-1], trace.value[-1]) == (START_MS + harness.now, 0)
    assert trace.expected[-1] > 2
    assert (trace.value < trace.low).tolist() == (trace.time >= START_MS + harness.alerts[0].time).tolist()


def test_a_gap_of_years_is_skipped():
    harness = start_site(2 * DAY_MS)
    for stream in (*harness.streams.values(), harness.interactions):
        stream.rate = 0
    harness.run_for(2000 * DAY_MS)
    harness.streams = {HOME: Stream(), CART: Stream()}
    assert not harness.run_for(2 * DAY_MS)
