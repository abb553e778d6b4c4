"""Compares the custom containers with Python's, at sizes that make them grow, shrink and reuse memory."""

import random
from collections import Counter
from itertools import combinations

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.columnar.columns import StringArray
from streamer.columnar.intrinsics import compute_bit_length, compute_lane_bitmask, load_lanes
from streamer.engine.engine import Engine
from streamer.engine.memory import count_table
from streamer.engine.memory.arena import get_allocated_bytes
from streamer.engine.memory.id_table import IdTable
from streamer.engine.stores.items.popularity import RECENT_HISTORY
from streamer.event_time.reorder_buffer import STEP_ITEMS, ReorderBuffer
from streamer.model.events import MAX_FRAGMENT_SPAN_MS, RecommendationBatch
from streamer.settings import Settings
from tests import naive
from tests.driver import START_MS, make_interaction, make_recommendation
from tests.events import collect_score_rows, make_interaction_batch, make_recommendation_batch, make_step


@given(st.lists(st.lists(st.text(), max_size=8), min_size=1, max_size=4), st.randoms())
def test_string_arrays_concatenate_and_index_like_lists(chunks, rng):
    strings = StringArray.concat([StringArray.from_strings(chunk) for chunk in chunks])
    expected = [string for chunk in chunks for string in chunk]
    rows = rng.choices(range(len(expected)), k=5) if expected else []
    assert strings[np.array(rows, int)].tolist() == [expected[row] for row in rows]
    assert strings[1:3].tolist() == expected[1:3]


