"""Compares the detector with the reference implementation in the `naive_` modules."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.drift.harness import (
    LIST_LENGTH,
    NOON,
    DriftHarness,
    TrafficProfile,
    filter_alerts,
    filter_critical,
    get_transition,
    list_transitions,
    merge_by_time,
)
from tests.drift.naive_detector import ALL_MODELS, POPULATION, NaiveDetector
from tests.drift.naive_observations import compute_weighted_sums, drop_same_user_minutes, sample_rows_by_minute
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS

pytestmark = pytest.mark.slow


def run_in_batches(harness, end, rng, split_count=12, **metric_factors):
    """Feeds the lists up to `end` in batches of random sizes, with random restarts, and returns the lists."""
    batches = []
    split_times = np.sort(rng.integers(harness.now + 1, end, split_count)).tolist()
    for batch_end in (*split_times, end):
        lists = harness.generate_lists(batch_end, **metric_factors)
        harness.feed(lists, batch_end)
        batches.append(lists)
        if rng.random() < 0.3:
            harness.restart()
    return merge_by_time(*batches)


def assert_same_alerts(harness, lists, floor=-math.inf, excluded_days=(), acceptances=()):
    """`acceptances` has the time of each acceptance of the model `als`, and whether it is an undo."""
    naive = NaiveDetector(floor, excluded_days)
    pending_acceptances = list(acceptances)
    segments = {ALL_MODELS: None} | harness.segments if len(harness.segments) > 1 else harness.segments
    visit_rows = {segment: sample_rows_by_minute(lists, START_MS, segment)[0] for segment in {None, *segments.values()}}
    sums_by_model = {
        model: compute_weighted_sums(lists, "novelty", visit_rows[segment]) for model, segment in segments.items()
    }
    for minute, rows in visit_rows[None].items():
        while pending_acceptances and START_MS + pending_acceptances[0][0] < minute * MINUTE_MS:
            time, undo = pending_acceptances.pop(0)
            naive.accept((START_MS + time) // MINUTE_MS, "als", undo)
        minute_sums = {model: sums[minute] for model, sums in sums_by_model.items() if minute in sums}
        user_count = math.exp(lists["log_users"][rows].mean())
        naive.add_minute(minute, user_count, lists["silence"][rows].mean(), minute_sums)
    naive.advance_to((START_MS + harness.now) // MINUTE_MS)

    for model in (POPULATION, *sums_by_model):
        actual = filter_alerts(harness.alerts, model, "population" if model is POPULATION else "novelty")
        expected = [alert for alert in naive.alerts if alert.model == model]
        actual_transitions = [((START_MS + alert.time) // MINUTE_MS, get_transition(alert)) for alert in actual]
        assert actual_transitions == [(alert.minute, alert.transition) for alert in expected]
        actual_values = [(alert.value, alert.expected) for alert in actual]
        assert actual_values == [pytest.approx((alert.value, alert.expected), 1e-5) for alert in expected]


def make_random_shifts(rng):
    """Returns a factor as a function of time, in which healthy periods alternate with shifts of any size."""
    edges = np.cumsum(rng.choice([2, 9, 30], 60) * np.tile([2, 1], 30)) * HOUR_MS + DAY_MS
    factors = np.append(np.ravel([(1, rng.choice([0.5, 0.7, 0.8, 0.88, 1.12, 1.5])) for _ in range(30)]), 1)
    return lambda time: factors[edges.searchsorted(time)]


@pytest.mark.parametrize(("seed", "rate", "days"), [(0, 0.12, 22), (3, 0.8, 8), (1, 0.03, 30)])
def test_the_alerts_are_those_of_the_naive_detector(seed, rate, days):
    rng = np.random.default_rng(seed)
    harness = DriftHarness(TrafficProfile(rate=rate, night_ratio=0.7, cold_user_share=0), seed)
    assert_same_alerts(harness, run_in_batches(harness, days * DAY_MS, rng, novelty=make_random_shifts(rng)))
    assert {"critical", "warning", "resolved"} == set(list_transitions(harness.alerts))


@pytest.mark.parametrize("seed", range(2))
def test_floors_hold_as_in_the_naive_detector(seed):
    rng = np.random.default_rng(seed)
    harness = DriftHarness(TrafficProfile(rate=0.4, cold_user_share=0), seed, drift_floor="novelty=3.8")
    assert_same_alerts(harness, run_in_batches(harness, 5 * DAY_MS, rng, novelty=make_random_shifts(rng)), floor=3.8)
    assert list_transitions(harness.alerts).count("resolved") >= 3


@pytest.mark.parametrize(("name", "level"), [("canary", 0.4), ("canary", 0.7), ("als-v2", 0.6)])
def test_a_new_model_is_evaluated_as_in_the_naive_detector(name, level):
    profile = TrafficProfile(rate=0.2, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0)
    rng = np.random.default_rng(0)
    harness = DriftHarness(profile, models=("als", "knn"))
    harness.levels = {"knn": 0.85, name: level}
    batches = [run_in_batches(harness, 2 * DAY_MS + NOON, rng, split_count=2)]
    harness.traffic[name] = 1
    batches.append(run_in_batches(harness, 3 * DAY_MS, rng, split_count=2))
    assert ("critical" in list_transitions(harness.alerts, name)) == (level < 0.7)
    harness.levels[name] = 1
    batches.append(run_in_batches(harness, 4 * DAY_MS, rng, split_count=2))
    assert_same_alerts(harness, merge_by_time(*batches))


@pytest.mark.parametrize("log_shift", [0.7, -0.7])
def test_a_jump_in_the_number_of_users_is_allowed_for_as_in_the_naive_detector(log_shift):
    rng = np.random.default_rng(1)
    harness = DriftHarness(
        TrafficProfile(rate=0.5, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0, state_age_ms=30 * DAY_MS)
    )
    batches = [run_in_batches(harness, 3 * DAY_MS, rng, split_count=2)]
    harness.log_user_count_shift = log_shift
    for hours, factor in ((2, 1), (2, 0.5), (30, 1), (3, 0.6), (8, 1)):
        batches.append(run_in_batches(harness, harness.now + hours * HOUR_MS, rng, split_count=1, novelty=factor))
    assert list_transitions(harness.alerts, None, "population") == ["warning", "resolved"]
    assert list_transitions(harness.alerts).count("critical") == 2
    assert_same_alerts(harness, merge_by_time(*batches))


@pytest.mark.parametrize(("seed", "factor"), [(0, 0.5), (1, 1.6)])
def test_accepting_and_undoing_work_as_in_the_naive_detector(seed, factor):
    rng = np.random.default_rng(seed)
    harness = DriftHarness(TrafficProfile(rate=0.3, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0), seed)
    batches = [run_in_batches(harness, 3 * DAY_MS, rng, split_count=2)]
    acceptances = []
    # The change is accepted twice, and that is undone. Then it is accepted again, repaired, and undone once more.
    for hours, level, undo in (
        (4, factor, False),
        (2, factor, False),
        (3, factor, True),
        (5, factor, False),
        (30, 1, True),
    ):
        batches.append(run_in_batches(harness, harness.now + hours * HOUR_MS, rng, split_count=1, novelty=level))
        harness.detector.accept({"model": "als"}, undo=undo)
        acceptances.append((harness.now, undo))
    batches.append(run_in_batches(harness, harness.now + DAY_MS, rng, split_count=1))
    assert list_transitions(harness.alerts).count("resolved") >= 2
    assert_same_alerts(harness, merge_by_time(*batches), acceptances=acceptances)


def test_excluded_dates_are_left_out_as_in_the_naive_detector():
    profile = TrafficProfile(rate=0.2, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0)
    rng = np.random.default_rng(0)
    harness = DriftHarness(profile, drift_excluded_dates="2026-01-04..2026-01-05")
    get_factor = make_random_shifts(rng)
    batches = [run_in_batches(harness, 3 * DAY_MS, rng, split_count=2)]
    batches.append(
        run_in_batches(
            harness, 5 * DAY_MS, rng, split_count=2, novelty=lambda time: 1 - 0.2 * (time - 3 * DAY_MS) / (2 * DAY_MS)
        )
    )
    batches.append(
        run_in_batches(harness, 11 * DAY_MS, rng, split_count=4, novelty=lambda time: get_factor(time - 5 * DAY_MS))
    )
    lists = merge_by_time(*batches)
    assert_same_alerts(harness, lists, excluded_days=[START_MS // DAY_MS + 3, START_MS // DAY_MS + 4])
    with pytest.raises(AssertionError):
        assert_same_alerts(harness, lists)


def test_stalls_are_left_out_as_in_the_naive_detector():
    rng = np.random.default_rng(0)
    harness = DriftHarness(TrafficProfile(rate=0.4, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0))
    batches = [run_in_batches(harness, 2 * DAY_MS + NOON, rng, split_count=2)]
    # The first fall lies within a stall, and the second one has a stall in its middle.
    for hours, level, is_stalled in ((1, 1, 1), (5, 0.5, 1), (9, 1, 0), (3, 0.5, 0), (4, 1, 1), (2, 0.5, 0), (9, 1, 0)):
        harness.stalled_since = (harness.stalled_since or harness.now) if is_stalled else None
        batches.append(run_in_batches(harness, harness.now + hours * HOUR_MS, rng, split_count=1, novelty=level))
    assert list_transitions(harness.alerts) == ["critical", "resolved"]
    assert_same_alerts(harness, merge_by_time(*batches))


@pytest.mark.parametrize("other_traffic", [1, 0])
def test_the_incident_of_a_retired_segment_resolves_as_in_the_naive_detector(other_traffic):
    profile = TrafficProfile(rate=0.3, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0)
    rng = np.random.default_rng(0)
    harness = DriftHarness(profile, models=("als", "knn"))
    batches = [run_in_batches(harness, 2 * DAY_MS + NOON, rng, split_count=2)]
    harness.levels["als"] = 0.4
    batches.append(run_in_batches(harness, harness.now + 3 * HOUR_MS, rng, split_count=1))
    harness.traffic = {"als": 1e-9, "knn": other_traffic}
    batches.append(run_in_batches(harness, 4 * DAY_MS, rng, split_count=2))
    assert list_transitions(harness.alerts) == ["critical", "resolved"]
    assert_same_alerts(harness, merge_by_time(*batches))


def test_a_segment_returns_after_days_of_silence_as_in_the_naive_detector():
    rng = np.random.default_rng(0)
    harness = DriftHarness(
        TrafficProfile(rate=0.3, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0, state_age_ms=30 * DAY_MS)
    )
    batches = []
    for day, traffic, level in ((3, 1, 1), (7, 1e-9, 1), (8, 1, 0.72), (9, 1, 0.3)):
        harness.traffic["als"] = traffic
        batches.append(run_in_batches(harness, day * DAY_MS, rng, split_count=1, novelty=level))
    assert list_transitions(harness.alerts)[-1] == "critical"
    assert_same_alerts(harness, merge_by_time(*batches))


def test_a_segment_learns_again_after_two_weeks_of_silence_as_in_the_naive_detector():
    profile = TrafficProfile(
        rate=0.1, night_ratio=0.7, daily_amplitude=0.05, cold_user_share=0, state_age_ms=30 * DAY_MS
    )
    rng = np.random.default_rng(0)
    harness = DriftHarness(profile, models=("als", "knn"))
    batches = []
    # `als` returns as a new model, so it is compared with its sibling, and not with its previous level.
    for day, traffic, level in ((3, 1, 2), (19, 1e-9, 2), (21, 1, 1), (22, 1, 0.3)):
        harness.traffic["als"] = traffic
        harness.levels["als"] = level
        batches.append(run_in_batches(harness, day * DAY_MS, rng, split_count=1))
    assert [alert.time > 21 * DAY_MS for alert in filter_alerts(harness.alerts)] == [True]
    assert_same_alerts(harness, merge_by_time(*batches))


def test_a_cold_user_surge_is_weighted_as_in_the_naive_detector():
    profile = TrafficProfile(
        rate=1, night_ratio=0.7, daily_amplitude=0.05, bestseller_novelty=0.5, state_age_ms=30 * DAY_MS
    )
    rng = np.random.default_rng(0)
    harness = DriftHarness(profile)
    batches = [run_in_batches(harness, 2 * DAY_MS + NOON, rng, split_count=2)]
    # First an e-mail brings a surge. Later all users are cold, as when their ids no longer match.
    for hours, rate, cold_user_share in ((2, 40, 0.98), (6, 1, 0.15), (2, 10, 1), (6, 1, 0.15)):
        harness.profile = replace(profile, rate=rate, cold_user_share=cold_user_share)
        batches.append(run_in_batches(harness, harness.now + hours * HOUR_MS, rng, split_count=1))
    assert "critical" in list_transitions(harness.alerts)
    assert_same_alerts(harness, merge_by_time(*batches))


def get_total_sums(harness):
    """Returns the number of observations in the last series, and their sum."""
    return harness.detector.create_checkpoint().series_arrays["hours"][-1, :, :2].sum(axis=0).tolist()


@pytest.mark.parametrize("rate", [1, 12])
def test_a_feedback_metric_also_counts_the_follow_ups(rate):
    profile = TrafficProfile(rate=rate)
    rng = np.random.default_rng(rate)
    harness = DriftHarness(profile, enabled_metrics="serendipity")
    batches = [run_in_batches(harness, 5 * HOUR_MS, rng)]
    harness.profile = replace(profile, rate=20 * rate, cold_user_share=0.95)
    lists = merge_by_time(*batches, run_in_batches(harness, 6 * HOUR_MS, rng))
    expected = compute_weighted_sums(lists, "serendipity", *sample_rows_by_minute(lists, START_MS))
    assert get_total_sums(harness) == pytest.approx(np.sum(list(expected.values()), axis=0), 1e-5)


@pytest.mark.parametrize("rate", [1, 12])
def test_personalization_compares_each_observation_with_the_previous_one(rate):
    harness = DriftHarness(TrafficProfile(rate=rate, cold_user_share=0), enabled_metrics="personalization")
    harness.fallback_shares["als"] = 0.6
    lists = run_in_batches(harness, 3 * HOUR_MS, np.random.default_rng(rate))
    items = [set(range(first, first + LIST_LENGTH)) for first in lists["first_item"]]
    visit_rows, _ = sample_rows_by_minute(lists, START_MS)
    sampled_rows = [row for rows in visit_rows.values() for row in rows]
    values = {
        row: 1 - len(items[row] & items[previous_row]) / LIST_LENGTH for previous_row, row in pairwise(sampled_rows)
    }
    expected = [
        values[row] for rows in drop_same_user_minutes(lists, visit_rows).values() for row in rows if row in values
    ]
    assert get_total_sums(harness) == pytest.approx([len(expected), sum(expected)])


def test_personalization_depends_neither_on_batches_nor_on_the_order_of_lists_with_equal_times():
    totals = []
    rng = np.random.default_rng(0)
    for split_count in (0, 40):
        harness = DriftHarness(TrafficProfile(rate=400, cold_user_share=0), enabled_metrics="novelty,personalization")
        harness.fallback_shares["als"] = 0.6
        lists = harness.generate_lists(HOUR_MS)
        lists["time"], lists["user"] = lists["time"] // 1000 * 1000, 1 + np.arange(len(lists["time"]))
        order = np.lexsort([rng.random(len(lists["time"])), lists["time"]])
        for start, end in pairwise([0, *np.sort(rng.integers(HOUR_MS, size=split_count)).tolist(), HOUR_MS]):
            rows = order[slice(*lists["time"].searchsorted([start, end]))]
            harness.feed({name: column[rows] for name, column in lists.items()}, end)
        totals.append(get_total_sums(harness))
    assert totals[0] == totals[1]
    assert totals[0][0] == len(lists["time"]) - 1
    assert totals[0][1] / totals[0][0] == pytest.approx(1 - 0.6**2, abs=0.04)


def test_a_weekend_fall_is_learned_as_in_the_naive_detector():
    rng = np.random.default_rng(0)
    harness = DriftHarness(TrafficProfile(rate=0.06, night_ratio=0.7, cold_user_share=0.03, bestseller_novelty=0.4))

    def get_factor(time):
        is_weekend = (time // DAY_MS - 2) % 7 < 2
        is_collapsed = (time >= 23.5 * DAY_MS) & (time < 24 * DAY_MS)
        return np.where(is_weekend, 0.6, 1) * np.where(is_collapsed, 0.4, 1)

    assert_same_alerts(harness, run_in_batches(harness, 26 * DAY_MS, rng, novelty=get_factor))
    assert [
        alert.time // DAY_MS for alert in filter_critical(filter_alerts(harness.alerts)) if alert.time > 7 * DAY_MS
    ] == [23]
