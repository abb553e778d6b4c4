"""Canaries, new versions and shadow models."""

import pytest

from tests.drift.harness import NOON, DriftHarness, TrafficProfile, filter_alerts, filter_critical, list_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS

NOVELTY_AND_PERSONALIZATION = {"enabled_metrics": "novelty,personalization"}


def get_critical_models(alerts):
    return {alert.labels["model"] for alert in filter_critical(alerts)} - {"*"}


@pytest.mark.parametrize("name", ["canary", "als-v2"])
@pytest.mark.slow
def test_a_canary_that_is_collapsed_from_launch_is_critical_under_its_own_label(name):
    harness = DriftHarness(models=("als", "knn"), **NOVELTY_AND_PERSONALIZATION)
    harness.run_until(9 * DAY_MS + NOON)
    harness.traffic[name] = 0.1
    harness.levels[name] = 0.5
    harness.fallback_shares[name] = 1
    alerts = harness.run_until(harness.now + HOUR_MS)
    assert list_transitions(alerts, name)[-1] == list_transitions(alerts, name, "personalization")[-1] == "critical"
    assert not filter_alerts(harness.run_until(harness.now + 7 * DAY_MS), name)
    assert len(filter_alerts(harness.alerts, "*")) <= 2


@pytest.mark.parametrize(("name", "level"), [("als-v2", 0.85), ("popular", 0.75), ("explorer", 1.5)])
@pytest.mark.slow
def test_an_ab_ramp_is_not_critical(name, level):
    harness = DriftHarness(**NOVELTY_AND_PERSONALIZATION)
    harness.run_until(9 * DAY_MS)
    harness.levels[name] = level
    for share in (0.01, 0.05, 0.25, 0.5, 1):
        harness.traffic = {"als": 1 - share, name: share}
        harness.run_until(harness.now + DAY_MS)
    assert not filter_critical(harness.alerts)
    assert len(filter_alerts(harness.alerts, name)) <= 2 * (level < 1)
    assert list_transitions(harness.run_until(harness.now + 10 * MINUTE_MS, novelty=0.6), name)[-1] == "critical"


def test_models_that_are_retrained_under_a_new_name_every_day_stay_monitored():
    harness = DriftHarness(TrafficProfile(rate=8), models=())
    for day in range(13):
        personalized, popular = f"als-{day}", f"top-{day}"
        harness.traffic = {personalized: 1, popular: 1}
        harness.levels = {popular: 0.6, personalized: 0.65 if day == 12 else 1}
        harness.run_until(day * DAY_MS + NOON + 20_000 if day < 12 else harness.now + 10 * MINUTE_MS)
    assert get_critical_models(harness.alerts) == {personalized}
    assert harness.get_verdict(popular).drift == 0


@pytest.mark.parametrize("level", [1, 0.6])
def test_a_new_version_resolves_the_old_versions_incident_and_opens_one_if_it_is_no_better(level):
    harness = DriftHarness()
    harness.run_until(9 * DAY_MS)
    harness.levels["als"] = 0.6
    harness.run_until(9 * DAY_MS + 5 * HOUR_MS)
    harness.traffic = {"als-fixed": 1}
    harness.levels["als-fixed"] = level
    alerts = harness.run_until(11 * DAY_MS)
    assert list_transitions(alerts) == ["resolved"]
    assert filter_alerts(alerts)[0].time <= 9 * DAY_MS + 7 * HOUR_MS
    assert list_transitions(alerts, "als-fixed")[-1:] == ["critical"] * (level < 1)
    assert list_transitions(alerts, "*") == ["resolved"] * (level == 1)


def test_a_rollback_resolves_the_incident_of_the_retired_model():
    harness = DriftHarness()
    harness.run_until(9 * DAY_MS + NOON)
    harness.traffic = {"als-2": 1}
    harness.levels = {"als-2": 0.6}
    harness.run_until(harness.now + HOUR_MS)
    harness.traffic = {"als": 1}
    harness.run_until(harness.now + 3 * HOUR_MS)
    assert list_transitions(harness.alerts, "als-2") == ["critical", "resolved"]
    assert not filter_alerts(harness.run_until(12 * DAY_MS))


def test_a_collapsed_shadow_is_a_warning_and_does_not_affect_the_group():
    harness = DriftHarness(models=("als", "next"), shadow_models="next")
    harness.run_until(3 * DAY_MS + NOON)
    harness.levels["next"] = 0.3
    alerts = harness.run_until(harness.now + HOUR_MS)
    assert (list_transitions(alerts, "next"), list_transitions(alerts, "*")) == (["warning"], [])
    assert harness.get_verdict("*").value == harness.get_verdict().value
    assert harness.detector.accept({"model": "next"}) == 1


def test_a_shadow_is_not_a_sibling_of_a_collapsed_canary():
    harness = DriftHarness(models=("als", "next"), shadow_models="next")
    harness.levels = {"next": 0.5, "canary": 0.5}
    harness.run_until(3 * DAY_MS + NOON)
    harness.traffic["canary"] = 0.1
    assert get_critical_models(harness.run_until(harness.now + HOUR_MS)) == {"canary"}


def test_a_restart_can_make_a_model_a_shadow_and_launch_it_again():
    harness = DriftHarness()
    harness.run_until(2 * DAY_MS)
    harness.restart(shadow_models="als")
    assert [verdict.labels["model"] for verdict in harness.detector.build_report().verdicts] == ["als"]
    harness.restart(shadow_models="")
    assert not harness.run_until(4 * DAY_MS)
    assert harness.get_verdict("*").drift == 0


def test_a_canary_with_identical_lists_is_critical_although_its_sibling_serves_half_fallback_lists():
    harness = DriftHarness(**NOVELTY_AND_PERSONALIZATION)
    harness.fallback_shares["als"] = 0.5
    harness.run_until(9 * DAY_MS + NOON)
    harness.traffic["canary"] = 0.05
    harness.fallback_shares["canary"] = 1
    assert list_transitions(harness.run_until(harness.now + HOUR_MS), "canary", "personalization")[-1] == "critical"


@pytest.mark.parametrize("seed", range(3))
def test_a_canary_that_serves_only_one_list_alerts_at_its_fifth_visit(seed):
    harness = DriftHarness(TrafficProfile(rate=3), seed, **NOVELTY_AND_PERSONALIZATION)
    harness.run_until(9 * DAY_MS + NOON)
    harness.traffic["canary"] = 0.02
    harness.fallback_shares["canary"] = 1
    end = harness.now + 12 * HOUR_MS
    lists = harness.generate_lists(end)
    harness.feed(lists, end)
    (alert,) = filter_alerts(harness.alerts, "canary", "personalization")
    is_canary_before_alert = (lists["segment"] == harness.segments["canary"]) & (lists["time"] < alert.time)
    assert len(set(lists["user"][is_canary_before_alert])) <= 6
