"""`drift_ceiling`, `drift_page_metrics`, and `usual` among `drift_metrics`."""

import numpy as np
import pytest

import streamer
from streamer.engine.metrics.plan import MetricPlan
from streamer.errors import SettingsError
from streamer.settings import Settings
from tests.drift.harness import DriftHarness, TrafficProfile, filter_critical, list_transitions
from tests.drift.site_harness import SiteHarness, Stream, select_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS


@streamer.metric(low=0, high=1)
def out_of_stock(items):
    return items.rank


def create_harness(**settings):
    profile = TrafficProfile(rate=2, night_ratio=1)
    return DriftHarness(profile, custom_metrics=[out_of_stock], enabled_metrics="novelty,out_of_stock", **settings)


def make_constant(value):
    return lambda time: np.full(len(time), value)


def make_share(probability):
    return lambda time: np.random.default_rng(time[:1]).binomial(10, probability, len(time)) / 10


@pytest.mark.parametrize(("page_metrics", "transition"), [("none", "warning"), ("out_of_stock", "critical")])
def test_a_ceiling_holds_while_learning_and_is_critical_for_a_page_metric(page_metrics, transition):
    harness = create_harness(drift_ceiling="out_of_stock=0.2", drift_page_metrics=page_metrics)
    assert not harness.run_until(2 * HOUR_MS, out_of_stock=make_share(0.05))
    alerts = harness.run_until(3 * HOUR_MS, out_of_stock=make_share(0.5))
    assert list_transitions(alerts, metric="out_of_stock") == [transition]
    verdict = harness.get_verdict(metric="out_of_stock")
    assert (verdict.drift, verdict.high, verdict.incidents[-1].ceiling) == (1, 0.2, 0.2)

    harness.detector.accept({"model": "als"})
    harness.restart()
    assert not harness.run_until(4 * HOUR_MS, out_of_stock=make_share(0.5))
    alerts = harness.run_until(5 * HOUR_MS, out_of_stock=make_share(0.05))
    assert list_transitions(alerts, metric="out_of_stock") == ["resolved"]


def test_a_restart_with_a_higher_ceiling_resolves_the_incident():
    harness = create_harness(drift_ceiling="out_of_stock=0.2")
    harness.run_until(HOUR_MS, out_of_stock=make_constant(0.5))
    harness.restart(drift_ceiling="out_of_stock=0.6")
    harness.run_until(2 * HOUR_MS, out_of_stock=make_constant(0.5))
    assert list_transitions(harness.alerts, metric="out_of_stock") == ["warning", "resolved"]


def test_a_metric_can_have_both_bounds():
    harness = create_harness(drift_floor="out_of_stock=0.2", drift_ceiling="out_of_stock=0.6")
    for value, drift in ((0.4, None), (0.8, 1), (0.1, -1), (0.4, None)):
        harness.run_until(harness.now + 2 * HOUR_MS, out_of_stock=make_constant(value))
        assert harness.get_verdict(metric="out_of_stock").drift == drift


def test_the_many_lists_of_one_user_do_not_cross_a_ceiling():
    stream = Stream(lists_per_visit=10, empty_user_share=0.02)
    harness = SiteHarness({("als", "home"): stream}, drift_ceiling="empty_share=0.5")
    assert not harness.run_for(7 * DAY_MS)
    stream.empty_user_share = 0.8
    harness.run_for(3 * HOUR_MS)
    assert select_transitions(harness.alerts, ("als", "home"), "empty_share") == ["critical"]
    assert harness.get_verdict(("als", "home"), "empty_share").incidents[-1].ceiling == 0.5


@pytest.mark.parametrize(("before", "during"), [(0, 0.3), (0.02, 0.3), (0.6, 0.25), (0.3, 0.7)])
def test_a_large_move_of_a_page_metric_is_critical_and_its_end_is_not(before, during):
    harness = create_harness(drift_page_metrics="out_of_stock")
    assert not harness.run_until(9 * DAY_MS, out_of_stock=make_share(before))
    alerts = harness.run_until(harness.now + 30 * MINUTE_MS, out_of_stock=make_share(during))
    assert list_transitions(alerts, metric="out_of_stock")[-1:] == ["critical"]
    assert harness.get_verdict(metric="out_of_stock").drift == np.sign(during - before)
    assert not harness.run_until(harness.now + 5 * HOUR_MS, out_of_stock=make_share(during))
    alerts = harness.run_until(12 * DAY_MS, out_of_stock=make_share(before))
    assert list_transitions(alerts, metric="out_of_stock") == ["resolved"]


def test_a_moderate_move_of_a_page_metric_is_a_warning():
    harness = create_harness(drift_page_metrics="out_of_stock")
    harness.run_until(9 * DAY_MS, out_of_stock=make_constant(0.5))
    alerts = harness.run_until(10 * DAY_MS, out_of_stock=make_constant(0.36))
    assert list_transitions(alerts, metric="out_of_stock") == ["warning"]
    assert not filter_critical(alerts)


def test_usual_may_stand_beside_other_names():
    default_plan = MetricPlan(Settings())
    plan = MetricPlan(Settings.parse(drift_metrics="usual,diversity"))
    assert plan.monitored_metrics == [*default_plan.monitored_metrics, "diversity"]
    assert {"empty_share", "list_length"} <= set(plan.monitored_metrics)
    assert plan.monitors_traffic
    assert not MetricPlan(Settings.parse(drift_metrics="novelty")).monitors_traffic


@pytest.mark.parametrize(
    ("raw_settings", "message"),
    [
        ({"drift_ceiling": "traffic=5"}, "drift_ceiling names traffic"),
        ({"drift_page_metrics": "margin"}, "drift_page_metrics names margin"),
        ({"drift_floor": "novelty=5", "drift_ceiling": "novelty=3"}, "drift_floor of novelty, 5, is above"),
    ],
)
def test_invalid_settings_are_rejected(raw_settings, message):
    with pytest.raises(SettingsError, match=message):
        MetricPlan(Settings.parse(**raw_settings))
