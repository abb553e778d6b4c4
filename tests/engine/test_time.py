"""Tests each rule of docs/time.md: the watermark, idle streams, late events and list fragments."""

import pytest

from streamer.event_time import reorder_buffer
from streamer.model.events import INTERACTIONS, MIN_TIMESTAMP, RECOMMENDATIONS
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from tests.driver import START_MS, Driver, make_interaction, make_recommendation


def make_filler_clicks(offset_ms, count=5):
    return [make_interaction("filler", "filler", offset_ms)] * count


def make_filler_lists(offset_ms, count=5):
    return [make_recommendation("filler", [], offset_ms)] * count


def advance_streams(driver, offset_ms):
    """Advances both streams to `offset_ms` with filler events, and polls."""
    driver.send(*make_filler_clicks(offset_ms), *make_filler_lists(offset_ms))
    driver.poll()


def get_score_rows(driver):
    """Returns the score rows, without those of filler lists."""
    return [row for row in driver.rows if row["user_id"] != "filler"]


def test_a_list_comes_before_an_interaction_of_the_same_time_and_is_credited_by_it():
    driver = Driver()
    driver.send(make_interaction("u", "a", 0))
    driver.poll()
    driver.send(make_recommendation("u", "a", 0))
    advance_streams(driver, HOUR_MS)
    assert [(row["unseen_share"], row["precision"]) for row in get_score_rows(driver)] == [(1, 1)]


def test_the_watermark_is_the_slower_stream_minus_lateness_and_never_decreases():
    driver = Driver()
    driver.send(*make_filler_clicks(HOUR_MS), *make_filler_lists(10 * MINUTE_MS))
    driver.poll()
    assert driver.watermark_offset_ms == 10 * MINUTE_MS - 30 * SECOND_MS
    advance_streams(driver, MINUTE_MS)
    assert driver.watermark_offset_ms == 10 * MINUTE_MS - 30 * SECOND_MS


def test_the_watermark_stays_behind_wall_time():
    driver = Driver(wall_time_ms=START_MS + MINUTE_MS)
    advance_streams(driver, HOUR_MS)
    assert driver.watermark_offset_ms == 30 * SECOND_MS


def test_the_slowest_partition_with_unread_messages_holds_back_the_watermark():
    driver = Driver(partition_count=2, lateness="0")
    driver.send(*make_filler_clicks(MINUTE_MS), partition=1)
    driver.send(*make_filler_clicks(HOUR_MS), *make_filler_lists(HOUR_MS))
    driver.poll(lagging=[(INTERACTIONS, 1)])
    assert driver.watermark_offset_ms == MINUTE_MS
    driver.poll()
    assert driver.watermark_offset_ms == HOUR_MS


def test_a_partition_that_was_never_fetched_holds_back_the_watermark():
    driver = Driver(partition_count=2)
    driver.send(*make_filler_clicks(HOUR_MS), *make_filler_lists(HOUR_MS))
    for _ in range(3):
        driver.poll(lagging=[(RECOMMENDATIONS, 1)], elapsed_ms=HOUR_MS)
    assert driver.buffer.watermark == MIN_TIMESTAMP


@pytest.mark.parametrize("outlier_ms", [-DAY_MS, DAY_MS])
@pytest.mark.parametrize("is_caught_up", [False, True])
@pytest.mark.parametrize("index", [2, 5])
def test_an_outlier_timestamp_does_not_move_the_watermark(outlier_ms, is_caught_up, index):
    driver = Driver(lateness="0")
    clicks = make_filler_clicks(MINUTE_MS)
    clicks.insert(index, make_interaction("u", "a", outlier_ms))
    driver.send(*clicks, *make_filler_lists(2 * DAY_MS))
    driver.poll(lagging=[] if is_caught_up else [(INTERACTIONS, 0)])
    assert driver.watermark_offset_ms == MINUTE_MS


def test_the_last_two_messages_advance_the_watermark_even_from_different_partitions():
    driver = Driver(partition_count=2, lateness="0")
    for partition in range(2):
        driver.send(
            *make_filler_clicks(0),
            *make_filler_clicks(HOUR_MS, 1),
            *make_filler_lists(0),
            *make_filler_lists(HOUR_MS, 1),
            partition=partition,
        )
    driver.poll()
    assert driver.watermark_offset_ms == HOUR_MS


def test_an_idle_stream_stops_holding_back_the_watermark():
    driver = Driver(lateness="0")
    advance_streams(driver, 0)
    driver.wall_time_ms += 59 * SECOND_MS
    driver.send(*make_filler_clicks(HOUR_MS))
    driver.poll()
    assert driver.watermark_offset_ms == 0
    driver.poll(elapsed_ms=SECOND_MS)
    assert driver.watermark_offset_ms == HOUR_MS


