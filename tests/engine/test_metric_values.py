"""Worked examples of metric values, and the rules for segments, windows and disabled metrics."""

import pytest

from streamer.api.formulas import novelty
from streamer.diagnostics.join_coverage import detect_id_mismatches
from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.model.events import InteractionBatch, Step
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from tests.driver import START_MS, Driver, evaluate_log, make_interaction, make_recommendation
from tests.engine.test_time import advance_streams
from tests.events import make_recommendation_batch

POPULARITY = {1: 80, 2: 50, 3: 30, 4: 20, 5: 5, 6: 5, 7: 5}
POPULARITY_WITHOUT_RARE_ITEMS = {item: POPULARITY[item] for item in (1, 2, 3, 4)}


@pytest.mark.parametrize(
    ("popularity", "expected"), [(POPULARITY, 1.474283), (POPULARITY_WITHOUT_RARE_ITEMS, 2.010762)]
)
def test_novelty_matches_the_worked_example(popularity, expected):
    log = [
        make_interaction(str(user), str(item), 0)
        for item, user_count in popularity.items()
        for user in range(user_count)
    ]
    log += [make_interaction(str(user), "8", 0) for user in range(100)]
    _, rows = evaluate_log([*log, make_recommendation("u", "153", 1)])
    assert rows[0]["novelty"] == pytest.approx(expected, abs=1e-6)
    assert novelty([1, 5, 3], popularity, 100) == pytest.approx(expected, abs=1e-6)


def test_unknown_items_can_be_left_out_of_the_sum():
    assert novelty([1, 5, 3], POPULARITY_WITHOUT_RARE_ITEMS, 100, default_popularity=None) == pytest.approx(
        0.475705, abs=1e-6
    )


def count_lists_by_model(engine):
    return {segment.labels["model"]: segment.lists for segment in engine.build_report().segments}


@pytest.mark.parametrize("max_step_events", [1, 1000])
def test_segments_beyond_the_limit_go_to_other_until_one_expires(max_step_events):
    driver = Driver(max_segments=2, windows="1h")
    times = {
        "A": [0, 50 * MINUTE_MS, 2 * HOUR_MS],
        "B": [1],
        "C": [2, 59 * MINUTE_MS, 61 * MINUTE_MS, 2 * HOUR_MS],
        "other": [3],
    }
    driver.send(*[make_recommendation("u", "a", time, model=model) for model in times for time in times[model]])
    driver.send(
        *[
            make_recommendation("u", "a", 2 * HOUR_MS + MINUTE_MS, model="A"),
            make_interaction("u", "a", 2 * HOUR_MS + MINUTE_MS),
        ]
        * 5
    )
    driver.poll(max_step_events=max_step_events)
    driver.finish(START_MS + 3 * HOUR_MS)
    assert count_lists_by_model(driver.engine) == {"A": 8, "C": 2, "other": 3}
    assert all(segment.totals["precision"][1] == segment.lists for segment in driver.engine.build_report().segments)


def test_without_labels_there_is_one_segment():
    engine = Engine(Settings.parse(labels=""))
    engine.apply_step(
        Step(
            InteractionBatch.empty(),
            make_recommendation_batch([make_recommendation("u", "a", 0)], labels=()),
            START_MS + 1,
        )
    )
    assert [(segment.labels, segment.lists) for segment in engine.build_report().segments] == [({}, 1)]


def test_an_empty_window_has_no_metric_values():
    driver = Driver()
    driver.send(make_interaction("u", "a", 0), make_recommendation("u", "ab", 1))
    advance_streams(driver, 30 * MINUTE_MS)
    rolling = driver.engine.build_report().segments[0].rolling
    assert (rolling["5m"], rolling["1h"]["cold_item_share"]) == ({}, 0.5)


def test_reports_with_a_work_budget_refresh_the_segments_in_round_robin():
    engine, _ = evaluate_log(
        [make_interaction("u", "a", 0), *[make_recommendation("u", "a", 1, model=model) for model in "ABC"]],
        windows="1h",
    )
    refreshed_counts = [
        sum("coverage" in segment.rolling["1h"] for segment in engine.build_report(work_budget=1).segments)
        for _ in range(3)
    ]
    assert refreshed_counts == [1, 2, 3]


def test_novelty_alone_stores_no_pairs():
    engine, rows = evaluate_log(
        [make_interaction("u", "a", 0), make_interaction("u", "b", 0), make_recommendation("u", "a", 1)],
        enabled_metrics="novelty",
    )
    report = engine.build_report()
    assert rows == [{"request_id": None, "user_id": "u", "timestamp": START_MS + 1, "novelty": 0}]
    assert (report.size.pair_bytes, report.segments[0].rolling["5m"], report.references) == (0, {"novelty": 0}, {})


def test_an_unknown_metric_is_rejected_with_a_suggestion():
    with pytest.raises(StreamerError, match="did you mean novelty"):
        evaluate_log([make_interaction("u", "a", 0)], enabled_metrics="novelt")


def test_feedback_is_counted_by_match_result():
    driver = Driver()
    times = {"found": MINUTE_MS + SECOND_MS, "early": 0, "late": 20 * MINUTE_MS}
    driver.send(*[make_recommendation("u", "a", MINUTE_MS, request_id=request) for request in times])
    driver.send(
        *[make_interaction("u", "a", time, request_id=request) for request, time in {**times, "unknown": 0}.items()]
    )
    for time in (50 * SECOND_MS, 18 * MINUTE_MS, DAY_MS):
        advance_streams(driver, time)
    assert driver.engine.build_report().feedback == {"total": 4, "found": 1, "before_list": 1, "after_settled": 1}


@pytest.mark.parametrize(
    ("user_format", "item_format", "expected"),
    [("{}", "{}", set()), (None, "{}", set()), ("{}", "sku-{}", {"items"}), ("user-{}", "{}", {"users"})],
)
def test_mismatched_ids_are_detected(user_format, item_format, expected):
    log = [make_interaction(str(index), str(index), 0) for index in range(500)]
    log += [
        make_recommendation(user_format and user_format.format(index), [item_format.format(index)], 1)
        for index in range(100)
    ]
    engine, _ = evaluate_log(log)
    assert {
        kind for kind, is_mismatched in detect_id_mismatches(engine.build_report()).items() if is_mismatched
    } == expected
