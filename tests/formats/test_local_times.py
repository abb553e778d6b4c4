"""`input_timezone` applies to exactly those timestamps that have no zone, in every input format."""

import json
import zoneinfo
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from confluent_kafka.schema_registry import topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from hypothesis import given
from hypothesis import strategies as st

import streamer
from streamer.formats.files.event_files import EventFiles
from streamer.formats.values.times import UNREADABLE_TIMESTAMP, TimeRules, read_timestamps
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, MINUTE_MS
from tests.formats.messages import (
    INTERACTION_STREAM,
    NOW_MS,
    START_MS,
    FakeRecord,
    decode_as_records,
    make_click,
    make_record,
)
from tests.formats.test_values import generate_columns
from tests.offline import commands

INDIA = "Asia/Kolkata"
INDIA_OFFSET_MS = 5 * HOUR_MS + 30 * MINUTE_MS
MIDNIGHT = datetime(2026, 1, 1)  # Equal to T if it is read as UTC.


def parse_iso_to_epoch_ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize(
    ("value", "time_format", "is_local"),
    [
        ("2026-01-01T00:00:00", None, True),
        ("2026-01-01 00:00:00.000", None, True),
        ("2026-01-01 00:00", None, True),
        ("2026-01-01", None, True),
        ("1 Jan 2026 12:00 AM", None, True),
        ("01/01/2026", "day-first", True),
        (MIDNIGHT, None, True),
        (date(2026, 1, 1), None, True),
        (np.datetime64("2026-01-01T00:00:00"), None, True),
        (20260101, "%Y%m%d", True),
        (46023.0, "spreadsheet", True),
        (START_MS, None, False),
        (str(START_MS // 1000), None, False),
        (START_MS, "spreadsheet", False),
        ("2026-01-01T00:00:00Z", None, False),
        ("2026-01-01 00:00:00 UTC", None, False),
        ("2026-01-01T01:00+01:00", None, False),
        ("Thu, 01 Jan 2026 00:00:00 GMT", None, False),
        ("Thu Jan 01 00:00:00 +0000 2026", None, False),
        ("2026-01-01T01:00:00[Europe/Paris]", None, False),
        (MIDNIGHT.replace(tzinfo=UTC), None, False),
        ("20260101T0000Z", "%Y%m%dT%H%MZ", False),
        ("20260101 UTC", "%Y%m%d %Z", False),
        ("20260101 01+0100", "%Y%m%d %H%z", False),
    ],
)
def test_input_timezone_applies_only_to_values_without_a_zone(value, time_format, is_local):
    for column in generate_columns(value, "2026-03-01T00:00:00Z"):
        parsed = read_timestamps(column, len(column), TimeRules(time_format, ZoneInfo(INDIA)))
        assert parsed.timestamps[0] == START_MS - INDIA_OFFSET_MS * is_local
        assert parsed.is_local[0] if is_local else parsed.is_local is None


def test_a_timestamp_with_an_unknown_zone_name_is_unreadable():
    assert read_timestamps(["2026-01-01T01:00:00[Mars/Olympus]"], 1, TimeRules()).timestamps[0] == UNREADABLE_TIMESTAMP


# Lord Howe's offset changes by half an hour, Santiago's changes at midnight, and Samoa skipped a full day.
ZONE_TRANSITIONS = [
    ("America/New_York", datetime(2026, 3, 8, 2)),
    ("America/New_York", datetime(2025, 11, 2, 1)),
    ("Australia/Lord_Howe", datetime(2026, 4, 5, 2)),
    ("America/Santiago", datetime(2026, 4, 5)),
    ("America/Santiago", datetime(2025, 9, 7)),
    ("America/St_Johns", datetime(2005, 10, 30)),
    ("Pacific/Apia", datetime(2011, 12, 30)),
]


@given(st.sampled_from(ZONE_TRANSITIONS), st.lists(st.integers(-9000, 9000) | st.integers(-(10**8), 10**8), min_size=1))
def test_a_column_agrees_with_the_standard_library_around_zone_transitions(transition, deltas_seconds):
    zone_name, transition_time = transition
    zone = ZoneInfo(zone_name)
    local_times = [transition_time + timedelta(seconds=delta) for delta in deltas_seconds]
    timestamps = read_timestamps(list(map(str, local_times)), len(local_times), TimeRules(zone=zone)).timestamps
    assert timestamps.tolist() == [local_time.replace(tzinfo=zone).timestamp() * 1000 for local_time in local_times]


@pytest.mark.parametrize(
    ("local_time", "record_time", "expected"),
    [
        ("2025-11-02 01:30:00", None, "2025-11-02T01:30-04:00"),
        ("2025-11-02 01:30:00", "2025-11-02T01:35-04:00", "2025-11-02T01:30-04:00"),
        ("2025-11-02 01:30:00", "2025-11-02T01:35-05:00", "2025-11-02T01:30-05:00"),
        ("2025-11-02 01:30:00", "2026-01-01T00:00Z", "2025-11-02T01:30-04:00"),
        ("2026-03-08 02:30:00", None, "2026-03-08T03:30-04:00"),
    ],
)
def test_a_repeated_or_skipped_time_uses_the_earlier_offset_unless_the_record_timestamp_differs(
    local_time, record_time, expected
):
    message = make_record(
        make_click(timestamp=local_time), timestamp=record_time and parse_iso_to_epoch_ms(record_time)
    )
    assert decode_as_records([message], input_timezone="America/New_York").interactions.time.tolist() == [
        parse_iso_to_epoch_ms(expected)
    ]


def test_input_timezone_applies_to_files_except_int96_timestamps(tmp_path):
    table = pa.table({"user_id": ["u"], "item_id": ["i"], "timestamp": [MIDNIGHT]})
    pyarrow.parquet.write_table(table, tmp_path / "local")
    pyarrow.parquet.write_table(table, tmp_path / "spark", use_deprecated_int96_timestamps=True)
    (tmp_path / "csv").write_text("user_id,item_id,timestamp\nu,i,2026-01-01 00:00:00\n")
    commands.write_json_lines(tmp_path / "json", [make_click(timestamp="2026-01-01T00:00:00")])
    files = EventFiles([], Settings.parse(input_timezone=INDIA), INTERACTION_STREAM, NOW_MS)
    timestamps = {path.name: next(files.read(path)).decoded.interactions.time[0] for path in tmp_path.iterdir()}
    assert timestamps == {
        "local": START_MS - INDIA_OFFSET_MS,
        "csv": START_MS - INDIA_OFFSET_MS,
        "json": START_MS - INDIA_OFFSET_MS,
        "spark": START_MS,
    }


@pytest.mark.parametrize(
    ("logical_type", "number", "expected_timestamp"),
    [
        ("timestamp-millis", START_MS, START_MS),
        ("local-timestamp-millis", START_MS, START_MS - INDIA_OFFSET_MS),
        ("local-timestamp-micros", START_MS * 10**3, START_MS - INDIA_OFFSET_MS),
        ("local-timestamp-nanos", START_MS * 10**6, START_MS - INDIA_OFFSET_MS),
    ],
)
def test_input_timezone_applies_to_avro_local_timestamps(registry, logical_type, number, expected_timestamp):
    time_type = {"type": "long", "logicalType": logical_type}
    types = {"user_id": "string", "item_id": "string", "timestamp": ["null", time_type], "expires": time_type}
    schema = {"type": "record", "name": "Click", "fields": [{"name": name, "type": types[name]} for name in types]}
    config = {"subject.name.strategy": topic_subject_name_strategy}
    serialize = AvroSerializer(registry.client, json.dumps(schema), conf=config)
    value = serialize(make_click(timestamp=number, expires=2**63 - 1), SerializationContext("t", MessageField.VALUE))
    decoded = decode_as_records([FakeRecord(value)], schema_registry=registry.url, input_timezone=INDIA)
    assert decoded.interactions.time.tolist() == [expected_timestamp]


@pytest.mark.parametrize("table_type", [list, pd.DataFrame, pl.DataFrame])
def test_input_timezone_applies_to_the_python_api(table_type):
    clicks = table_type([make_click(timestamp=START_MS - 9 * HOUR_MS)])
    lists = [{"user_id": "u", "items": ["i"], "timestamp": MIDNIGHT}]
    for scores in (
        streamer.score(clicks, table_type(lists), input_timezone=INDIA),
        streamer.score(clicks, table_type(lists), input_timezone=ZoneInfo(INDIA), served_at="2026-01-01"),
    ):
        assert (scores[0]["timestamp"] if table_type is list else scores["timestamp"][0]) == START_MS - INDIA_OFFSET_MS


def test_input_timezone_applies_to_settings_and_arguments(tmp_path):
    evaluator = streamer.Evaluator(input_timezone=INDIA)
    evaluator.advance("2026-01-01 00:00")
    assert evaluator.clock == START_MS - INDIA_OFFSET_MS
    assert Settings.parse(start_from="2026-01-01", input_timezone=INDIA).start_from == START_MS - INDIA_OFFSET_MS
    assert Settings.parse(start_from="2026-01-01T00:00Z", input_timezone=INDIA).start_from == START_MS
    clicks = commands.write_json_lines(
        tmp_path / "clicks", [make_click(timestamp=START_MS - 9 * HOUR_MS), make_click()]
    )
    flags = ["--state-dir", tmp_path / "state", "--input-timezone", INDIA, "--until", "2026-01-01"]
    assert "cut-over is 2025-12-31T18:30:00+00:00" in commands.run_cli("backfill", "--interactions", clicks, *flags)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("berlin", "did you mean Europe/Berlin"), ("America/New York", "did you mean America/New_York")]
    + [(name, "expected the IANA name") for name in ("+02:00", "Europe", "../zone", "zone.tab", "PST", 2)],
)
def test_an_unknown_input_timezone_raises_with_a_hint(name, hint):
    with pytest.raises(streamer.StreamerError, match=f"input_timezone is .*{hint}"):
        Settings.parse(input_timezone=name)


def test_zones_load_without_the_system_tz_database():
    zoneinfo.reset_tzpath([])
    try:
        assert ZoneInfo.no_cache(INDIA).utcoffset(MIDNIGHT) == timedelta(milliseconds=INDIA_OFFSET_MS)
    finally:
        zoneinfo.reset_tzpath()