def test_while_both_streams_are_idle_lists_settle_and_an_old_log_does_not_jump_to_today():
    driver = Driver()
    driver.send(make_interaction("u", "a", -MINUTE_MS), make_recommendation("u", "a", 0))
    driver.poll()
    driver.poll(elapsed_ms=15 * MINUTE_MS + 30 * SECOND_MS)
    assert (driver.watermark_offset_ms, get_score_rows(driver)) == (15 * MINUTE_MS, [])
    driver.poll(elapsed_ms=1)
    assert len(get_score_rows(driver)) == 1


def test_an_outlier_at_wall_time_does_not_advance_an_idle_old_log():
    driver = Driver(partition_count=2, lateness="0")
    driver.send(make_interaction("u", "a", driver.wall_time_ms - START_MS), partition=1)
    advance_streams(driver, 0)
    driver.poll(elapsed_ms=2 * MINUTE_MS)
    assert driver.watermark_offset_ms == 2 * MINUTE_MS


def test_idle_time_counts_only_up_to_the_last_broker_response():
    driver = Driver(lateness="0")
    advance_streams(driver, 0)
    for topic_partition in driver.topic_partitions:
        driver.merger.set_partition_status(topic_partition, True, as_of=driver.wall_time_ms + SECOND_MS)
    assert driver.runner.start_next_step(driver.merger.compute_watermark(driver.wall_time_ms + HOUR_MS)) is None


def test_downtime_is_not_idle_time():
    driver = Driver(lateness="0")
    advance_streams(driver, 0)
    driver.poll(lagging=driver.topic_partitions)
    driver.poll(lagging=driver.topic_partitions, elapsed_ms=HOUR_MS)
    driver.poll(elapsed_ms=HOUR_MS)
    driver.restart()
    driver.poll(elapsed_ms=HOUR_MS)
    assert driver.watermark_offset_ms == 0
    driver.poll(elapsed_ms=2 * MINUTE_MS)
    assert driver.watermark_offset_ms == 2 * MINUTE_MS


@pytest.mark.parametrize(
    ("interval_ms", "expected_timeout_ms"), [(5 * MINUTE_MS, 10 * MINUTE_MS), (45 * MINUTE_MS, HOUR_MS)]
)
def test_the_idle_timeout_grows_for_a_stream_that_is_shipped_in_batches(interval_ms, expected_timeout_ms):
    driver = Driver()
    advance_streams(driver, 0)
    for batch_number in (1, 2):
        driver.wall_time_ms += interval_ms
        driver.send(*make_filler_lists(batch_number * interval_ms))
        driver.poll()
        driver.send(
            make_interaction("u", "a", (batch_number - 1) * interval_ms + MINUTE_MS),
            *make_filler_clicks(batch_number * interval_ms),
        )
        driver.poll()
        assert driver.late_counts[INTERACTIONS] == 1
        assert driver.merger.streams[INTERACTIONS].idle_timeout_ms == expected_timeout_ms
    driver.restart()
    assert driver.merger.streams[INTERACTIONS].idle_timeout_ms == expected_timeout_ms


def test_an_idle_period_without_late_events_leaves_the_idle_timeout_unchanged():
    driver = Driver()
    advance_streams(driver, 0)
    driver.poll(elapsed_ms=HOUR_MS)
    advance_streams(driver, HOUR_MS)
    assert driver.merger.streams[INTERACTIONS].idle_timeout_ms == MINUTE_MS


@pytest.mark.parametrize(("length", "is_paused"), [(1, False), (100, True)])
def test_long_lists_are_read_less_far_ahead(length, is_paused, monkeypatch):
    monkeypatch.setattr("streamer.event_time.watermark._MAX_READ_AHEAD_WEIGHT", 2000)
    driver = Driver()
    items = list(map(str, range(length)))
    driver.send(*make_filler_clicks(HOUR_MS, 400), *(make_recommendation("u", items, DAY_MS) for _ in range(400)))
    driver.poll(lagging=driver.topic_partitions)
    assert bool(driver.merger.find_partitions_to_pause()) == is_paused


def test_a_partition_far_ahead_is_paused_and_the_one_that_holds_back_the_watermark_is_not():
    driver = Driver(max_waiting=1000)
    driver.send(*make_filler_clicks(DAY_MS, 400), *make_filler_lists(HOUR_MS, 400))
    driver.poll(lagging=driver.topic_partitions)
    assert driver.merger.find_partitions_to_pause() == {(INTERACTIONS, 0)}
    driver.send(*make_filler_lists(DAY_MS, 200))
    driver.poll(lagging=driver.topic_partitions)
    assert driver.merger.find_partitions_to_pause() == set()


def test_a_full_buffer_applies_the_oldest_events_and_counts_them():
    driver = Driver(max_waiting=10)
    driver.send(*[make_interaction("u", "a", time) for time in range(25)])
    driver.poll(lagging=driver.topic_partitions)
    assert (driver.buffer.forced_event_count, len(driver.buffer), driver.engine.build_report().interactions) == (
        15,
        10,
        15,
    )


