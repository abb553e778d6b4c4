"""Logged ranks determine the order of a list, and fragments with different timestamps are assembled into one list."""

import json

import pytest

from streamer.event_time.list_assembly import assemble_all_lists
from streamer.formats.decoding.decoder import Decoder
from streamer.formats.files import tables
from streamer.settings import Settings
from tests.formats.list_files import encode_csv, encode_parquet, get_item_lists
from tests.formats.messages import (
    LIST_STREAM,
    NOW_MS,
    START_MS,
    decode_as_records,
    get_list_tuples,
    get_rejection_reasons,
    make_recommendation,
    pack_records,
    to_nested_lists,
)
from tests.formats.test_layouts import decode_as_table


def decode_with_scanner(messages, streams, **settings):
    records = pack_records([json.dumps(message).encode() for message in messages])
    return Decoder(Settings.parse(**settings)).decode(records, streams, NOW_MS)


def make_item_objects(rank_key, ranks, id_key="id"):
    """Returns the items a, b and c as make_item_objects with the given `ranks`."""
    return [{id_key: item, rank_key: rank} for item, rank in zip("abc", ranks, strict=True)]


def get_item_orders(decoded):
    """Returns each list as the concatenation of its item ids."""
    return list(map("".join, get_item_lists(decoded)))


@pytest.mark.parametrize("decode_input", [decode_as_records, decode_with_scanner, decode_as_table])
@pytest.mark.parametrize(
    ("rank_key", "ranks", "mapping", "expected_order"),
    [
        ("position", [3, 1, 2], "", "bca"),
        ("rank", ["10", "9", "1"], "", "cba"),
        ("index", [2, 0, 1], "", "bca"),
        ("position", [1, 1, 1], "", "abc"),
        ("position", [None, None, None], "", "abc"),
        ("position", [None, 2, 1], "", "acb"),
        ("position", [2, 2, 1], "", "cab"),
        ("position", ["top", "left", "end"], "", "abc"),
        ("position", [3, 1, 2], ",ranks=none", "abc"),
        ("rank", [0.9, 0.8, 0.7], "", "abc"),
        ("index", [7, 3, 12], "", "abc"),
        ("index", [7, 3, 12], ",ranks=items[].index", "bac"),
        ("slot", [3, 1, 2], ",ranks=items[].slot", "bca"),
    ],
)
def test_a_rank_member_of_each_item_object_orders_the_list(decode_input, rank_key, ranks, mapping, expected_order):
    messages = [make_recommendation(items=[]), make_recommendation(items=make_item_objects(rank_key, ranks))] * 2
    assert (
        get_item_orders(decode_input(messages, LIST_STREAM, list_fields="items=items[].id" + mapping))
        == ["", expected_order] * 2
    )


@pytest.mark.parametrize("decode_input", [decode_as_records, decode_with_scanner, decode_as_table])
def test_scores_and_labels_move_with_their_items(decode_input):
    common_fields = {"items": list("abc"), "baseline_scores": [0, 0, 0], "source": list("xyz")}
    messages = [
        make_recommendation(ranks=[2, 1, 3], scores=None, **common_fields),
        make_recommendation(ranks=[3, 1, 2], scores=[1, 2, 3], **common_fields),
        make_recommendation(ranks=None, scores=[4, 5, 6], **common_fields),
    ]
    decoded = decode_input(messages, LIST_STREAM, item_labels="source")
    assert (get_item_orders(decoded), to_nested_lists(decoded.lists.margins)) == (
        ["bac", "bca", "abc"],
        [[], [2, 3, 1], [4, 5, 6]],
    )
    assert decoded.lists.item_labels.values.tolist() == [f"source={source}" for source in "yxzyzxxyz"]


def test_mapped_ranks_of_a_different_length_are_rejected():
    messages = [make_recommendation(slots=[2, 1]), make_recommendation(slots=[2, 1, 3]), make_recommendation()]
    decoded = decode_as_records(messages, LIST_STREAM, list_fields="ranks=slots")
    assert (get_item_orders(decoded), get_rejection_reasons(decoded)) == (["ba", "ab"], {1: "wrong_type"})


@pytest.mark.parametrize("name", ["ranks", "positions", "rank", "position"])
def test_a_parallel_rank_array_in_a_file_orders_the_list(read_lists, name):
    row = make_recommendation(items=["a", "b", "c"], **{name: [3, 1, 2]})
    for content in (json.dumps(row), encode_parquet([row]), encode_csv(row, [row.values()])):
        assert get_item_orders(read_lists(content)) == ["bca"]


