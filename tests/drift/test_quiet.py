"""Changes that must not be critical, and the conditions in which a verdict is undetermined."""

from dataclasses import replace

import numpy as np
import pytest

from tests.drift.harness import (
    NOON,
    DriftHarness,
    TrafficProfile,
    filter_alerts,
    filter_critical,
    list_transitions,
    merge_by_time,
)
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS

pytestmark = pytest.mark.slow


NOVELTY_AND_PERSONALIZATION = {"enabled_metrics": "novelty,personalization"}


def filter_firing(alerts):
    """Returns the firing alerts, without those for all models together."""
    return [alert for alert in alerts if alert.state == "firing" and alert.labels.get("model") != "*"]


@pytest.mark.parametrize("weekday", range(0, 7, 2))
def test_four_healthy_weeks_have_hardly_any_alert_whichever_weekday_they_start_on(weekday):
    profile = TrafficProfile(
        start_timestamp=START_MS + weekday * DAY_MS,
        utc_offset_hours=(0, -8, 9)[weekday % 3],
        weekend_effect=(0.08, -0.08)[weekday % 4 // 2],
    )
    alerts = DriftHarness(profile, weekday, enabled_metrics="novelty,unexpectedness,serendipity").run_until(28 * DAY_MS)
    assert not filter_critical(alerts)
    assert len(filter_firing(alerts)) <= 1


@pytest.mark.parametrize("sawtooth", [False, True])
def test_a_clock_change_is_not_critical(sawtooth):
    harness = DriftHarness(TrafficProfile(rate=8, sawtooth=sawtooth, daily_amplitude=0.25))
    harness.run_until(17 * DAY_MS)
    harness.profile = replace(harness.profile, utc_offset_hours=1)
    assert len(filter_firing(harness.run_until(38 * DAY_MS))) <= 2
    assert not filter_critical(harness.alerts)


@pytest.mark.parametrize("seed", range(3))
def test_nightly_retraining_is_not_critical(seed):
    nightly_factors = np.random.default_rng(seed).normal(1, 0.035, 40)
    alerts = DriftHarness(TrafficProfile(rate=8), seed).run_until(
        35 * DAY_MS, novelty=lambda time: nightly_factors[(time - 3 * HOUR_MS) // DAY_MS]
    )
    assert not filter_critical(alerts)
    assert len(filter_firing(alerts)) <= 3


def test_a_holiday_is_not_critical():
    harness = DriftHarness()
    harness.run_until(19 * DAY_MS)
    harness.traffic["als"] = 0.3
    harness.run_until(20 * DAY_MS, novelty=0.88)
    harness.traffic["als"] = 1
    harness.run_until(29 * DAY_MS)
    assert not filter_critical(harness.alerts)
    assert len(filter_firing(harness.alerts)) <= 1


@pytest.mark.parametrize("traffic_factor", [2, 20])
def test_a_surge_of_cold_users_who_get_the_bestsellers_is_not_critical(traffic_factor):
    harness = DriftHarness(TrafficProfile(bestseller_novelty=0.5), **NOVELTY_AND_PERSONALIZATION)
    normal_profile = harness.profile
    harness.run_until(9 * DAY_MS + NOON)
    harness.profile = replace(
        normal_profile, rate=traffic_factor * normal_profile.rate, cold_user_share=1 - 0.85 / traffic_factor
    )
    harness.run_until(harness.now + 2 * HOUR_MS)
    harness.profile = normal_profile
    assert not filter_critical(harness.alerts + harness.run_until(10 * DAY_MS))


def test_a_cold_user_surge_hides_no_collapse_and_lost_user_ids_are_not_a_surge():
    for rate, cold_user_share, factor in ((150, 0.915, 0.6), (30, 1, 1)):
        harness = DriftHarness(TrafficProfile(bestseller_novelty=0.5))
        harness.run_until(9 * DAY_MS + NOON)
        harness.profile = replace(harness.profile, rate=rate, cold_user_share=cold_user_share)
        assert list_transitions(harness.run_until(harness.now + 10 * MINUTE_MS, novelty=factor))[-1] == "critical"


@pytest.mark.parametrize("other_traffic", [1, 0.1, 0])
def test_one_busy_user_is_not_critical_even_with_no_other_traffic(other_traffic):
    harness = DriftHarness(**NOVELTY_AND_PERSONALIZATION)
    harness.run_until(8 * DAY_MS + NOON)
    end = harness.now + 6 * HOUR_MS
    bot_lists = harness.generate_lists(end, novelty=0.4)
    bot_lists["user"][:] = 7
    bot_lists["first_item"][:] = 0
    bot_lists["strange_users"][:] = False
    harness.traffic["als"] = other_traffic + 1e-9
    harness.feed(merge_by_time(bot_lists, harness.generate_lists(end)), end)
    assert not filter_critical(harness.alerts)


def test_every_list_with_no_user_is_an_observation():
    harness = DriftHarness()
    for end, factor in ((3 * DAY_MS, 1), (3 * DAY_MS + 5 * MINUTE_MS, 0.6)):
        lists = harness.generate_lists(end, novelty=factor)
        lists["user"][:] = 0
        lists["strange_users"][:] = True
        harness.feed(lists, end)
    assert list_transitions(harness.alerts) == ["critical"]


def test_a_fall_that_starts_to_recur_daily_is_learned():
    harness = DriftHarness()
    harness.run_until(9 * DAY_MS)

    def get_nightly_job_factor(time):
        return np.where(time % DAY_MS // HOUR_MS == 2, 0.7, 1)

    assert filter_critical(harness.run_until(18 * DAY_MS, novelty=get_nightly_job_factor))
    assert not filter_critical(harness.run_until(28 * DAY_MS, novelty=get_nightly_job_factor))


def test_the_trend_of_a_filling_state_is_not_a_decay():
    assert not DriftHarness(TrafficProfile(rate=6, trend=-0.15)).run_until(45 * DAY_MS)


def test_the_verdict_is_undetermined_in_the_first_hours_and_with_thin_traffic():
    harness = DriftHarness()
    harness.run_until(6 * HOUR_MS)
    assert (harness.get_verdict().drift, harness.get_verdict().reason, harness.get_verdict().expected) == (
        None,
        "learning",
        None,
    )
    harness.run_until(2 * DAY_MS)
    assert harness.get_verdict().judged_share == pytest.approx(30 / 48, abs=0.02)
    harness.traffic["als"] = 1e-9
    harness.run_until(3 * DAY_MS + HOUR_MS)
    assert (harness.get_verdict().drift, harness.get_verdict().reason) == (None, "thin_traffic")


def test_the_verdict_is_undetermined_in_a_stall_and_no_alert_follows():
    harness = DriftHarness(enabled_metrics="novelty,serendipity")
    harness.run_until(9 * DAY_MS)
    harness.stalled_since = harness.now
    harness.run_until(9 * DAY_MS + NOON, serendipity=0, novelty=lambda time: 1 + (time - 9 * DAY_MS) / DAY_MS / 2)
    verdicts = harness.detector.build_report().verdicts
    assert {(verdict.drift, verdict.reason) for verdict in verdicts if verdict.metric != "traffic"} == {
        (None, "stalled")
    }
    assert {verdict.drift for verdict in verdicts if verdict.metric == "traffic"} == {0}  # Lists are still served.
    harness.stalled_since = None
    harness.run_until(12 * DAY_MS)
    assert not harness.alerts
    assert harness.get_verdict().drift == 0


@pytest.mark.parametrize("days", [0.5, 5, 20])
def test_a_metric_that_is_withheld_for_a_while_comes_back_without_an_alert(days):
    harness = DriftHarness(TrafficProfile(rate=6), enabled_metrics="novelty,unexpectedness")
    harness.run_until(9 * DAY_MS)
    harness.run_until(harness.now + round(days * DAY_MS), unexpectedness=np.nan)
    assert not harness.run_until(harness.now + 2 * DAY_MS)
    assert list_transitions(harness.run_until(harness.now + HOUR_MS, unexpectedness=0.3), metric="unexpectedness") == [
        "warning"
    ]


def test_a_model_that_returns_after_a_week_is_not_compared_with_its_last_observations():
    harness = DriftHarness(TrafficProfile(rate=6), models=("als", "knn"))
    harness.run_until(9 * DAY_MS)
    harness.traffic["als"] = 1e-9
    harness.run_until(16 * DAY_MS)
    harness.traffic["als"] = 1
    harness.levels["als"] = 0.75
    assert not filter_alerts(harness.run_until(17 * DAY_MS))


def test_learning_starts_again_after_a_gap_of_years():
    harness = DriftHarness()
    harness.run_until(2 * DAY_MS)
    harness.run_until(2 * DAY_MS + HOUR_MS, novelty=0.5)
    harness.feed(harness.generate_lists(harness.now + 1), 3000 * DAY_MS)
    assert list_transitions(harness.alerts) == ["critical", "resolved"]
    assert not filter_alerts(harness.run_until(3002 * DAY_MS, novelty=0.5))
    assert harness.get_verdict().drift == 0


def test_a_few_consecutive_visits_to_a_bestseller_model_are_not_critical_for_the_group():
    harness = DriftHarness(
        TrafficProfile(rate=0.05), models=("als", "knn", "popular"), enabled_metrics="personalization"
    )
    harness.fallback_shares["popular"] = 1
    assert not filter_critical(harness.run_until(120 * DAY_MS))


def test_a_trend_over_weeks_in_a_thin_segment_is_not_a_step():
    harness = DriftHarness(TrafficProfile(rate=0.02, daily_amplitude=0, weekend_effect=0, trend=0, noise=0.01))
    start = 20 * DAY_MS
    harness.run_until(start)
    assert not filter_critical(harness.run_until(50 * DAY_MS, novelty=lambda time: 0.975 ** ((time - start) / DAY_MS)))


@pytest.mark.parametrize("share", [0.5, 0.7])
def test_a_steady_share_of_one_fallback_list_is_not_critical(share):
    harness = DriftHarness(TrafficProfile(rate=1), enabled_metrics="personalization")
    harness.fallback_shares["als"] = share
    assert not filter_critical(harness.run_until(56 * DAY_MS))


@pytest.mark.parametrize(("rate", "share"), [(0.2, 0.15), (0.2, 0.2), (0.2, 0.3), (1, 0.1), (1, 0.15), (1, 0.2)])
def test_random_runs_of_visits_that_get_the_same_fallback_are_rarely_critical(rate, share):
    profile = TrafficProfile(rate=rate, cold_user_share=share, bestseller_novelty=0.45)
    seed_count = 3
    month_count = 2
    runs = (
        DriftHarness(profile, seed, enabled_metrics="personalization").run_until(month_count * 28 * DAY_MS)
        for seed in range(seed_count)
    )
    assert (
        sum(len(filter_alerts(filter_critical(alerts), metric="personalization")) for alerts in runs)
        <= 0.4 * seed_count * month_count
    )
