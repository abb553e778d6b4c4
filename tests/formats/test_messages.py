"""Decoding of JSON messages in the native layout: rejections, repairs and limits."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.formats import limits
from streamer.formats.errors import KAFKA_REJECTION_REASONS
from streamer.formats.mapping.layout import load_presets
from streamer.model.events import ERASURE, IRRELEVANT, RELEVANT
from streamer.settings.values import DAY_MS
from tests.formats.messages import (
    BOTH_STREAMS,
    INTERACTION_STREAM,
    LIST_STREAM,
    NOW_MS,
    START_MS,
    decode_as_records,
    get_interaction_tuples,
    get_list_tuples,
    get_rejection_reasons,
    make_click,
    make_recommendation,
    make_record,
    to_nested_lists,
)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"{", "not_json"),
        (b"", "not_json"),
        (b'{"user_id":"\xff"}', "not_json"),
        (b"\0\0\0\0\1abc", "undecodable"),
        (b"null", "wrong_type"),
        ([make_click()], "wrong_type"),
        (make_click(item_id=None), "missing_field"),
        (make_click(item_id=""), "missing_field"),
        (make_click(user_id=None), "missing_field"),
        (make_click(timestamp=None), "missing_field"),
        (make_click(user_id={"secret": 1}), "wrong_type"),
        (make_click(event=["click"]), "wrong_type"),
        (b'{"user_id":123456789012345678901234,"item_id":1,"timestamp":1767225600}', "inexact_id"),
        (make_click(timestamp="soon"), "unreadable_time"),
        (make_click(timestamp=315_532_799), "impossible_time"),
        (make_click(timestamp=-(2**63)), "impossible_time"),
        (make_click(timestamp=2**64 - 1), "impossible_time"),
        (make_click(timestamp=1e300), "impossible_time"),
        (make_click(timestamp="0001-01-01T00:00:00Z"), "impossible_time"),
        (make_click(timestamp=NOW_MS + DAY_MS + 1), "impossible_time"),
        (make_click(event="erasure", user_id=None, request_id="r"), "missing_field"),
        (make_click(user_id="secret" * limits.MAX_ID_BYTES), "too_large"),
        (make_click(padding="x" * limits.MAX_MESSAGE_BYTES), "too_large"),
        (b"[" * (limits.MAX_NESTING_DEPTH + 1) + b"]" * (limits.MAX_NESTING_DEPTH + 1), "too_large"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_an_invalid_interaction_is_rejected_without_affecting_its_batch(message, reason):
    decoded = decode_as_records([make_click()] * 2001 + [message, make_click(item_id="last")])
    assert get_rejection_reasons(decoded) == {2001: reason}
    assert get_interaction_tuples(decoded) == [("u", "i", START_MS, "")] * 2001 + [("u", "last", START_MS, "")]
    assert "secret" not in decoded.rejections[0].cause
    assert not decoded.skipped_counts


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"items": None}, "missing_field"),
        ({"items": None, "item_id": "a"}, "missing_field"),
        ({"items": "a,b"}, "wrong_type"),
        ({"items": ["a", {"id": "b"}]}, "wrong_type"),
        ({"items": [["a"]]}, "wrong_type"),
        ({"items": list(range(limits.MAX_LIST_LENGTH + 1))}, "too_large"),
        ({"model": "m" * (limits.MAX_LABEL_CHARACTERS + 1)}, "too_large"),
        ({"model": {"name": "m"}}, "wrong_type"),
    ],
)
def test_an_invalid_list_is_rejected_without_affecting_its_batch(fields, reason):
    decoded = decode_as_records(
        [make_recommendation(), make_recommendation(**fields), make_recommendation(items=[7, "007"])], LIST_STREAM
    )
    assert get_rejection_reasons(decoded) == {1: reason}
    assert to_nested_lists(decoded.lists.items) == [["a", "b"], ["7", "007"]]


def test_input_at_the_limits_is_accepted():
    largest = make_recommendation(
        items=list(range(limits.MAX_LIST_LENGTH)), user_id="u" * limits.MAX_ID_BYTES, model="m" * 256
    )
    assert (
        len(
            decode_as_records(
                [largest, make_recommendation(timestamp=315_532_800), make_recommendation(timestamp=NOW_MS + DAY_MS)],
                LIST_STREAM,
            ).lists
        )
        == 3
    )


def test_the_kafka_timestamp_replaces_a_missing_or_future_timestamp():
    timestamps = [None, START_MS + 60_000, START_MS + 60_001, START_MS - DAY_MS]
    records = [make_record(make_click(timestamp=timestamp), timestamp=START_MS) for timestamp in timestamps]
    decoded = decode_as_records([*records, make_record(make_click(), timestamp=-1)])
    assert decoded.interactions.time.tolist() == [START_MS, START_MS + 60_000, START_MS, START_MS - DAY_MS, START_MS]
    assert decoded.repair_counts == {("interactions", "future_time"): 1}


def test_event_type_and_value_determine_the_interaction_kind():
    messages = [
        make_click(event="buy", value=4),
        make_click(event=" BUY"),
        make_click(event="buy", value="3.9"),
        make_click(event="view", value=5),
        make_click(),
        make_click(event="erasure", item_id=None, value=0),
        make_click(event="Impression", item_id=None),
        None,
        make_click(event="buy", value="high"),
    ]
    decoded = decode_as_records(messages, relevant_events="buy", min_value=4)
    assert decoded.interactions.kind.tolist() == [RELEVANT, RELEVANT, IRRELEVANT, IRRELEVANT, IRRELEVANT, ERASURE]
    assert (decoded.skipped_counts, get_rejection_reasons(decoded)) == ({"interactions": 2}, {8: "wrong_type"})


def test_user_id_is_optional_in_a_list_and_in_an_interaction_with_a_request_id():
    assert get_interaction_tuples(decode_as_records([make_click(user_id=None, request_id=5)])) == [
        ("", "i", START_MS, "5")
    ]
    assert get_list_tuples(decode_as_records([make_recommendation(user_id="", items=[])], LIST_STREAM)) == [
        ("", [], START_MS, "", "unknown/unknown")
    ]


def test_label_values_are_converted_to_strings_and_escaped():
    models = ["als", 2, 1, True, "", "*", "a\x1fb"]
    labels = [
        row[-1]
        for row in get_list_tuples(
            decode_as_records([make_recommendation(model=model, surface="*") for model in models], LIST_STREAM)
        )
    ]
    assert labels == ["als/*", "2/*", "1/*", "true/*", "unknown/*", "(*)/*", "a\ufffdb/*"]
    many_segments = decode_as_records(
        [make_recommendation(model=index, surface=index % 7) for index in range(500)], LIST_STREAM
    )
    assert [row[-1] for row in get_list_tuples(many_segments)] == [f"{index}/{index % 7}" for index in range(500)]
    assert decode_as_records([make_recommendation()], LIST_STREAM, labels="").lists.labels.tolist() == [""]


def test_scores_stay_aligned_with_their_items_or_are_ignored_and_counted():
    messages = [
        make_recommendation(scores=[1, 0.5], baseline_scores=[0.25, 0.5]),
        make_recommendation(scores=[1, 0.5]),
        make_recommendation(scores=[1], baseline_scores=[0, 0]),
        make_recommendation(scores=[1, "high"], baseline_scores=[0, 0]),
        make_recommendation(scores=3),
        make_recommendation(items=["a", None, "c"], scores=[3, 2, 1], baseline_scores=[0, 0, 0]),
    ]
    decoded = decode_as_records(messages, LIST_STREAM)
    assert to_nested_lists(decoded.lists.margins) == [[0.75, 0], [], [], [], [], [3, 1]]
    assert to_nested_lists(decoded.lists.items)[-1] == ["a", "c"]
    assert decoded.repair_counts == {("recommendations", "scores_ignored"): 3, ("recommendations", "absent_item"): 1}


def test_a_message_with_an_item_id_and_a_rank_is_a_list_fragment():
    fragment = make_recommendation(items=None, item_id="z", rank=2, score=1, baseline_score=0.25)
    lists = decode_as_records([make_recommendation(rank=9), fragment], LIST_STREAM).lists
    assert (to_nested_lists(lists.items), to_nested_lists(lists.margins)) == ([["a", "b"], ["z"]], [[], [0.75]])
    assert math.isnan(lists.rank[0]) and lists.rank[1] == 2


NATIVE_KEYS = "user_id item_id items timestamp event value request_id model scores baseline_scores rank score"
PRESET_KEYS = "user item id eventList itemId impression properties products product_id productDetails results UserId"
SCALARS = st.sampled_from(
    [None, "", "a", "[1]", 0, 1, 7.0, 1e30, True, START_MS, "ranking", "interaction", "Product Added"]
)
JSON_VALUES = st.recursive(
    SCALARS,
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(PRESET_KEYS.split()), children, max_size=3)
    ),
    max_leaves=5,
)
FIELD_OVERRIDES = st.dictionaries(st.sampled_from(f"{NATIVE_KEYS} {PRESET_KEYS}".split()), JSON_VALUES, max_size=4)
MESSAGES = (
    JSON_VALUES
    | FIELD_OVERRIDES.map(lambda fields: make_click(**fields))
    | FIELD_OVERRIDES.map(lambda fields: make_recommendation(**fields))
)


@given(
    st.lists(MESSAGES, max_size=8),
    st.sampled_from([INTERACTION_STREAM, LIST_STREAM, BOTH_STREAMS]),
    st.sampled_from(["native"] * 6 + [*load_presets()]),
)
def test_a_batch_decodes_like_its_messages_individually(messages, streams, preset):
    batch = decode_as_records(messages * 8, streams, format=preset, min_value=1)
    singles = [decode_as_records([message], streams, format=preset, min_value=1) for message in messages] * 8
    assert get_interaction_tuples(batch) == [event for single in singles for event in get_interaction_tuples(single)]
    assert get_list_tuples(batch) == [event for single in singles for event in get_list_tuples(single)]
    assert to_nested_lists(batch.lists.margins) == [
        row for single in singles for row in to_nested_lists(single.lists.margins)
    ]
    assert get_rejection_reasons(batch) == {
        index: get_rejection_reasons(single)[0] for index, single in enumerate(singles) if single.rejections
    }
    assert set(get_rejection_reasons(batch).values()) <= set(KAFKA_REJECTION_REASONS)
    assert batch.skipped_counts.total() == sum(single.skipped_counts.total() for single in singles)