def test_a_late_interaction_updates_state_and_credits_open_lists_only():
    driver = Driver()
    driver.send(make_recommendation("u", "a", 0), make_recommendation("u", "a", 2 * MINUTE_MS))
    advance_streams(driver, 16 * MINUTE_MS)
    driver.send(make_interaction("u", "a", 3 * MINUTE_MS), make_recommendation("u", "a", 17 * MINUTE_MS))
    advance_streams(driver, HOUR_MS)
    assert driver.late_counts == {INTERACTIONS: 1, RECOMMENDATIONS: 0}
    assert [(row["precision"], row["unseen_share"]) for row in get_score_rows(driver)] == [(0, 1), (1, 1), (0, 0)]


def test_clicks_uploaded_within_the_grace_end_a_stall():
    driver = Driver()
    driver.send(*make_filler_clicks(0, 500), make_recommendation("u", "a", MINUTE_MS))
    advance_streams(driver, 12 * MINUTE_MS)
    driver.send(make_interaction("u", "a", 2 * MINUTE_MS))
    advance_streams(driver, HOUR_MS)
    assert [row["precision"] for row in get_score_rows(driver)] == [1]


def test_a_late_list_is_counted_and_scored_unless_it_is_over_an_hour_late():
    driver = Driver(lateness="0")
    advance_streams(driver, 2 * HOUR_MS)
    driver.send(
        make_recommendation("u", "a", HOUR_MS - 1),
        make_recommendation("v", "a", HOUR_MS),
        make_recommendation("w", "a", 2 * HOUR_MS),
    )
    advance_streams(driver, DAY_MS)
    counts = driver.get_counters(RECOMMENDATIONS)
    assert (counts["late_total"], counts["dropped_lists_total"]) == (1, 1)
    assert [row["user_id"] for row in get_score_rows(driver)] == ["v", "w"]


def test_a_late_list_sees_only_other_users_later_clicks_and_is_credited_by_its_users():
    driver = Driver()
    driver.send(
        make_interaction("u", "a", MINUTE_MS),
        make_interaction("v", "b", MINUTE_MS),
        make_interaction("u", "c", 11 * MINUTE_MS),
    )
    advance_streams(driver, 50 * MINUTE_MS)
    driver.send(make_recommendation("u", "abc", 0))
    advance_streams(driver, DAY_MS)
    (row,) = get_score_rows(driver)
    assert (row["unseen_share"], row["cold_item_share"], row["precision"]) == (1, 2 / 3, 1 / 3)


@pytest.mark.parametrize(
    ("click_offset_ms", "is_list_open", "expected_hit"),
    [(-HOUR_MS, False, 1), (-HOUR_MS - 1, False, 0), (-20 * DAY_MS, True, 1)],
)
def test_a_click_with_the_request_id_credits_the_list_despite_an_earlier_timestamp(
    click_offset_ms, is_list_open, expected_hit
):
    driver = Driver()
    click = make_interaction("u", "a", click_offset_ms, request_id="r")
    driver.send(make_recommendation("u", "a", 0, request_id="r"), *[click] * (not is_list_open))
    advance_streams(driver, MINUTE_MS)
    driver.send(*[click] * is_list_open)
    advance_streams(driver, DAY_MS)
    assert [(row["hit_rate"], row["unseen_share"]) for row in get_score_rows(driver)] == [(expected_hit, expected_hit)]


def test_a_duplicate_list_is_scored_once_also_across_a_restart():
    driver = Driver()
    original = make_recommendation("u", "ab", 0, request_id="r")
    variants = [original | change for change in ({"items": ["b", "a"]}, {"model": "B"}, {"user_id": "v"})]
    driver.send(original, original, *variants)
    advance_streams(driver, MINUTE_MS)
    driver.restart()
    driver.send(original)
    advance_streams(driver, 40 * MINUTE_MS)
    driver.send(original)
    advance_streams(driver, DAY_MS)
    assert (len(get_score_rows(driver)), driver.runner.build_report().repeated_lists) == (4, 3)


def test_lists_before_the_start_are_dropped_and_those_before_the_history_are_counted():
    driver = Driver()
    driver.buffer.start_timestamps[RECOMMENDATIONS] = START_MS + 1
    driver.buffer.retention_start = START_MS + 3
    driver.send(*[make_recommendation("u", "a", time) for time in range(4)])
    advance_streams(driver, HOUR_MS)
    assert driver.get_counters(RECOMMENDATIONS)["lists_without_history_total"] == 2
    assert [row["timestamp"] for row in get_score_rows(driver)] == [START_MS + 3]


