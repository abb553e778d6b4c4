"""Falls that are ordinary for a series: a recovery, every weekend's, and a run of fallback lists. None is critical."""

import numpy as np
import pytest

from tests.drift.harness import NOON, DriftHarness, TrafficProfile, filter_alerts, filter_critical, list_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS

pytestmark = pytest.mark.slow

FIRST_SATURDAY_MS = 2 * DAY_MS
WEEK_MS = 7 * DAY_MS


def make_weekend_factor(factor, first_week=0, onset_offsets=(0,)):
    """Returns a factor as a function of time. The weekends begin late by each of `onset_offsets` in turn."""

    def get_factor(time):
        week, time_in_week = np.divmod(time - FIRST_SATURDAY_MS, WEEK_MS)
        onset = np.take(onset_offsets, week, mode="wrap")
        return np.where((week >= first_week) & (time_in_week >= onset) & (time_in_week < 2 * DAY_MS), factor, 1)

    return get_factor


def list_critical_weeks(alerts):
    return [(alert.time - FIRST_SATURDAY_MS) // WEEK_MS for alert in filter_critical(filter_alerts(alerts))]


@pytest.mark.parametrize(("rate", "factor"), [(8, 0.75), (8, 0.4), (0.3, 0.6)])
def test_a_fall_that_is_part_of_every_weekend_is_critical_only_once(rate, factor):
    harness = DriftHarness(TrafficProfile(rate=rate, weekend_effect=0))
    get_factor = make_weekend_factor(factor, onset_offsets=(90 * MINUTE_MS, 0, 20 * MINUTE_MS))
    assert set(list_critical_weeks(harness.run_until(5 * WEEK_MS, novelty=get_factor))) <= {0}


def test_a_weekend_fall_that_starts_later_is_critical_twice():
    harness = DriftHarness(TrafficProfile(rate=4, weekend_effect=0))
    assert list_critical_weeks(harness.run_until(6 * WEEK_MS, novelty=make_weekend_factor(0.6, first_week=2))) == [2, 3]


@pytest.mark.parametrize("weekend_hour", [-5, 0, 30, 53])
def test_a_weekend_fall_hides_no_collapse(weekend_hour):
    harness = DriftHarness(TrafficProfile(rate=8, weekend_effect=0))
    get_factor = make_weekend_factor(0.65)
    harness.run_until(FIRST_SATURDAY_MS + 3 * WEEK_MS + weekend_hour * HOUR_MS, novelty=get_factor)
    assert list_critical_weeks(
        harness.run_until(harness.now + 15 * MINUTE_MS, novelty=lambda time: 0.6 * get_factor(time))
    )


def test_a_collapse_of_a_few_hours_is_critical_every_week():
    harness = DriftHarness(TrafficProfile(rate=4))
    alerts = harness.run_until(
        4 * WEEK_MS, novelty=lambda time: np.where((time - 4 * DAY_MS) % WEEK_MS < 3 * HOUR_MS, 0.6, 1)
    )
    assert list_critical_weeks(alerts) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(4))
def test_the_recovery_from_a_rise_is_not_critical(seed):
    """Earlier rises make the warning rule less sensitive, so later ones go unreported and become the reference."""
    harness = DriftHarness(TrafficProfile(rate=0.3, noise=0.2), seed)
    period = 4 * DAY_MS + 5 * HOUR_MS
    alerts = harness.run_until(
        60 * DAY_MS, novelty=lambda time: np.where((time > period) & (time % period < 9 * HOUR_MS), 1.4, 1)
    )
    assert not filter_critical(alerts)


def test_the_end_of_a_rise_that_began_while_learning_is_not_critical_and_its_warning_resolves():
    harness = DriftHarness(TrafficProfile(weekend_effect=0, trend=0))
    harness.run_until(DAY_MS)
    assert not harness.run_until(DAY_MS + 12 * HOUR_MS, novelty=1.45)
    assert not filter_critical(harness.run_until(5 * DAY_MS))
    assert harness.get_verdict().drift == 0


@pytest.mark.parametrize("share", [0.02, 0.035])
def test_a_few_percent_of_fallback_lists_are_not_critical_and_hide_no_collapse(share):
    profile = TrafficProfile(rate=0.3, cold_user_share=share, bestseller_novelty=0.42)
    seed_count = 3
    month_count = 3
    critical_count = 0
    for seed in range(seed_count):
        harness = DriftHarness(profile, seed)
        critical_count += len(filter_critical(filter_alerts(harness.run_until(month_count * 28 * DAY_MS + NOON))))
        assert list_transitions(harness.run_until(harness.now + HOUR_MS, novelty=0.42))[-1] == "critical"
    assert critical_count <= 0.1 * seed_count * month_count


def test_sampling_noise_does_not_delay_the_warning_for_a_fall_of_a_tenth():
    delays = []
    for seed in range(4):
        harness = DriftHarness(TrafficProfile(night_ratio=1, noise=0.16), seed)
        start = 22 * DAY_MS + 6 * seed * HOUR_MS
        harness.run_until(start)
        delays.append(filter_alerts(harness.run_until(start + 3 * HOUR_MS, novelty=0.9))[0].time - start)
    assert max(delays) <= 30 * MINUTE_MS
