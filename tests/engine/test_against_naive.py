"""The engine matches the naive reference on random logs, whatever their order, partitions, batches and restarts."""

import math
import random
from collections import Counter
from statistics import mean

import pytest

from streamer.engine.stores.users import store as user_store
from streamer.settings.values import SECOND_MS
from tests import naive
from tests.driver import START_MS, Driver, evaluate_log, get_stream, make_interaction, make_recommendation
from tests.naive_hashing import compute_fingerprint, hash_integer

# Short and long, with common prefixes, beyond ASCII, and with a zero byte: each takes a different path in the id table.
IDS = ["7", "007", "a", "a\0", "ab", "b", "é", "😀", "\uffff", "1234567", "12345678", "x" * 40, "x" * 39 + "y"]
LATENESS_SECONDS = 5


def make_random_log(rng):
    users = rng.sample(IDS, rng.randint(1, 8))
    items = [*rng.sample(IDS, rng.randint(2, 8)), *map(str, range(100, 100 + rng.choice([0, 0, 40])))]
    requests = [None, None, "r1", "r2", "a-request-with-a-long-id"]
    duration_seconds = rng.choice([8, 60, 200])
    log = []
    for _ in range(rng.randint(1, 150)):
        user = rng.choice([*users, None])
        time = rng.randrange(duration_seconds) * SECOND_MS
        fields = {"request_id": rng.choice(requests)}
        if rng.random() < 0.25:
            listed_items = rng.choices([*items, "cold"], k=rng.choice([0, 1, 2, 5, 9]))
            if rng.random() < 0.3:
                fields["margins"] = [rng.uniform(-1, 1) for _ in listed_items]
            log.append(make_recommendation(user, listed_items, time, model=rng.choice("AB"), **fields))
        elif user and rng.random() < 0.02:
            log.append(make_interaction(user, None, time, kind=naive.ERASURE))
        elif user or fields["request_id"]:
            log.append(make_interaction(user, rng.choice(items), time, kind=rng.choice([0, 1, 1, 1]), **fields))
    log += rng.sample(log, len(log) // 10)
    return [*log, make_recommendation(users[0], items[:3], duration_seconds * SECOND_MS, model="A")]


def make_random_settings(rng):
    """Returns the same random settings twice: for the naive reference, and for the engine."""
    config = naive.Config(
        history=rng.choice([3, 20, math.inf]) * SECOND_MS,
        recent=rng.choice([1, 10]) * SECOND_MS,
        profile_size=rng.choice([1, 2, 3, 12, None]),
        top_k=rng.choice([None, None, 3]),
        feedback_window=rng.choice([0, 4, 30]) * SECOND_MS,
        feedback_grace=rng.choice([0, 3]) * SECOND_MS,
        forget_after=2 * SECOND_MS,
        fresh_for=rng.choice([2, 15]) * SECOND_MS,
    )
    durations = "history", "recent", "feedback_window", "feedback_grace", "forget_after", "fresh_for"
    settings = {name: f"{getattr(config, name)}ms" for name in durations}
    settings |= {"history": "all"} if config.history == math.inf else {}
    settings |= {"profile_size": config.profile_size, "top_k": config.top_k}
    return config, settings | {"lateness": f"{LATENESS_SECONDS}s", "windows": "10s,100s"}


def split_log(log):
    """Returns the lists without duplicates, and the interactions."""
    lists = naive.drop_duplicate_lists([event for event in log if "items" in event])
    return lists, [event for event in log if "items" not in event]


def describe_differences(row, others):
    """Returns how each of `others` with the timestamp of `row` differs from it, for a failure message."""
    return [
        {name: (value, other.get(name)) for name, value in row.items() if other.get(name) != pytest.approx(value)}
        for other in others
        if other["timestamp"] == row["timestamp"]
    ]


def assert_same_scores(rows, log, config, **options):
    """Asserts that `rows` are the naive scores of the lists in `log`, in any order."""
    lists, interactions = split_log(log)
    settle_delay_ms = config.feedback_window + max(config.feedback_grace, 5 * SECOND_MS * bool(config.shadow_models))
    expected = [
        {name: event.get(name) for name in ("request_id", "user_id", "timestamp")}
        | (
            {"user_id": None}
            if naive.find_erasure_time(event, interactions) <= event["timestamp"] + settle_delay_ms
            else {}
        )
        | {
            name: float(value)
            for name, value in naive.score_list(event, interactions, config, lists=lists, **options).items()
        }
        for event in lists
    ]
    unmatched = [{name: value for name, value in row.items() if value is not None} for row in rows]
    for row in expected:
        expected_row = pytest.approx({name: value for name, value in row.items() if value is not None}, abs=1e-9)
        assert expected_row in unmatched, describe_differences(row, unmatched)
        unmatched.remove(expected_row)
    assert not unmatched


def send_out_of_order(driver, log, rng):
    """Sends `log` shuffled within `lateness`, over random partitions and batches, with occasional restarts."""
    queues = {topic_partition: [] for topic_partition in driver.topic_partitions}
    for event in sorted(log, key=lambda event: event["timestamp"] + rng.randint(0, LATENESS_SECONDS * SECOND_MS)):
        queues[get_stream(event), rng.randrange(len(queues) // 2)].append(event)
    batch_size = rng.choice([1, 5, 1000])
    while lagging := [topic_partition for topic_partition, queue in queues.items() if queue]:
        topic_partition = rng.choice(lagging)
        size = rng.randint(1, batch_size)
        driver.send(*queues[topic_partition][:size], partition=topic_partition[1])
        del queues[topic_partition][:size]
        lagging = [topic_partition for topic_partition, queue in queues.items() if queue]
        driver.poll(lagging=lagging, max_step_events=rng.choice([1, 7, 1000]))
        if rng.random() < 0.05:
            driver.engine.free_unused_ids()
        if rng.random() < 0.02:
            driver.restart()


@pytest.fixture(autouse=True)
def small_queue_limits(request, monkeypatch):
    """With an odd seed, the expiry queues are refilled many times, and nearly all open lists are compressed."""
    seed = request.node.callspec.params["seed"]
    if seed % 2:
        monkeypatch.setattr("streamer.engine.stores.users.expiry_queues.SMALL_QUEUE_CAPACITY", 1 + seed % 9)
        monkeypatch.setattr("streamer.engine.join.open_lists.MAX_UNCOMPRESSED_SIZE", 1 + seed % 7)


@pytest.mark.parametrize("seed", range(120))
def test_scores_and_report_match_the_reference(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 3 == 0:  # The change log then has many chunks.
        monkeypatch.setattr(user_store, "LOG_ENTRY_CAPACITY", 1)
        monkeypatch.setattr(user_store, "LOG_PROFILE_ITEM_CAPACITY", 1)
        monkeypatch.setattr("streamer.engine.stores.items.pairs.LISTED_ITEMS_PER_ROUND", 1)
    monkeypatch.setattr("streamer.runtime.executor.count_usable_cores", lambda: 2 ** (seed % 4))
    log = make_random_log(rng)
    config, settings = make_random_settings(rng)
    driver = Driver(partition_count=rng.randint(1, 3), **settings)
    send_out_of_order(driver, log, rng)
    end = max(event["timestamp"] for event in log) + 1
    driver.finish(end)

    assert driver.late_counts.total() == 0
    assert_same_scores(driver.rows, log, config)
    assert_same_report(driver.engine, log, config, end)


def compute_window_start(end, length_ms):
    """Rounds down to a pane, which is a tenth of the window."""
    pane_ms = length_ms // 10
    return (end - length_ms) // pane_ms * pane_ms


def assert_same_report(engine, log, config, end):
    lists, interactions = split_log(log)
    known_items = set(naive.compute_popularity(naive.compute_seen_items(end, interactions, config.history)))
    settling = engine.plan.settling.metric_indices
    report = engine.build_report()
    settle_delay_ms = engine.settings.feedback_window + engine.settings.feedback_grace
    assert report.interactions == sum(event["kind"] != naive.ERASURE for event in interactions)
    assert {segment.labels["model"] for segment in report.segments} == {event["model"] for event in lists}
    for segment in report.segments:
        segment_lists = [event for event in lists if event["model"] == segment.labels["model"]]
        values = [
            (name, value, min(event["timestamp"] + settle_delay_ms * (name in settling), end))
            for event in segment_lists
            for name, value in naive.score_list(event, interactions, config, lists=lists).items()
        ]
        assert segment.lists == len(segment_lists)
        assert segment.empty_lists == sum(not event["items"] for event in segment_lists)
        for metric, total in segment.totals.items():
            metric_values = [value for name, value, _ in values if name == metric]
            assert total == pytest.approx((sum(metric_values), len(metric_values)), abs=1e-9)
        for window, length_ms in engine.settings.windows.items():
            window_start = compute_window_start(end, length_ms)
            window_values = [(name, value) for name, value, known_at in values if known_at >= window_start]
            expected = {
                name: mean(value for other, value in window_values if other == name) for name, _ in window_values
            }
            shown = [
                naive.get_listed_items(event, config.top_k)
                for event in segment_lists
                if event["timestamp"] >= window_start
            ]
            settled = [
                event for event in segment_lists if min(event["timestamp"] + settle_delay_ms, end) >= window_start
            ]
            relevant_counts = Counter(
                item for event in settled for item in naive.find_relevant_items(event, interactions, config)
            )
            expected |= naive.compute_exposure_metrics(shown, known_items)
            if any(shown):
                expected |= naive.compute_gini("uptake_gini", relevant_counts, known_items)
            assert segment.rolling[window] == pytest.approx(expected, abs=1e-9)
    for window, length_ms in engine.settings.windows.items():
        window_start = compute_window_start(end, length_ms)
        counts = Counter(event["item_id"] for event in interactions if event["timestamp"] >= window_start)
        assert report.interaction_gini.get(window) == pytest.approx(
            naive.compute_gini(window, counts, known_items).get(window)
        )
    list_length = round(engine.aggregator.compute_mean_list_length())
    assert report.references == pytest.approx(naive.compute_reference_novelty(end, interactions, config, list_length))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_late_interactions_leave_the_same_state(seed):
    rng = random.Random(seed)
    log = make_random_log(rng)
    config, settings = make_random_settings(rng)
    interactions = [event for event in split_log(log)[1] if event["kind"] != naive.ERASURE]
    driver = Driver(**settings)
    rng.shuffle(interactions)
    for event in interactions:
        driver.send(event, *[make_recommendation("u", [], event["timestamp"] - START_MS)] * 5)
        driver.poll()
    last_offset_ms = max(event["timestamp"] for event in [*interactions, {"timestamp": START_MS}]) - START_MS
    probes = [
        make_recommendation(user, [*IDS, "100"], last_offset_ms + offset_ms)
        for user in IDS
        for offset_ms in (1, 2500, 15_000)
    ]
    driver.send(*probes)
    driver.finish(START_MS + last_offset_ms + 20_000)
    assert_same_scores([row for row in driver.rows if row["user_id"] != "u"], interactions + probes, config)


@pytest.mark.parametrize("seed", range(30))
def test_a_late_list_sees_the_current_state_without_its_users_later_interactions(seed):
    rng = random.Random(seed)
    log = make_random_log(rng)
    config, settings = make_random_settings(rng)
    config.history = math.inf
    config.recent = 1000 * SECOND_MS
    config.forget_after = config.fresh_for = 10**9
    lists, interactions = split_log([event for event in log if event.get("kind") != naive.ERASURE])
    end = max(event["timestamp"] for event in log) + 1
    driver = Driver(
        **settings
        | {"history": "all", "recent": "1000s", "forget_after": "1000000s", "fresh_for": "1000000s", "lateness": "0"}
    )
    driver.send(*interactions)
    driver.runner.advance_watermark(end)
    driver.send(*lists)
    driver.finish(end + 1)
    assert driver.late_counts.total() == len(lists)

    def shift_other_users(served):
        """Shifts the other users' interactions to before the list, and preserves their order."""
        other_events = [
            event for event in interactions if event["user_id"] != served["user_id"] or not served["user_id"]
        ]
        shift_ms = end - served["timestamp"]
        return [
            event | {"timestamp": event["timestamp"] - shift_ms} if event in other_events else event
            for event in interactions
        ]

    assert_same_scores(driver.rows, lists + interactions, config, get_applied_interactions=shift_other_users)


@pytest.mark.parametrize("seed", range(15))
def test_pair_metrics_over_a_user_sample_match_the_reference(seed):
    rng = random.Random(seed)
    log = make_random_log(rng)
    config, settings = make_random_settings(rng)
    sampled = {user for user in IDS if hash_integer(compute_fingerprint(user.encode())) < 2**31}
    assert 0 < len(sampled) < len(IDS)
    _, rows = evaluate_log(log, **settings, pair_sample=0.5)
    assert_same_scores(rows, log, config, is_sampled=sampled.__contains__)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_stalls_match_the_reference(seed):
    rng = random.Random(seed)
    config = naive.Config(feedback_window=2 * SECOND_MS)
    log = []
    time = 0
    for _ in range(4):
        burst_size = rng.choice([499, 500, 600])
        log += [
            make_interaction("u", "i", time + rng.choice([0, 2 * SECOND_MS, rng.randrange(2 * SECOND_MS)]))
            for _ in range(burst_size)
        ]
        time += 2 * SECOND_MS
        gap_ms = rng.choice([2000, 2001, 2002, 9000])
        log += [
            make_recommendation("u", "i", time + offset_ms)
            for offset_ms in (0, 1, gap_ms - 2001, gap_ms - 2000, gap_ms)
        ]
        time += gap_ms
    driver = Driver(feedback_window="2s", feedback_grace="1s", lateness=f"{LATENESS_SECONDS}s")
    send_out_of_order(driver, log, rng)
    driver.finish(START_MS + time + 1)
    assert_same_scores(driver.rows, log, config)
    stalled_count = sum(row["precision"] is None for row in driver.rows)
    assert driver.engine.build_report().segments[0].unreachable["stalled"] == stalled_count