@pytest.mark.parametrize("seed", range(5))
def test_ids_keep_their_codes_until_freed(seed):
    rng = random.Random(seed)
    table = IdTable()
    expected_codes = {}
    for _ in range(10):
        ids = [str(rng.randrange(3000)) * rng.choice([1, 2, 9]) for _ in range(1000)]
        assert table.find_codes(StringArray.from_strings(ids)).tolist() == [expected_codes.get(id_, 0) for id_ in ids]
        for id_, code in zip(ids, table.intern_ids(StringArray.from_strings(ids)).tolist(), strict=True):
            assert expected_codes.setdefault(id_, code) == code
        assert table.get_ids(np.array(list(expected_codes.values()))).tolist() == list(expected_codes)
        expected_codes = dict(rng.sample(list(expected_codes.items()), len(expected_codes) // 2))
        table.retain_codes(np.isin(np.arange(table.code_limit), list(expected_codes.values())))
    assert table.code_limit < 2100


def test_ids_with_colliding_fingerprints_get_distinct_codes():
    ids = StringArray.from_strings(["the first long id", "the other long id", "the first long id"])
    assert IdTable().intern_ids(ids, np.full(3, -1)).tolist() == [1, 2, 1]


@given(st.lists(st.lists(st.integers(0, 30), max_size=20), max_size=6), st.integers(1, 12), st.integers(0, 35))
def test_a_step_ends_at_the_earliest_watermark_that_releases_enough_events(batches, event_count, max_watermark):
    buffer = ReorderBuffer()
    for batch in batches:
        buffer.add(make_interaction_batch([make_interaction("u", "a", time) for time in batch]))
    times = sorted(time for batch in batches for time in batch)
    step = buffer.pop_step(START_MS + max_watermark, event_count)
    watermark = step.watermark - START_MS
    assert watermark == min(times[event_count - 1] + 1 if len(times) >= event_count else max_watermark, max_watermark)
    assert sorted(step.interactions.time - START_MS) == [time for time in times if time < watermark]


@pytest.mark.parametrize(("item_limit", "expected_limit"), [(None, STEP_ITEMS), (400_000, 400_000)])
def test_a_step_is_bounded_by_its_listed_item_count(item_limit, expected_limit):
    buffer = ReorderBuffer()
    buffer.add(
        make_recommendation_batch([make_recommendation("u", map(str, range(1000)), time) for time in range(600)])
    )
    item_counts = []
    while step := buffer.pop_step(START_MS + 600, max_items=item_limit):
        item_counts.append(len(step.lists.items.values))
    assert sum(item_counts) == 600_000
    assert expected_limit <= max(item_counts) <= 1.01 * expected_limit


@numba.njit
def update_and_read_counts(tables, owner, keys, deltas, counts):
    """Applies each delta and reads the key's count. Writes −1 if the fast read path disagrees with the exact one."""
    for row, key in enumerate(keys):
        header = tables.headers[0]
        key_mask = (1 << compute_bit_length(owner)) - 1
        if deltas[row]:
            line = count_table.compute_home_line(header["block"], header["order"], key)
            count_table.add_count(tables, 0, line, key_mask, key, deltas[row])
        line = count_table.compute_home_line(header["block"], header["order"], key)
        zeros = load_lanes(tables.excess.arena.words, 0)  # Adding a scalar to this vector broadcasts it.
        word = count_table.peek_word(tables.excess.arena.words, line, key_mask, key)
        fast_count, slow_lanes = count_table.decode_counts(
            zeros + word, count_table.compute_key_masks(zeros + owner), zeros + key
        )
        counts[row] = count_table.get_count(tables, 0, line, key_mask, key)
        if not slow_lanes and compute_lane_bitmask(fast_count != counts[row]):
            counts[row] = -1


@pytest.mark.parametrize("owner", [1, 3000, 2**16, 2**24 + 1, 2**31 - 1])
@pytest.mark.slow
def test_counts_are_exact_for_any_key_width(owner):
    rng = random.Random(owner)
    tables = count_table.ensure_count_table_capacity(count_table.create_count_tables(2**24), 1, 2001)
    keys = [owner, *(rng.randint(1, owner) for _ in range(2000))]
    updates = [(owner, 1)] * 70_000 + [(keys[int(rng.paretovariate(0.2)) % len(keys)], 1) for _ in range(30_000)]
    updates += [(key, -1) for key, _ in rng.sample(updates, len(updates))]
    updates += [(key, delta) for key in keys for delta in (1, 0)] + [(key, -1) for key in keys]
    # Each update is followed by a read of a random key.
    operations = [operation for update in updates for operation in (update, (rng.choice(keys), 0))]
    counts = Counter()
    expected = []
    for key, delta in operations:
        counts[key] += delta
        expected.append(counts[key])
    actual = np.zeros(len(operations), int)
    update_and_read_counts(tables, owner, *np.array(operations).T.copy(), actual)
    assert actual.tolist() == expected
    assert get_allocated_bytes(tables.excess.arena) == 0


@pytest.mark.parametrize("time_step_ms", [1, 0, -1], ids=["increasing", "equal", "decreasing"])
def test_a_bots_rows_expire_exactly_and_free_all_their_memory(time_step_ms, monkeypatch):
    monkeypatch.setattr("streamer.engine.stores.users.expiry_queues.SMALL_QUEUE_CAPACITY", 64)
    rng = random.Random(0)
    engine = Engine(Settings.parse(history="1m", recent="30s", lateness="0"))
    row_times = {}
    for end in range(2000, 20_001, 2000):
        events = [
            make_interaction("bot", str(rng.randrange(15_000)), 20_000 + time_step_ms * index)
            for index in range(end - 2000, end)
        ]
        engine.apply_step(make_step(events, START_MS + 40_000))
        for event in events:
            row_times[event["item_id"]] = max(row_times.get(event["item_id"], 0), event["timestamp"])
    for now in range(START_MS + 40_000, START_MS + 110_000, 7000):
        engine.apply_step(make_step([], now))
        assert engine.build_report().size.rows == sum(time >= now - 60_000 for time in row_times.values())
        recent_row_count = engine.stores.create_summary().popularity[:, RECENT_HISTORY].sum()
        assert recent_row_count == sum(time >= now - 30_000 for time in row_times.values())
    assert get_allocated_bytes(engine.stores.users._seen.profiles.overflow.arena) == 0


@pytest.mark.parametrize("profile_size", [20, None])
def test_pair_tables_grow_and_free_all_their_memory(profile_size):
    rng = random.Random(0)
    rules = naive.Config(history=2000, profile_size=profile_size)
    engine = Engine(Settings.parse(history="2s", profile_size=profile_size, feedback_grace="0"))
    events = [
        make_interaction(str(rng.randrange(25)), str(int(rng.paretovariate(0.3)) % 400), time) for time in range(6000)
    ]
    for end in range(1500, 6001, 1500):
        engine.apply_step(make_step(events[end - 1500 : end], START_MS + end))
        seen = naive.compute_seen_items(START_MS + end, events, rules.history)
        profiles = (sorted(naive.compute_profile(items, profile_size)) for items in seen.values())
        pairs = Counter(pair for profile in profiles for pair in combinations(profile, 2))
        size = engine.build_report().size
        assert (size.pairs, size.rows) == (len(pairs), sum(map(len, seen.values())))
    recommendation = make_recommendation("3", map(str, range(90)), 6000)
    scores = engine.apply_step(make_step([recommendation], START_MS + 9000, is_final=True)).scores
    expected = naive.score_list(recommendation, events, rules)
    row = collect_score_rows(engine.plan, scores)[0]
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert engine.build_report().size[:5] == (0, 0, 0, 0, 0)


@given(
    st.lists(
        st.tuples(st.sampled_from("qr"), st.sampled_from([0, 1, 4000, 6000]), st.integers(0, 50)),
        min_size=1,
        unique_by=lambda fragment: fragment[2],
    )
)
def test_fragments_assemble_into_the_same_lists_in_any_order(fragments):
    """A fragment is (request id, time, rank)."""
    events = [
        make_recommendation("u", [str(rank)], time, request_id=request, rank=rank) for request, time, rank in fragments
    ]
    buffer = ReorderBuffer()
    buffer.add(make_recommendation_batch(events))
    expected = {}
    for request, time, rank in sorted(fragments):
        list_time = next(
            (start for other, start in expected if other == request and time - start <= MAX_FRAGMENT_SPAN_MS), time
        )
        expected.setdefault((request, list_time), []).append(rank)
    lists = RecommendationBatch.concat([buffer.pop_step(START_MS + watermark).lists for watermark in (1, 5000, 7000)])
    actual = {
        (request, lists.time[row] - START_MS): list(map(int, lists.items[row : row + 1].values.tolist()))
        for row, request in enumerate(lists.request.tolist())
    }
    assert actual == {key: sorted(ranks) for key, ranks in expected.items()}
