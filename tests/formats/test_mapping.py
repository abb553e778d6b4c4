"""Presets, field paths and filters select the expected events from messages."""

import pyarrow as pa
import pytest

from streamer.errors import StreamerError
from streamer.formats import limits
from streamer.formats.frames import DictDecoder, decode_table
from streamer.model.events import ERASURE, IRRELEVANT, RELEVANT
from streamer.settings import Settings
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
)

ISO_TIMESTAMP = "2026-01-01T00:00:00.000Z"
PRODUCTS = [{"product_id": "a"}, {"product_id": "b"}]
# For each preset, the messages and the expected interactions. The messages also have the list (a, b) for user u, and
# one event that must be skipped.
PRESET_CASES = {
    "metarank": (
        [
            {
                "event": "ranking",
                "id": "r",
                "user": "u",
                "timestamp": str(START_MS),
                "items": [{"id": "a"}, {"id": "b"}],
            },
            {
                "event": "interaction",
                "id": "e",
                "ranking": "r",
                "item": "a",
                "type": "click",
                "timestamp": str(START_MS),
            },
            {"event": "item", "id": "e", "item": "a", "timestamp": str(START_MS)},
        ],
        [("", "a", START_MS, "r")],
    ),
    "segment": (
        [
            {
                "event": "Product List Viewed",
                "userId": "u",
                "timestamp": ISO_TIMESTAMP,
                "properties": {"list_id": "home", "products": PRODUCTS},
            },
            {
                "event": "Product Clicked",
                "userId": None,
                "anonymousId": "v",
                "timestamp": ISO_TIMESTAMP,
                "properties": {"product_id": "c"},
            },
            {
                "event": "Order Completed",
                "userId": "u",
                "anonymousId": "v",
                "timestamp": ISO_TIMESTAMP,
                "properties": {"products": PRODUCTS},
            },
            {"type": "identify", "userId": "u", "timestamp": ISO_TIMESTAMP},
        ],
        [("v", "c", START_MS, ""), ("u", "a", START_MS, ""), ("u", "b", START_MS, "")],
    ),
    "personalize": (
        [
            {
                "userId": "u",
                "timestamp": START_MS,
                "recommendationId": "r",
                "itemList": [{"itemId": "a"}, {"itemId": "b"}],
            },
            {
                "userId": "u",
                "eventList": [
                    {
                        "eventType": "click",
                        "sentAt": START_MS // 1000,
                        "itemId": "a",
                        "impression": ["a", "b"],
                        "recommendationId": "r",
                    },
                    {"eventType": "watch", "sentAt": START_MS // 1000 + 1, "properties": '{"itemId": "c"}'},
                ],
            },
            {"userId": "u", "eventList": [{"eventType": "login", "sentAt": START_MS // 1000}]},
        ],
        [("u", "a", START_MS, "r"), ("u", "c", START_MS + 1000, "")],
    ),
    "google-retail": (
        [
            {
                "eventType": "search",
                "visitorId": "u",
                "eventTime": ISO_TIMESTAMP,
                "attributionToken": "r",
                "results": [{"id": "a"}, {"id": "b"}],
            },
            {
                "eventType": "add-to-cart",
                "visitorId": "u",
                "eventTime": ISO_TIMESTAMP,
                "attributionToken": "r",
                "productDetails": [{"product": {"id": "a"}}, {"product": {"id": "c"}}],
            },
            {"eventType": "home-page-view", "visitorId": "u", "eventTime": ISO_TIMESTAMP},
        ],
        [("u", "a", START_MS, "r"), ("u", "c", START_MS, "r")],
    ),
    "ubi": (
        [
            {"query_id": "r", "client_id": "u", "timestamp": ISO_TIMESTAMP, "query_response_hit_ids": ["a", "b"]},
            {
                "action_name": "click",
                "query_id": "r",
                "user_id": "w",
                "client_id": "u",
                "timestamp": ISO_TIMESTAMP,
                "event_attributes": {"object": {"object_id": "a"}},
            },
            {"action_name": "page_exit", "client_id": "u", "timestamp": ISO_TIMESTAMP},
        ],
        [("u", "a", START_MS, "r")],
    ),
}


@pytest.mark.parametrize("preset", PRESET_CASES)
@pytest.mark.parametrize("source", ["topic", "dicts", "table"])
def test_a_preset_decodes_the_same_events_from_every_source(preset, source):
    messages, expected_clicks = PRESET_CASES[preset]
    settings = Settings.parse(format=preset)
    if source == "topic":
        decoded = decode_as_records(messages, BOTH_STREAMS, format=preset)
    elif source == "dicts":
        decoded = DictDecoder(settings, BOTH_STREAMS).decode(messages, NOW_MS)
    else:
        decoded = decode_table(pa.Table.from_struct_array(pa.array(messages)), settings, BOTH_STREAMS, NOW_MS)
    request_id, labels = ("", "unknown/home") if preset == "segment" else ("r", "unknown/unknown")
    assert get_list_tuples(decoded) == [("u", ["a", "b"], START_MS, request_id, labels)]
    assert (get_interaction_tuples(decoded), decoded.rejections, decoded.skipped_counts.total()) == (
        expected_clicks,
        [],
        1,
    )


def test_a_single_stream_topic_skips_messages_of_the_other_stream():
    decoded = decode_as_records(PRESET_CASES["metarank"][0], LIST_STREAM, format="metarank")
    assert (len(decoded.lists), len(decoded.interactions), decoded.skipped_counts) == (1, 0, {"recommendations": 2})


def test_a_single_object_is_an_array_of_one():
    message = {"visitorId": "u", "eventTime": ISO_TIMESTAMP, "productDetails": {"product": {"id": 7}}}
    assert get_interaction_tuples(decode_as_records([message], format="google-retail")) == [("u", "7", START_MS, "")]


def test_gorse_sends_arrays_and_its_lists_are_native():
    feedback = {"FeedbackType": "star", "UserId": "u", "ItemId": "a", "Timestamp": "2026-01-01", "Value": 1}
    messages = [
        [feedback, feedback | {"ItemId": "b", "Value": 5}, feedback | {"ItemId": ""}],
        feedback,
        make_recommendation(),
    ]
    decoded = decode_as_records(messages, BOTH_STREAMS, format="gorse", min_value=2)
    assert get_interaction_tuples(decoded) == [
        ("u", "a", START_MS, ""),
        ("u", "b", START_MS, ""),
        ("u", "a", START_MS, ""),
    ]
    assert decoded.interactions.kind.tolist() == [IRRELEVANT, RELEVANT, IRRELEVANT]
    assert (len(decoded.lists), get_rejection_reasons(decoded)) == (1, {0: "missing_field"})
    assert get_rejection_reasons(
        decode_as_records([[feedback] * (limits.MAX_EVENTS_PER_MESSAGE + 1)], format="gorse")
    ) == {0: "too_large"}


def test_a_long_field_shared_by_thousands_of_events_is_rejected():
    events = [{"itemId": "a", "sentAt": START_MS}] * limits.MAX_EVENTS_PER_MESSAGE
    decoded = decode_as_records(
        [{"userId": user, "eventList": events} for user in ("u" * 10**6, "u")], format="personalize"
    )
    assert (get_rejection_reasons(decoded), len(decoded.interactions)) == (
        {0: "too_large"},
        limits.MAX_EVENTS_PER_MESSAGE,
    )
    assert "share very long fields" in decoded.rejections[0].cause


def test_native_streams_can_share_a_topic():
    decoded = decode_as_records(
        [make_click(rank=3), make_recommendation(), make_recommendation(items=[]), {}], BOTH_STREAMS
    )
    assert (len(decoded.interactions), len(decoded.lists), get_rejection_reasons(decoded)) == (
        1,
        2,
        {3: "missing_field"},
    )


def test_paths_read_keys_headers_constants_indices_and_quoted_names():
    fields = {"user_id": "$key", "model": "$headers.model", "surface": "'home'", "items": '"a.b"[0].rows[].skus[].id'}
    rows = [{"skus": [{"id": 1}, {"id": 2}]}, {}, {"skus": [{"id": 3}]}]
    message = make_record({"a.b": [{"rows": rows}]}, key=b'"u"', headers=(("model", b"als"),), timestamp=START_MS)
    assert get_list_tuples(decode_as_records([message], LIST_STREAM, list_fields=fields)) == [
        ("u", ["1", "2", "3"], START_MS, "", "als/home")
    ]
    assert (
        get_interaction_tuples(
            decode_as_records([make_record(make_click(), key=b'{"who": 7}')], fields="user_id=$key.who")
        )[0][0]
        == "7"
    )


def test_alternative_paths_are_tried_for_each_row():
    messages = [
        make_recommendation(),
        make_recommendation(items=None, hits=[{"id": 1}]),
        make_recommendation(items=None),
        make_recommendation(items=None, hits=[{}]),
    ]
    decoded = decode_as_records(messages, LIST_STREAM, list_fields={"items": ["items", "hits[].id"]})
    assert [row[1] for row in get_list_tuples(decoded)] == [["a", "b"], ["1"]]
    assert get_rejection_reasons(decoded) == {2: "missing_field", 3: "missing_field"}


def test_nested_event_arrays_are_exploded():
    batch = {
        "batch": [{"user": "u", "cart": [{"sku": 1}, {"sku": 2}]}, {"user": "v", "cart": [{"sku": 3}]}],
        "at": START_MS,
    }
    decoded = decode_as_records([batch], fields="user_id=batch[].user,item_id=batch[].cart[].sku,timestamp=at")
    assert [row[:2] for row in get_interaction_tuples(decoded)] == [("u", "1"), ("u", "2"), ("v", "3")]


def test_filters_never_skip_an_erasure():
    messages = [
        make_click(type=1),
        make_click(type=2, bot=True),
        make_click(type=3),
        make_click(type=1, env="test"),
        make_click(event="erasure"),
    ]
    decoded = decode_as_records(messages, INTERACTION_STREAM, interaction_filter="type=1|2,env!=test,!bot")
    assert (decoded.interactions.kind.tolist(), decoded.skipped_counts.total()) == ([RELEVANT, ERASURE], 3)


def test_fragments_without_a_rank_keep_their_order_if_list_fields_maps_item_id():
    messages = [make_click(type="shown", sku=sku) for sku in "cab"] + [make_click()]
    decoded = decode_as_records(messages, BOTH_STREAMS, list_filter="type=shown", list_fields="item_id=sku")
    assert (decoded.lists.items.values.tolist(), decoded.lists.rank.argsort().tolist()) == (list("cab"), [0, 1, 2])
    assert len(decoded.interactions) == 1


def test_list_format_and_item_separator_apply_to_lists():
    decoded = decode_as_records(
        [make_recommendation(items="a b")], LIST_STREAM, format="segment", list_format="native", item_separator="space"
    )
    assert get_list_tuples(decoded)[0][1] == ["a", "b"]


@pytest.mark.parametrize(
    ("settings", "message_pattern"),
    [
        ({"format": "segmnt"}, "choose from native, metarank"),
        ({"fields": "user=id"}, "fields maps 'user'.*user_id"),
        ({"list_fields": "items=a[b"}, "'a\\[b' is not a path"),
        ({"fields": "user_id=a[].id,item_id=b[].id"}, "only one array"),
        ({"fields": "user_id"}, "expected pairs"),
    ],
)
def test_an_invalid_mapping_raises_with_its_cause(settings, message_pattern):
    with pytest.raises(StreamerError, match=message_pattern):
        decode_as_records([], **settings)
