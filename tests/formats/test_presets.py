"""Each preset decodes one scenario, in its vendor's documented event format, and gives the expected scores.

Ann and Bob have clicked item `old`. Ann is then served (old, a, b) and clicks a. Bob is served (a, b) and clicks
nothing, but has the events that the vendor sends for items that were only displayed or removed.
"""

import json
import math
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pyarrow.parquet
import pytest

from streamer.formats.scanning import snowplow
from streamer.offline.replay import replay_log
from streamer.settings import Settings
from tests.formats.messages import BOTH_STREAMS, START_MS, decode_as_records, get_interaction_tuples, get_list_tuples
from tests.offline.commands import read_json_lines

HISTORY_AT_MS = START_MS
SERVED_AT_MS = START_MS + 3_600_000
CLICKED_AT_MS = START_MS + 3_660_000
ANN_ITEMS = ["old", "a", "b"]
BOB_ITEMS = ["a", "b"]


def format_iso(timestamp):
    return datetime.fromtimestamp(timestamp / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def build_scenario(make_list, make_click, *extra_messages):
    """Returns the messages. Both factories take a user, the items or the item, a timestamp and a request id."""
    history = [make_click(user, "old", HISTORY_AT_MS, None) for user in ("ann", "bob")]
    lists = [make_list("ann", ANN_ITEMS, SERVED_AT_MS, "r1"), make_list("bob", BOB_ITEMS, SERVED_AT_MS + 1000, "r2")]
    return [*history, *lists, make_click("ann", "a", CLICKED_AT_MS, "r1"), *extra_messages]


def make_metarank_messages():
    def make_list(user, items, timestamp, request_id):
        fields = [{"name": "query", "value": "cat"}, {"name": "model", "value": "als"}]
        ranking = {"event": "ranking", "id": request_id, "user": user, "timestamp": str(timestamp), "fields": fields}
        return ranking | {"items": [{"id": item} for item in items]}

    def make_click(user, item, timestamp, request_id):
        return {
            "event": "interaction",
            "type": "click",
            "user": user,
            "item": item,
            "timestamp": str(timestamp),
            "ranking": request_id,
        }

    return build_scenario(make_list, make_click, {"event": "item", "item": "a", "timestamp": str(START_MS)})


def make_segment_messages():
    def make_track_call(event, user, timestamp, **properties):
        return {
            "type": "track",
            "event": event,
            "userId": user,
            "timestamp": format_iso(timestamp),
            "properties": properties,
        }

    def make_list(user, items, timestamp, _):
        return make_track_call(
            "Product List Viewed", user, timestamp, list_id="home", products=[{"product_id": item} for item in items]
        )

    def make_click(user, item, timestamp, _):
        return make_track_call("Product Clicked", user, timestamp, product_id=item)

    return build_scenario(
        make_list, make_click, make_track_call("Product Removed", "bob", CLICKED_AT_MS, product_id="a")
    )


def make_personalize_messages():
    def make_user_fields(user):  # Bob is anonymous.
        return {"sessionId": "bob"} if user == "bob" else {"userId": user, "sessionId": "s1"}

    def make_list(user, items, timestamp, request_id):
        items = [{"itemId": item, "score": 0.1} for item in items]
        return make_user_fields(user) | {"timestamp": timestamp, "recommendationId": request_id, "itemList": items}

    def make_click(user, item, timestamp, request_id, event_type="click"):
        attribution = {"recommendationId": request_id, "impression": ANN_ITEMS} if request_id else {}
        return make_user_fields(user) | {
            "eventList": [{"eventType": event_type, "sentAt": timestamp // 1000, "itemId": item} | attribution]
        }

    return build_scenario(make_list, make_click, make_click("ann", "a", CLICKED_AT_MS + 5000, "r1", "watch"))


def make_google_retail_messages(field_names):
    type_key, visitor_key, time_key, token_key, details_key = field_names

    def make_list(user, items, timestamp, request_id):
        return {
            visitor_key: user,
            time_key: format_iso(timestamp),
            token_key: request_id,
            "results": [{"id": item} for item in items],
        }

    def make_click(user, item, timestamp, request_id, event="detail-page-view"):
        return {
            type_key: event,
            visitor_key: user,
            time_key: format_iso(timestamp),
            token_key: request_id,
            details_key: [{"product": {"id": item}}],
        }

    ignored_events = ("remove-from-cart", "shopping-cart-page-view", "search", "category-page-view", "home-page-view")
    return build_scenario(
        make_list, make_click, *(make_click("bob", "a", CLICKED_AT_MS, "r2", event) for event in ignored_events)
    )


def make_ubi_messages():
    def make_list(user, items, timestamp, request_id):
        return {
            "query_id": request_id,
            "client_id": user,
            "timestamp": format_iso(timestamp),
            "query_response_hit_ids": items,
        }

    def make_click(user, item, timestamp, request_id, action="click"):
        event = {"action_name": action, "query_id": request_id, "client_id": user, "user_id": f"account of {user}"}
        return event | {"timestamp": format_iso(timestamp), "event_attributes": {"object": {"object_id": item}}}

    return build_scenario(
        make_list,
        make_click,
        *(make_click("bob", "a", CLICKED_AT_MS, "r2", action) for action in ("impression", "product_hover")),
    )


def make_gorse_messages():
    def make_list(user, items, timestamp, _):
        return {"user_id": user, "items": items, "timestamp": timestamp}

    def make_click(user, item, timestamp, _, event_type="star"):
        return [{"FeedbackType": event_type, "UserId": user, "ItemId": item, "Timestamp": format_iso(timestamp)}]

    impressions = [
        make_click(user, item, SERVED_AT_MS + 2000, None, "read") for user in ("ann", "bob") for item in BOB_ITEMS
    ]
    return build_scenario(make_list, make_click, *impressions, make_click("bob", "a", CLICKED_AT_MS, None, "dislike"))


def make_ga4_export_messages():
    def make_event(name, user, items, timestamp):
        params = [
            {"key": "ga_session_id", "value": {"string_value": None, "int_value": "7"}},
            {"key": "model", "value": {"string_value": "als", "int_value": None}},
        ]
        items = [{"item_id": item, "item_list_name": "home", "price": 5.0} for item in items]
        return {
            "event_name": name,
            "event_timestamp": str(timestamp * 1000),
            "event_params": params,
            "user_id": None,
            "user_pseudo_id": user,
            "items": items,
        }

    return build_ga4_scenario(make_event)


def make_ga4_protocol_messages():
    def make_event(name, user, items, timestamp):
        params = {"item_list_name": "home", "model": "als", "items": [{"item_id": item} for item in items]}
        events = [{"name": "page_view", "params": {}}, {"name": name, "params": params}]
        return {"client_id": user, "timestamp_micros": timestamp * 1000, "events": events}

    return build_ga4_scenario(make_event)


def build_ga4_scenario(make_event):
    return build_scenario(
        lambda user, items, timestamp, _: make_event("view_item_list", user, [*items, "(not set)"], timestamp),
        lambda user, item, timestamp, _: make_event("select_item", user, [item], timestamp),
        *(
            make_event(name, "bob", ["a"], CLICKED_AT_MS)
            for name in ("remove_from_cart", "view_cart", "view_promotion", "refund")
        ),
        make_event("view_item", "bob", ["(not set)"], CLICKED_AT_MS),
        make_event("page_view", "bob", [], CLICKED_AT_MS),
    )


def make_snowplow_json_messages():
    def make_event(action, user, items, timestamp):
        return {
            "domain_userid": user,
            "derived_tstamp": format_iso(timestamp),
            "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1": action,
            "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1": [{"id": item} for item in items],
        }

    return build_snowplow_scenario(make_event)


def make_snowplow_tsv_messages():
    vendor = "iglu:com.snowplowanalytics.snowplow"

    def make_event(action, user, items, timestamp):
        page = {"schema": f"{vendor}/web_page/jsonschema/1-0-0", "data": {"id": "page"}}
        products = [{"schema": f"{vendor}.ecommerce/product/jsonschema/1-0-0", "data": {"id": item}} for item in items]
        action = {"schema": f"{vendor}.ecommerce/snowplow_ecommerce_action/jsonschema/1-0-2", "data": action}
        cells = [""] * 131
        # The indices are those of Snowplow's specification, independent of `snowplow.COLUMNS`.
        cells[3] = cells[124] = format_iso(timestamp).replace("T", " ").removesuffix("Z")  # collector_, derived_tstamp
        cells[15] = user  # domain_userid
        cells[30] = '"Sale'  # page_title, with a quote that is never closed
        cells[52] = json.dumps({"schema": f"{vendor}/contexts/jsonschema/1-0-0", "data": [page, *products]})
        cells[58] = json.dumps({"schema": f"{vendor}/unstruct_event/jsonschema/1-0-0", "data": action})
        return "\t".join(cells).encode()

    return build_snowplow_scenario(make_event)


def build_snowplow_scenario(make_event):
    return build_scenario(
        lambda user, items, timestamp, _: make_event({"type": "list_view", "name": "home"}, user, items, timestamp),
        lambda user, item, timestamp, _: make_event({"type": "list_click", "name": "home"}, user, [item], timestamp),
        make_event({"type": "remove_from_cart", "name": None}, "bob", ["a"], CLICKED_AT_MS),
    )


def make_algolia_messages(batched=True, logs_responses=False):
    def make_event(event_type, user, timestamp, **extra_fields):
        event = {
            "eventType": event_type,
            "eventName": "Hits",
            "index": "home",
            "userToken": user,
            "timestamp": timestamp,
        }
        event |= extra_fields
        return {"events": [event]} if batched else event

    def make_list(user, items, timestamp, request_id):
        hits = [{"objectID": item, "name": item} for item in items]
        response = {"hits": hits, "queryID": request_id, "index": "home", "userToken": user, "timestamp": timestamp}
        return response if logs_responses else make_event("view", user, timestamp, objectIDs=items)

    def make_click(user, item, timestamp, request_id):
        return make_event("click", user, timestamp, objectIDs=[item], positions=[2], queryID=request_id)

    return build_scenario(make_list, make_click, make_event("click", "bob", CLICKED_AT_MS, filters=["brand:a"]))


GOOGLE_RETAIL_API_NAMES = ("eventType", "visitorId", "eventTime", "attributionToken", "productDetails")
GOOGLE_RETAIL_EXPORT_NAMES = ("event_type", "visitor_id", "event_time", "attribution_token", "product_details")
# Each value is a preset, its messages, and the expected model/surface of the lists.
SCENARIOS = {
    "metarank": ("metarank", make_metarank_messages(), "als/unknown"),
    "segment": ("segment", make_segment_messages(), "unknown/home"),
    "personalize": ("personalize", make_personalize_messages(), "unknown/unknown"),
    "google-retail": ("google-retail", make_google_retail_messages(GOOGLE_RETAIL_API_NAMES), "unknown/unknown"),
    "google-retail export": (
        "google-retail",
        make_google_retail_messages(GOOGLE_RETAIL_EXPORT_NAMES),
        "unknown/unknown",
    ),
    "ubi": ("ubi", make_ubi_messages(), "unknown/unknown"),
    "gorse": ("gorse", make_gorse_messages(), "unknown/unknown"),
    "ga4 export": ("ga4", make_ga4_export_messages(), "als/home"),
    "ga4 protocol": ("ga4", make_ga4_protocol_messages(), "als/home"),
    "snowplow json": ("snowplow", make_snowplow_json_messages(), "unknown/home"),
    "snowplow tsv": ("snowplow", make_snowplow_tsv_messages(), "unknown/home"),
    "algolia": ("algolia", make_algolia_messages(), "unknown/home"),
    "algolia responses": ("algolia", make_algolia_messages(batched=False, logs_responses=True), "unknown/home"),
}


def encode_lines(messages):
    return b"\n".join(message if isinstance(message, bytes) else json.dumps(message).encode() for message in messages)


def assert_expected_scores(log_path, preset, expected_labels, tmp_path):
    metrics = "novelty,precision,reciprocal_rank,cold_user_share"
    settings = Settings.parse(format=preset, enabled_metrics=metrics, input_timezone="Asia/Tokyo")
    replay_log(settings, [str(log_path)], [str(log_path)], {"--scores": tmp_path / "scores"})
    rows = read_json_lines(tmp_path / "scores")
    assert [(row["user_id"], row["timestamp"], f"{row['model']}/{row['surface']}") for row in rows] == [
        ("ann", SERVED_AT_MS, expected_labels),
        ("bob", SERVED_AT_MS + 1000, expected_labels),
    ]
    assert [row[name] for row in rows for name in metrics.split(",")] == pytest.approx(
        [2 * math.log(2) / 3, 1 / 3, 1 / 2, 0, math.log(2), 0, 0, 0]
    )


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_file_gives_the_expected_scores(name, tmp_path):
    preset, messages, expected_labels = SCENARIOS[name]
    (tmp_path / "log").write_bytes(encode_lines(messages))
    assert_expected_scores(tmp_path / "log", preset, expected_labels, tmp_path)


@pytest.mark.parametrize("name", ["google-retail export", "ga4 export", "snowplow json"])
def test_a_warehouse_export_gives_the_expected_scores(name, tmp_path):
    preset, messages, expected_labels = SCENARIOS[name]
    pyarrow.parquet.write_table(pa.Table.from_struct_array(pa.array(messages)), tmp_path / "log")
    assert_expected_scores(tmp_path / "log", preset, expected_labels, tmp_path)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_topic_gives_the_same_events(name):
    preset, messages, expected_labels = SCENARIOS[name]
    decoded = decode_as_records(messages, BOTH_STREAMS, format=preset, input_timezone="Asia/Tokyo")
    assert [(user, items, timestamp, labels) for user, items, timestamp, _, labels in get_list_tuples(decoded)] == [
        ("ann", ANN_ITEMS, SERVED_AT_MS, expected_labels),
        ("bob", BOB_ITEMS, SERVED_AT_MS + 1000, expected_labels),
    ]
    assert {click[:2] for click in get_interaction_tuples(decoded)} == {("ann", "old"), ("bob", "old"), ("ann", "a")}
    assert decoded.rejections == []


MESSAGE_FACTORIES = [
    ("metarank", make_metarank_messages),
    ("segment", make_segment_messages),
    ("personalize", make_personalize_messages),
    ("google-retail", partial(make_google_retail_messages, GOOGLE_RETAIL_API_NAMES)),
    ("ubi", make_ubi_messages),
    ("gorse", make_gorse_messages),
    ("ga4", make_ga4_export_messages),
    ("ga4", make_ga4_protocol_messages),
    ("snowplow", make_snowplow_json_messages),
    ("snowplow", make_snowplow_tsv_messages),
    ("algolia", make_algolia_messages),
    ("algolia", partial(make_algolia_messages, batched=False, logs_responses=True)),
]


@pytest.mark.parametrize(("preset", "make_messages"), MESSAGE_FACTORIES)
def test_a_list_with_no_items_is_an_empty_list(preset, make_messages, read_file, monkeypatch):
    monkeypatch.setitem(globals(), "BOB_ITEMS", [])
    messages = make_messages()
    for decoded in (
        decode_as_records(messages, BOTH_STREAMS, format=preset),
        read_file(encode_lines(messages), BOTH_STREAMS, format=preset),
    ):
        assert [row[:2] for row in get_list_tuples(decoded)] == [("ann", ANN_ITEMS), ("bob", [])]
        assert decoded.rejections == []


def test_a_google_retail_response_without_results_is_an_empty_list_with_the_documented_filter():
    response = {"visitorId": "u", "eventTime": format_iso(START_MS), "attributionToken": "r"}
    messages = [response, response | {"eventType": "search"}]
    settings = {"format": "google-retail", "list_filter": "attributionToken,!eventType"}
    assert [row[:2] for row in get_list_tuples(decode_as_records(messages, BOTH_STREAMS, **settings))] == [("u", [])]


def test_an_event_that_a_preset_ignores_can_be_made_relevant():
    assert (
        len(decode_as_records(make_gorse_messages(), BOTH_STREAMS, format="gorse", ignore_events="skip").interactions)
        == 3
    )
    assert (
        len(
            decode_as_records(
                make_gorse_messages(), BOTH_STREAMS, format="gorse", relevant_events="star,read"
            ).interactions
        )
        == 7
    )


def test_personalize_batch_output_is_read_as_lists():
    outputs = [{"output": {"recommendedItems": ["a", "b"]}}, {"output": None, "error": "no such user"}]
    messages = [{"input": {"userId": "u"}} | output for output in outputs]
    decoded = decode_as_records(messages, BOTH_STREAMS, format="personalize", list_fields=f"timestamp='{START_MS}'")
    assert ([row[:3] for row in get_list_tuples(decoded)], decoded.skipped_counts.total()) == (
        [("u", ["a", "b"], START_MS)],
        1,
    )


def test_snowplow_tsv_suggests_its_preset_and_a_truncated_line_is_rejected():
    line = make_snowplow_tsv_messages()[0]
    assert "--format snowplow" in decode_as_records([line]).rejections[0].cause
    decoded = decode_as_records([line[:-9], line], format="snowplow")
    assert (len(snowplow.COLUMNS), len(decoded.rejections), len(decoded.interactions)) == (131, 1, 1)


def test_ubi_hits_are_read_under_their_legacy_name():
    query = {"query_id": "q", "client_id": "c", "timestamp": START_MS, "query_response_object_ids": ["a"]}
    assert get_list_tuples(decode_as_records([query], BOTH_STREAMS, format="ubi"))[0][:2] == ("c", ["a"])


def test_personalize_impressions_can_be_mapped_as_lists():
    mapping = "items=eventList[].impression,timestamp=eventList[].sentAt,request_id=eventList[].recommendationId"
    decoded = decode_as_records(
        make_personalize_messages(),
        BOTH_STREAMS,
        format="personalize",
        list_filter="eventList[].impression",
        list_fields=mapping,
    )
    assert get_list_tuples(decoded)[0][:4] == ("ann", ANN_ITEMS, CLICKED_AT_MS, "r1")
