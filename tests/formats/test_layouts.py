"""Layouts beyond one column per field: key selectors, parallel arrays, arrays in cells and split timestamps."""

import json
from datetime import date, time

import pyarrow as pa
import pyarrow.parquet
import pytest

from streamer.errors import StreamerError
from streamer.formats.frames import decode_table
from streamer.formats.mapping.paths import format_paths, parse_paths
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, MINUTE_MS
from tests.formats.messages import (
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
)
from tests.formats.test_files import HEADER, encode_parquet

RETAINED_MEMORY_POOLS = []  # An Arrow pool must outlive everything that was allocated from it.


def decode_as_table(messages, streams=INTERACTION_STREAM, **settings):
    """Like `decode`, but passes `messages` as the rows of an Arrow table."""
    return decode_table(pa.Table.from_struct_array(pa.array(messages)), Settings.parse(**settings), streams, NOW_MS)


@pytest.mark.parametrize("decode_messages", [decode_as_records, decode_as_table])
def test_a_key_selector_chooses_matching_elements(decode_messages):
    params = [{"key": "page", "value": "p"}, {"key": "model", "value": "als"}, {"key": "model", "value": "other"}]
    messages = [
        make_recommendation(params=params),
        make_recommendation(params=params[:1]),
        make_recommendation(params=None),
    ]
    decoded = decode_messages(
        messages, LIST_STREAM, list_fields="model=params[key=model].value,surface=params[key=pa*].value"
    )
    assert [row[4] for row in get_list_tuples(decoded)] == ["als/p", "unknown/p", "unknown/unknown"]
    decoded = decode_messages(
        messages, LIST_STREAM, list_fields="items=params[key=model][].value", list_filter="params[key=model].value=als"
    )
    assert [row[1] for row in get_list_tuples(decoded)] == [["als", "other"]]


@pytest.mark.parametrize(
    "expression", ["a[k=v][0].b", "a[k=v*][].b", '"a+b"+c|$key', "'1+1|2'", '"none"', "none", "[].a[1]"]
)
def test_formatting_a_parsed_path_restores_its_expression(expression):
    assert format_paths(*parse_paths(expression)) == expression


@pytest.mark.parametrize("decode_messages", [decode_as_records, decode_as_table])
def test_parallel_arrays_are_zipped_and_rejected_if_their_lengths_differ(decode_messages):
    histories = [
        ("u", ["a", "b"], [START_MS, START_MS + 1]),
        ("v", ["c", "d"], [START_MS]),
        ("w", ["e"], [START_MS + 2]),
    ]
    messages = [{"user_id": user, "seen": items, "when": times} for user, items, times in histories]
    decoded = decode_messages(messages, INTERACTION_STREAM, fields="item_id=seen[],timestamp=when[]")
    assert get_interaction_tuples(decoded) == [
        ("u", "a", START_MS, ""),
        ("u", "b", START_MS + 1, ""),
        ("w", "e", START_MS + 2, ""),
    ]
    assert get_rejection_reasons(decoded) == {1: "wrong_type"}


def test_a_long_history_is_not_copied_for_each_of_its_events():
    messages = [{"user_id": user, "seen": list(range(3000)), "when": [START_MS] * 3000} for user in range(4)]
    default_pool = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default_pool)
    pa.set_memory_pool(pool)
    try:
        event_count = len(decode_as_table(messages, fields="item_id=seen[],timestamp=when[0]").interactions)
    finally:
        pa.set_memory_pool(default_pool)
    RETAINED_MEMORY_POOLS.append(pool)
    assert event_count == 12_000
    assert 0 < pool.max_memory() < 10**7


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (f"{HEADER}\nu,\"['a', 'b']\",{START_MS}", {}),
        (f'{HEADER}\nu,"[a, b]","[{START_MS}, {START_MS}]"', {}),
        (f'{HEADER}\nu,"[a, b, -1]",{START_MS}', {}),
        (f"user_id,history,timestamp\nu,a b,{START_MS}", {"fields": "item_id=history[]"}),
        (encode_parquet([make_click(item_id=["a", "b"], timestamp=[START_MS, START_MS])]), {}),
        (json.dumps(make_click(item_id=["a", "b"])), {}),
    ],
    ids=range(6),
)
def test_a_history_in_one_cell_gives_one_interaction_per_item(read_file, content, settings):
    assert get_interaction_tuples(read_file(content, **settings)) == [
        ("u", "a", START_MS, ""),
        ("u", "b", START_MS, ""),
    ]