def test_a_watermark_jump_settles_many_lists_over_several_steps(monkeypatch):
    monkeypatch.setattr(reorder_buffer, "STEP_EVENTS", 20)
    driver = Driver(lateness="0")
    driver.send(
        *[make_recommendation("u", "a", time) for time in range(50)],
        *make_filler_lists(DAY_MS),
        *make_filler_clicks(DAY_MS),
    )
    for topic_partition in driver.topic_partitions:
        driver.merger.set_partition_status(topic_partition, True)
    settled_counts = []
    driver.runner.on_result = lambda result: settled_counts.append(sum(map(len, result.scores)))
    while driver.runner.start_next_step(driver.merger.compute_watermark(driver.wall_time_ms), 10):
        pass
    assert (sum(settled_counts), max(settled_counts), driver.watermark_offset_ms) == (50, 10, DAY_MS)


def test_a_gap_of_years_empties_the_state_without_an_error():
    driver = Driver(wall_time_ms=START_MS + 4000 * DAY_MS)
    driver.send(make_interaction("u", "a", 0), make_recommendation("u", "a", 3000 * DAY_MS))
    advance_streams(driver, 3001 * DAY_MS)
    assert [(row["novelty"], row["cold_item_share"]) for row in get_score_rows(driver)] == [(None, 1)]


@pytest.mark.parametrize("max_step_events", [1, 1000])
def test_list_fragments_are_assembled_by_rank(max_step_events):
    driver = Driver()
    fragments = [
        make_recommendation("u", item, time, request_id="r", rank=rank)
        for item, time, rank in zip("cab", (0, 9, 4), (3, 1, 2), strict=True)
    ]
    driver.send(
        *fragments, make_recommendation("u", "b", MINUTE_MS, request_id="r", rank=1), make_interaction("u", "b", 2)
    )
    driver.send(*make_filler_clicks(HOUR_MS), *make_filler_lists(HOUR_MS))
    driver.poll(max_step_events=max_step_events)
    actual = [(row["timestamp"] - START_MS, row["precision"], row["reciprocal_rank"]) for row in get_score_rows(driver)]
    assert actual == [(0, 1 / 3, 1 / 2), (MINUTE_MS, 0, 0)]


@pytest.mark.parametrize("should_restart", [False, True])
def test_the_fragments_of_a_late_list_may_arrive_one_by_one(should_restart):
    driver = Driver(lateness="0")
    advance_streams(driver, 5 * MINUTE_MS)
    for rank, item in enumerate("abc", 1):
        driver.send(make_recommendation("u", item, 0, request_id="r", rank=rank))
        if should_restart:
            driver.restart()
        advance_streams(driver, 5 * MINUTE_MS + rank * 100)
    driver.send(make_interaction("u", "c", MINUTE_MS))
    advance_streams(driver, 6 * MINUTE_MS)
    advance_streams(driver, DAY_MS)
    assert [row["reciprocal_rank"] for row in get_score_rows(driver)] == [1 / 3]


@pytest.mark.parametrize(
    ("lateness_ms", "advance_ms"), [(HOUR_MS, SECOND_MS), (HOUR_MS - SECOND_MS, 2 * SECOND_MS), (MINUTE_MS, HOUR_MS)]
)
def test_a_duplicate_in_late_fragments_is_detected_however_the_watermark_advances(lateness_ms, advance_ms):
    driver = Driver(lateness="0")
    fragments = [make_recommendation("u", item, 0, request_id="r", rank=rank) for rank, item in enumerate("ab", 1)]
    driver.send(*fragments)
    advance_streams(driver, lateness_ms)
    driver.send(*fragments)
    advance_streams(driver, lateness_ms + advance_ms)
    advance_streams(driver, DAY_MS)
    assert (len(get_score_rows(driver)), driver.runner.build_report().repeated_lists) == (1, 1)


def test_late_fragments_keep_their_feedback_if_the_watermark_jumps_while_they_are_held():
    driver = Driver(lateness="0")
    driver.send(make_interaction("u", "a", SECOND_MS))
    advance_streams(driver, 5 * MINUTE_MS)
    driver.send(make_recommendation("u", "a", 0, request_id="r", rank=1))
    advance_streams(driver, 2 * HOUR_MS)
    advance_streams(driver, DAY_MS)
    assert [(row["hit_rate"], row["unseen_share"]) for row in get_score_rows(driver)] == [(1, 1)]


@pytest.mark.parametrize("length", [10_000, 10_001])
def test_a_fragmented_list_has_the_same_length_limit_as_a_complete_one(length):
    driver = Driver()
    driver.send(*[make_recommendation("u", [str(rank)], 0, request_id="r", rank=rank) for rank in range(length)])
    advance_streams(driver, HOUR_MS)
    assert (len(get_score_rows(driver)), driver.buffer.oversized_list_count) == ((1, 0) if length == 10_000 else (0, 1))
