"""Drift detection on simulated events that pass through the full engine."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pytest import approx

from streamer import simulator
from streamer.columnar.columns import RaggedArray, StringArray
from streamer.columnar.serialization import load_deferred
from streamer.engine.engine import Engine
from streamer.model.events import Step
from streamer.settings import Settings
from streamer.simulator import Simulator, TrafficProfile
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS, round_trip_archive

pytestmark = pytest.mark.slow


SMALL_SHAPE = TrafficProfile(user_count=20_000, item_count=2000)
ONSET = START_MS + 2 * DAY_MS + 12 * HOUR_MS


def restore_engine(checkpoint, **raw_settings):
    engine = Engine(Settings.parse(**raw_settings))
    engine.restore(checkpoint)
    return engine


@pytest.fixture(scope="module")
def healthy():
    """The checkpoint and the simulator after healthy traffic up to ONSET."""
    engine = Engine(Settings())
    traffic = Simulator(1, START_MS, SMALL_SHAPE)
    assert not engine.apply_step(Step(*traffic.advance(ONSET), ONSET)).alerts
    return load_deferred(engine.create_checkpoint()), traffic


def resume(healthy):
    checkpoint, traffic = copy.deepcopy(healthy[0]), copy.deepcopy(healthy[1])
    return restore_engine(checkpoint), traffic


def run_incidents(healthy, *incidents, minutes=30, transform_lists=lambda lists: lists):
    """Returns the alerts, and the verdicts on novelty by model."""
    engine, traffic = resume(healthy)
    traffic.add_incidents(*incidents)
    interactions, lists = traffic.advance(ONSET + minutes * MINUTE_MS)
    alerts = engine.apply_step(Step(interactions, transform_lists(lists), traffic.now_ms)).alerts
    verdicts = engine.build_report().drift.verdicts
    return alerts, {verdict.labels["model"]: verdict for verdict in verdicts if verdict.metric == "novelty"}


def get_cause_shares(verdict):
    """Returns the shares of the deviation that come from items, popularity and traffic."""
    cause = verdict.incidents[-1].cause
    return np.array([cause.from_items, cause.from_popularity, cause.from_traffic]) / (verdict.value - verdict.expected)


def test_a_fallback_to_bestsellers_is_attributed_to_those_items(healthy):
    alerts, verdicts = run_incidents(healthy, simulator.BestsellerFallback(ONSET, model="als"))
    assert (
        min(alert.time for alert in alerts if (alert.labels["model"], alert.severity) == ("als", "page"))
        <= ONSET + 2 * MINUTE_MS
    )
    shifts = verdicts["als"].incidents[-1].cause.items
    assert {shift.item for shift in shifts} == {f"item-{rank}" for rank in range(1, 11)}
    assert all(shift.share_now == approx(0.1) and shift.share_before < 0.02 for shift in shifts)
    assert get_cause_shares(verdicts["als"]) == approx([1, 0, 0], abs=0.1)
    assert verdicts["explorer"].drift == 0


def test_traffic_that_moves_to_a_fallback_is_attributed_to_traffic(healthy):
    alerts, verdicts = run_incidents(healthy, simulator.FallbackTraffic(ONSET, share=0.6))
    assert {alert.labels["model"] for alert in alerts} == {"*", "fallback"}
    assert get_cause_shares(verdicts["*"]) == approx([0, 0, 1], abs=0.15)
    assert any("fallback went from 0%" in remark for remark in verdicts["*"].incidents[-1].cause.remarks)


def test_a_successor_is_explained_against_the_model_that_it_replaced(healthy):
    staged = simulator.Rename(ONSET, "als-2", model="als"), simulator.NoveltyShift(ONSET, -0.4, model="als")
    _, verdicts = run_incidents(healthy, *staged)
    assert get_cause_shares(verdicts["als-2"]) == approx([1, 0, 0], abs=0.15)


def test_a_jump_in_cold_items_and_users_gets_remarks(healthy):
    def replace_ids(lists):
        items, users = (
            StringArray.from_strings([f"x{name}" for name in ids.tolist()]) for ids in (lists.items.values, lists.user)
        )
        return replace(lists, items=RaggedArray(lists.items.offsets, items), user=users)

    _, verdicts = run_incidents(healthy, transform_lists=replace_ids)
    item_remark, user_remark = verdicts["als"].incidents[-1].cause.remarks
    assert verdicts["als"].drift == 1
    assert re.fullmatch(r"Cold items went from \d% to \d\d+% of what is served.", item_remark)
    assert user_remark.startswith("Lists for users with no history went from ")


def test_the_same_items_becoming_popular_are_attributed_to_popularity(healthy):
    engine, traffic = resume(healthy)
    past_interactions, _ = Simulator(1, START_MS, SMALL_SHAPE).advance(ONSET)
    burst = past_interactions[np.arange(len(past_interactions)).repeat(3)]
    users = burst.user[np.random.default_rng(0).permutation(len(burst))]
    engine.apply_step(
        Step(replace(burst, time=np.full(len(burst), ONSET), user=users), traffic.advance(ONSET)[1], ONSET + 1)
    )
    engine.apply_step(Step(*traffic.advance(ONSET + 30 * MINUTE_MS), traffic.now_ms))
    verdict = next(verdict for verdict in engine.build_report().drift.verdicts if verdict.labels["model"] == "als")
    assert get_cause_shares(verdict) == approx([0, 1, 0], abs=0.15)


def test_a_crawler_alerts_only_on_the_population(healthy):
    alerts, verdicts = run_incidents(healthy, simulator.Crawler(ONSET), minutes=24 * 60)
    assert [(alert.metric, alert.state) for alert in alerts] == [("population", "firing"), ("population", "resolved")]
    assert verdicts["trending"].drift == 0


def test_a_stall_of_a_sparse_interaction_stream_makes_verdicts_undetermined():
    shape = replace(SMALL_SHAPE, lists_per_minute=15, models=simulator.MODELS[1:2])
    engine = Engine(Settings())
    traffic = Simulator(1, START_MS, shape, [simulator.Stall(ONSET)])
    assert not engine.apply_step(Step(*traffic.advance(ONSET + 9 * HOUR_MS), traffic.now_ms)).alerts
    report = engine.build_report()
    assert report.segments[0].unreachable["stalled"] == 0
    for verdict in report.drift.verdicts:
        is_about_serving = verdict.metric in ("empty_share", "list_length", "traffic")
        assert (verdict.drift, verdict.reason) == ((0, None) if is_about_serving else (None, "stalled"))


def run_mixed_incidents(splits=(), restarts=(), **raw_settings):
    """Returns the alerts and the last report. `splits` and `restarts` are milliseconds from the second day on."""
    day = START_MS + DAY_MS
    staged = [
        simulator.BestsellerFallback(day + HOUR_MS, end=day + 2 * HOUR_MS, model="als"),
        simulator.Rename(day + 3 * HOUR_MS, "als-2", model="als"),
        simulator.NoveltyShift(day + 3 * HOUR_MS, -0.5, model="als"),
        simulator.Stall(day + 4 * HOUR_MS, end=day + 5 * HOUR_MS),
        simulator.Crawler(day + 6 * HOUR_MS, factor=1.8),
        simulator.Rename(day + 7 * HOUR_MS, "als-3", model="als"),
    ]
    engine = Engine(Settings.parse(**raw_settings))
    traffic = Simulator(2, START_MS, SMALL_SHAPE, staged)
    alerts = []
    for split in sorted({*splits, *restarts, 9 * HOUR_MS}):
        alerts += engine.apply_step(Step(*traffic.advance(day + split), day + split)).alerts
        if split in restarts:
            engine = restore_engine(round_trip_archive(engine.create_checkpoint()), **raw_settings)
    return alerts, engine.build_report().drift


def summarize_incidents(report):
    return [
        (
            incident.start,
            incident.end,
            incident.cause and ([shift.item for shift in incident.cause.items], round(incident.cause.from_items, 9)),
        )
        for verdict in report.verdicts
        for incident in verdict.incidents
    ]


FEW_SEGMENTS = {"max_segments": 4, "windows": "5m,1h"}  # The third model reuses the first one's segment.


@pytest.fixture(scope="module")
def uninterrupted():
    return run_mixed_incidents(**FEW_SEGMENTS)


split_times = st.one_of(
    st.integers(-DAY_MS + 1, 9 * HOUR_MS),
    st.builds(lambda hour, offset: hour * HOUR_MS + offset * 30_000, st.integers(1, 7), st.integers(0, 12)),
)


@settings(max_examples=4, phases=[Phase.generate])
@given(splits=st.lists(split_times, min_size=5, max_size=60), restarts=st.lists(split_times, min_size=1, max_size=3))
def test_batch_splits_and_restarts_change_no_alert_and_no_cause(uninterrupted, splits, restarts):
    alerts, report = run_mixed_incidents(splits, restarts, **FEW_SEGMENTS)
    assert {alert.labels.get("model") for alert in alerts} >= {"als", "als-2", "als-3", None}
    assert alerts == uninterrupted[0]
    assert summarize_incidents(report) == summarize_incidents(uninterrupted[1])
    assert [replace(verdict, incidents=()) for verdict in report.verdicts] == [
        replace(verdict, incidents=()) for verdict in uninterrupted[1].verdicts
    ]


def test_each_metrics_cause_adds_up_to_its_deviation(healthy):
    engine, traffic = resume(healthy)
    traffic.add_incidents(simulator.BestsellerFallback(ONSET, model="als"), simulator.Echo(ONSET, model="explorer"))
    for minutes in (3, 47, 300):
        engine.apply_step(Step(*traffic.advance(ONSET + minutes * MINUTE_MS), traffic.now_ms))
        firing = [verdict for verdict in engine.build_report().drift.verdicts if verdict.drift]
        assert [get_cause_shares(verdict).sum() for verdict in firing] == approx([1] * len(firing))
        assert all(get_cause_shares(verdict)[0] > 0.8 for verdict in firing)
    assert {"novelty", "personalization", "unexpectedness"} <= {verdict.metric for verdict in firing}


def test_slow_decay_is_explained_against_the_exposure_of_weeks_ago():
    shape = replace(SMALL_SHAPE, lists_per_minute=15, models=simulator.MODELS[1:2])
    start = START_MS + 14 * DAY_MS
    engine = Engine(Settings.parse(history="3d", enabled_metrics="novelty"))
    traffic = Simulator(3, START_MS, shape, [simulator.Decay(start)])
    alerts = []
    for day in range(1, 24):
        alerts += engine.apply_step(Step(*traffic.advance(START_MS + day * DAY_MS), traffic.now_ms)).alerts
    assert [(alert.labels["model"], alert.state) for alert in alerts[:2]] == [("*", "firing"), ("als", "firing")]
    assert alerts[0].time > start
    (verdict,) = [verdict for verdict in engine.build_report().drift.verdicts if verdict.labels["model"] == "als"]
    cause = verdict.incidents[0].cause
    assert cause.from_items < -0.15
    assert all(shift.item.startswith("item-") for shift in cause.items)
    assert cause.remarks[-1].endswith("up to two weeks ago.")