@pytest.mark.parametrize("items", [("Toy Story", "Toy Story 2", "Up"), ("12|34", "12|35"), ("Up, 2009", "Heat")])
def test_an_id_may_contain_a_separator(read_file, items):
    content = HEADER + "".join(f'\nu,"{item}",{START_MS}' for item in items)
    assert read_file(content).interactions.item.tolist() == list(items)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("user_id,item_id,date,time\nu,i,2026-01-01,09:00:00", {}),
        ("user_id,item_id,Event Date,Event Time\nu,i,01.01.2026,9:00 AM", {}),
        ("user_id,item_id,InvoiceDate,Time\nu,i,2026-01-01,09:00", {}),
        ("user_id,item_id,day,time\nu,i,2026-01-01 00:00:00,09:00", {}),
        ("user_id,item_id,date,time_of_day\nu,i,2026-01-01,09:00", {}),
        (f"user_id,item_id,date,time\nu,i,2026-01-01,{START_MS + 9 * HOUR_MS}", {}),
        (encode_parquet([{"user_id": "u", "item_id": "i", "date": date(2026, 1, 1), "time": time(9)}]), {}),
        ("user_id,item_id,day,hour\nu,i,20260101,9", {"fields": "timestamp=day+hour", "time_format": "%Y%m%d %H"}),
        ("user_id,item_id,date,hour\nu,i,2026-01-01,9", {}),
        ("user_id,item_id,date,hour\nu,i,20260101,9.0", {}),
        ("user_id,item_id,date,hr\nu,i,01012026,09", {"time_format": "%d%m%Y"}),
        ("user_id,item_id,date,hour\nu,i,1 Jan 2026,9", {}),
        ("user_id,item_id,date,hour\nu,i,2026-01-01 00:00:00,9", {}),
        ("user_id,item_id,date,hour\nu,i,2026-01-01 09:00:00,4", {}),
        (f"user_id,item_id,date,hour\nu,i,{START_MS + 9 * HOUR_MS},4", {}),
        (encode_parquet([{"user_id": "u", "item_id": "i", "date": date(2026, 1, 1), "hour": 9}]), {}),
        (json.dumps({"user_id": "u", "item_id": "i", "date": "2026-01-01", "hour": 9}), {}),
        (json.dumps(make_click(timestamp={"seconds": str(START_MS // 1000 + 9 * 3600), "nanos": 999})), {}),
    ],
    ids=range(18),
)
def test_a_timestamp_is_combined_from_its_parts(read_file, content, settings):
    assert read_file(content, **settings).interactions.time.tolist() == [START_MS + 9 * HOUR_MS]


def test_every_hour_and_minute_is_read_from_separate_columns(read_file):
    rows = "".join(f"\nu,i,2026-01-01,{minute // 60},{minute % 60}" for minute in range(1440))
    decoded = read_file("user,item,date,hour,minute" + rows)
    assert decoded.interactions.time.tolist() == list(range(START_MS, START_MS + 24 * HOUR_MS, MINUTE_MS))
    decoded = read_file("user,item,date,hour" + "".join(f"\nu,i,2026-01-01,{hour}" for hour in range(26)))
    assert decoded.interactions.time.tolist() == list(range(START_MS, START_MS + 24 * HOUR_MS, HOUR_MS))
    assert len(decoded.rejections) == 2
    decoded = read_file("user,item,date,hour\nu,i,02/01/2026,9\nu,i,25/01/2026,0")
    assert decoded.interactions.time.tolist() == [START_MS + 33 * HOUR_MS, START_MS + 24 * 24 * HOUR_MS]


@pytest.mark.parametrize(
    "template",
    [
        "2026-01-01T{}:00:00Z",
        "2026-01-01 {}:00:00",
        "2026-01-01T{}:00",
        "20260101T{}0000",
        "2026-W01-4T{}:00",
        "1 Jan 2026 {}:00",
    ],
)
def test_every_time_parser_rejects_the_hour_24(read_file, template):
    clicks = [make_click(timestamp=template.format(hour)) for hour in (23, 24)]
    csv_content = HEADER + "".join(f"\nu,i,{row['timestamp']}" for row in clicks)
    for decoded in (decode_as_records(clicks), decode_as_table(clicks), read_file(csv_content)):
        assert decoded.interactions.time.tolist() == [START_MS + 23 * HOUR_MS]
        assert list(get_rejection_reasons(decoded).values()) == ["unreadable_time"]
    with pytest.raises(StreamerError, match="start_from"):
        Settings.parse(start_from=template.format(24))


def test_a_float_string_in_a_typed_format_is_normalized_only_with_loose_id_spelling(read_file):
    rows = [make_click(item_id="30.0"), make_click(item_id="007")]
    for settings, expected_id in (({}, "30.0"), ({"id_spelling": "loose"}, "30")):
        for decoded in (
            read_file(encode_parquet(rows), **settings),
            read_file(json.dumps(rows), **settings),
            decode_as_records(rows, **settings),
        ):
            assert decoded.interactions.item.tolist() == [expected_id, "007"]


@pytest.mark.parametrize(
    "cells",
    [
        ("milk", "milk,tea", "jam,tea,egg"),
        ("1 2 3 4", "5 6 7 8"),
        ("1|2", "NA", "3"),
        ("10 20", "20 30"),
        ("A1|B2|C3", "C3|D4|E5"),
        ("milk,tea", "tea,jam"),
    ],
)
def test_item_cells_that_look_like_histories_raise(read_file, cells):
    with pytest.raises(StreamerError, match="several items in a cell"):
        read_file(HEADER + "".join(f'\nu,"{cell}",{START_MS}' for cell in cells))


def test_a_null_string_falls_back_to_the_next_path(read_file):
    content = f"session,{HEADER}\ns1,,i,{START_MS}\ns2,NA,i,{START_MS}\ns3,u,i,{START_MS}"
    assert read_file(content, fields="user_id=user_id|session").interactions.user.tolist() == ["s1", "s2", "u"]