@pytest.mark.parametrize("decode_input", [decode_as_records, decode_with_scanner, decode_as_table])
def test_segment_and_ga4_ranks_order_the_list(decode_input):
    products = {"products": make_item_objects("position", [3, 1, 2], "product_id")}
    segment = {"event": "Product List Viewed", "userId": "u", "timestamp": START_MS, "properties": products}
    assert get_item_orders(decode_input([segment], LIST_STREAM, format="segment")) == ["bca"]
    export = {"event_name": "view_item_list", "user_pseudo_id": "u", "event_timestamp": START_MS * 1000}
    ranks_by_list = (["12", "2", "5"], ["(not set)"] * 3)
    messages = [export | {"items": make_item_objects("item_list_index", ranks, "item_id")} for ranks in ranks_by_list]
    assert get_item_orders(decode_input(messages, LIST_STREAM, format="ga4")) == ["bca", "abc"]


def test_ranks_in_nested_events_order_the_list():
    event = {"name": "view_item_list", "params": {"items": make_item_objects("index", [12, 2, 5], "item_id")}}
    measurement_protocol = {"client_id": "u", "timestamp_micros": START_MS * 1000, "events": [event, event]}
    assert get_item_orders(decode_as_records([measurement_protocol], LIST_STREAM, format="ga4")) == ["bca", "bca"]
    schema = "iglu:com.snowplowanalytics.snowplow.ecommerce/product/jsonschema/1-0-0"
    contexts = {"data": [{"schema": schema, "data": product} for product in make_item_objects("position", [3, 1, 2])]}
    action = {"data": {"data": {"type": "list_view"}}}
    enriched = {"user_id": "u", "derived_tstamp": START_MS, "contexts": contexts, "unstruct_event": action}
    assert get_item_orders(decode_as_records([enriched], LIST_STREAM, format="snowplow")) == ["bca"]


@pytest.mark.parametrize(
    ("request_id", "fragments", "interval_seconds", "expected_lists"),
    [
        ("r", "a1 b2 c3 d4", 4, [("abcd", 0)]),
        ("r", "a1 c3 b2 d7", 200, [("abcd", 0)]),
        ("r", "a b c", 20, [("abc", 0)]),
        ("r", "a1 b2 a1 b2", 20, [("ab", 0), ("ab", 40)]),
        ("r", "a1 b2", 3600, [("a", 0), ("b", 3600)]),
        ("u", "a b", 20, [("a", 0), ("b", 20)]),
        (None, "a1 b2 c3 d1 e2", 20, [("abc", 0), ("de", 60)]),
        (None, "a1 b2", 200, [("a", 0), ("b", 200)]),
        (None, "a2 b3 c7", 20, [("a", 0), ("b", 20), ("c", 40)]),
    ],
)
def test_fragments_with_different_timestamps_are_assembled(
    read_lists, request_id, fragments, interval_seconds, expected_lists
):
    """A fragment is an item id with an optional rank. An expected list has its items and its start in seconds."""
    rows = [
        {
            "user_id": "u",
            "request_id": request_id,
            "item_id": fragment[0],
            "timestamp": START_MS + 1000 * interval_seconds * index,
        }
        | ({"rank": int(fragment[1])} if fragment[1:] else {})
        for index, fragment in enumerate(fragments.split())
    ]
    frame = decode_as_table(rows, LIST_STREAM)
    for decoded in (read_lists(encode_parquet(rows)), frame._replace(lists=assemble_all_lists(frame.lists))):
        assert [("".join(row[1]), (row[2] - START_MS) // 1000) for row in get_list_tuples(decoded)] == expected_lists


def test_a_request_id_shared_by_users_does_not_merge_their_later_rows(read_lists):
    rows = [(user, "fold 1", item, START_MS + 60_000 * minute) for user in "uv" for minute, item in enumerate("ab")]
    content = encode_csv(["user", "fold", "item", "timestamp"], rows)
    assert sorted(get_item_orders(read_lists(content, list_fields="request_id=fold"))) == list("aabb")


def test_a_slow_list_is_assembled_across_file_chunks(read_lists, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_CELL_COUNT", 80)
    rows = [
        {"user_id": user, "item_id": item, "rank": rank, "timestamp": START_MS + 4000 * rank + user}
        for user in range(9)
        for rank, item in enumerate("abcd")
    ]
    items_and_timestamps = [row[1:3] for row in get_list_tuples(read_lists(encode_parquet(rows[::-1])))]
    assert sorted(items_and_timestamps) == [(list("abcd"), START_MS + user) for user in range(9)]
