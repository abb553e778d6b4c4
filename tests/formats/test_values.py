"""Each converter gives the same result for one value, a constant column, a mixed column and an Arrow array."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.columnar.columns import StringArray
from streamer.formats.errors import RowErrors
from streamer.formats.values.cells import CellSplitter
from streamer.formats.values.dates import parse_datetime
from streamer.formats.values.ids import read_ids
from streamer.formats.values.numbers import read_numbers
from streamer.formats.values.raw import normalize_arrow_type
from streamer.formats.values.time_kernels import RFC_3339, parse_common_formats
from streamer.formats.values.times import (
    AMBIGUOUS_TIMESTAMP,
    MISSING_TIMESTAMP,
    UNREADABLE_TIMESTAMP,
    TimeRules,
    read_timestamps,
)
from streamer.settings.values import HOUR_MS
from tests.formats.messages import START_MS


def generate_columns(value, other_value):
    """Yields columns that start with `value`, and that take different code paths in the converters."""
    yield from ([value], [value] * 100, [value, None] * 50, [value, other_value] * 50)
    if not isinstance(value, UUID):
        yield from (pa.array([value] * 3), pa.array([None, value, None])[1:])


@pytest.mark.parametrize(
    ("value", "expected_id"),
    [
        (7, "7"),
        (7.0, "7"),
        ("7", "7"),
        ("007", "007"),
        (-3, "-3"),
        (0, "0"),
        (7.5, "7.5"),
        (1234567890123456789, "1234567890123456789"),
        (Decimal("12345678901234567890123456789012"), "12345678901234567890123456789012"),
        (Decimal("7.00"), "7"),
        ("null", "null"),
        ("é\0,", "é\0,"),
        (b"abc", "abc"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ("", ""),
        (None, ""),
        (float("nan"), ""),
    ],
)
def test_ids_are_converted_to_strings(value, expected_id):
    for column in generate_columns(value, "other"):
        errors = RowErrors()
        ids = read_ids(column, len(column), "id", errors)
        assert (ids.tolist()[0], len(ids), errors) == (expected_id, len(column), {})
        assert all(array.flags.writeable and array.flags.c_contiguous for array in (ids.offsets, ids.values))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (1.2345678901234568e18, "inexact_id"),
        (np.float32(2**24), "inexact_id"),
        (float("inf"), "inexact_id"),
        (True, "wrong_type"),
        ([1], "wrong_type"),
        ({"id": 1}, "wrong_type"),
        ("x" * 2049, "too_large"),
    ],
)
def test_an_invalid_id_is_rejected_with_its_reason(value, reason):
    for column in generate_columns(value, 1):
        errors = RowErrors()
        read_ids(column, len(column), "id", errors)
        assert errors[0].reason == reason


@pytest.mark.parametrize(
    ("value", "expected_timestamp"),
    [
        (START_MS // 1000, START_MS),
        (START_MS + 1, START_MS + 1),
        (START_MS * 1000 + 1999, START_MS + 1),
        (START_MS * 10**6 + 1_999_999, START_MS + 1),
        (START_MS / 1000 + 0.123, START_MS + 123),
        (START_MS + 0.9, START_MS),
        (str(START_MS), START_MS),
        (str(START_MS // 1000), START_MS),
        (str(START_MS * 10**6 + 1_999_999), START_MS + 1),
        ("1767225600.123", START_MS + 123),
        ("1.7672256e9", START_MS),
        (10**11 - 1, (10**11 - 1) * 1000),
        (10**11, 10**11),
        (10**14, 10**11),
        (10**17, 10**11),
        ("2026-01-01T00:00:00Z", START_MS),
        ("2026-01-01T00:00:00.123999999Z", START_MS + 123),
        ("2026-01-01T02:00:00+02:00", START_MS),
        ("2025-12-31T19:00:00-0500", START_MS),
        ("2026-01-01 00:00:00+00", START_MS),
        ("2026-01-01T00:00:01", START_MS + 1000),
        ("2026-01-01 00:00:00.5 UTC", START_MS + 500),
        ("2026-01-01T01:00:00+01:00[Europe/Paris]", START_MS),
        ("2026-01-01 01:00:00 +0100", START_MS),
        ("2026-01-01", START_MS),
        ("2026/1/1 1:00", START_MS + HOUR_MS),
        ("1 Jan 2026 12:00 AM", START_MS),
        ("01-JAN-26", START_MS),
        ("January 1st, 2026 at 1:00 pm", START_MS + 13 * HOUR_MS),
        ("Thu, 01 Jan 2026 00:00:00 GMT", START_MS),
        ("Thu Jan 01 00:00:00 +0000 2026", START_MS),
        ("01/Jan/2026:01:00:00 +0100", START_MS),
        ("02.01.2026 00:00", START_MS + 24 * HOUR_MS),
        ("1/13/2026 0:00", START_MS + 12 * 24 * HOUR_MS),
        ("13/01/2026", START_MS + 12 * 24 * HOUR_MS),
        (datetime(2026, 1, 1, 0, 0, 0, 1999), START_MS + 1),
        (datetime(2026, 1, 1, 2, tzinfo=timezone(timedelta(hours=2))), START_MS),
        (date(2026, 1, 1), START_MS),
        ("03/04/2026", AMBIGUOUS_TIMESTAMP),
        ("2026-02-30T00:00:00Z", UNREADABLE_TIMESTAMP),
        ("2026-01-01 00:00:00 EST", UNREADABLE_TIMESTAMP),
        ("yesterday", UNREADABLE_TIMESTAMP),
        ("0x19b76daa800", UNREADABLE_TIMESTAMP),
        ([START_MS], UNREADABLE_TIMESTAMP),
        ("", MISSING_TIMESTAMP),
        (None, MISSING_TIMESTAMP),
    ],
)
def test_timestamps_are_converted_to_epoch_milliseconds(value, expected_timestamp):
    for column in generate_columns(value, "2026-03-01T00:00:00Z"):
        assert read_timestamps(column, len(column), TimeRules()).timestamps[0] == expected_timestamp


@pytest.mark.parametrize(
    ("value", "time_format", "month_and_day"),
    [
        ("03/04/2026", "day-first", (4, 3)),
        ("03/04/26", "month-first", (3, 4)),
        (20260304, "%Y%m%d", (3, 4)),
        (46085.0, "spreadsheet", (3, 4)),
    ],
)
def test_time_format_resolves_an_ambiguous_value(value, time_format, month_and_day):
    expected_timestamp = datetime(2026, *month_and_day, tzinfo=UTC).timestamp() * 1000
    for column in generate_columns(value, START_MS):
        assert read_timestamps(column, len(column), TimeRules(time_format)).timestamps[0] == expected_timestamp


def format_timestamp(timestamp, format_index):
    utc_datetime = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=timestamp)
    zoned = utc_datetime.astimezone(timezone(timedelta(hours=5, minutes=30))).isoformat()
    naive = str(utc_datetime.replace(tzinfo=None))
    variants = [str(timestamp), str(timestamp / 1000), zoned, naive, naive.replace("-", "/"), str(timestamp * 1000)]
    return variants[format_index]


@given(st.lists(st.tuples(st.integers(4 * 10**11, 4 * 10**12), st.integers(0, 5)), min_size=1, max_size=20))
def test_a_column_of_mixed_formats_keeps_every_timestamp(cases):
    column = [format_timestamp(timestamp, format_index) for timestamp, format_index in cases] * 10
    assert (
        read_timestamps(column, len(column), TimeRules()).timestamps.tolist()
        == [timestamp for timestamp, _ in cases] * 10
    )


@given(st.datetimes(datetime(1969, 1, 1), datetime(2101, 1, 1)), st.data())
def test_the_compiled_parser_agrees_with_the_python_parser_on_valid_and_mutated_strings(naive_datetime, data):
    for zone in ("", "Z", "+05:30", "-0800", "+01", " UTC"):
        valid_text = naive_datetime.isoformat() + zone
        index = data.draw(st.integers(0, len(valid_text)))
        character = data.draw(st.sampled_from("01239-+:. TZ\0"))
        for text in (valid_text, valid_text[:index], valid_text[:index] + character + valid_text[index + 1 :]):
            [format_code], [timestamp] = parse_common_formats(StringArray.from_strings([text]))
            if format_code == RFC_3339:
                assert timestamp == parse_datetime(text, None)
            else:
                assert text != valid_text or not 1970 < naive_datetime.year < 2100


@pytest.mark.parametrize("arrow_type", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_every_arrow_string_type_is_read(arrow_type):
    assert read_ids(normalize_arrow_type(pa.array(["a", None, "a"], arrow_type)), 3, "id", RowErrors()).tolist() == [
        "a",
        "",
        "a",
    ]


def test_a_comma_is_decimal_only_where_it_cannot_be_a_thousands_separator():
    column = pa.array(["4,5", "0,125", "1,234", "", "2e1", "1,234.5", "1.234,5"])
    errors = RowErrors()
    numbers = read_numbers(column, len(column), "value", errors)
    np.testing.assert_equal(numbers, [4.5, 0.125, np.nan, np.nan, 20, 1234.5, 1234.5])
    assert list(errors) == [2]


@pytest.mark.parametrize(
    "cell", ["a|7", "a, 7", "a;7", "a 7", '["a", "7"]', '["a",7]', "['a', '7']", "['a' '7']", "{a,7}", "[a, 7]"]
)
def test_a_cell_is_split_in_every_array_syntax(cell):
    lengths, flattened = CellSplitter(None).split_column(pa.array(["", cell, None]))
    assert (lengths.tolist(), read_ids(flattened, 2, "id", RowErrors()).tolist()) == ([0, 2, -1], ["a", "7"])


@pytest.mark.parametrize("cell", ['["a, b", "it\'s"]', "['a, b', \"it's\"]", "a, b|it's", '{"a, b","it\'s"}'])
def test_items_in_a_cell_may_contain_commas(cell):
    assert CellSplitter(None).split_column(pa.array([cell]))[1].to_pylist() == ["a, b", "it's"]


def test_integer_ids_of_every_length_keep_their_digits():
    numbers = [sign * (10**exponent + delta) for exponent in range(19) for delta in (-1, 0, 1) for sign in (1, -1)]
    rng = np.random.default_rng(0)
    numbers += [-(2**63), 2**63 - 1, *(rng.integers(0, 2**63, 5000) >> rng.integers(0, 63, 5000)).tolist()]
    assert read_ids(pa.array(numbers), len(numbers), "id", RowErrors()).tolist() == list(map(str, numbers))


@given(st.lists(st.none() | st.text(max_size=70), min_size=1), st.data())
def test_any_slice_of_arrow_strings_keeps_its_ids(strings, data):
    start = data.draw(st.integers(0, len(strings) - 1))
    column = pa.array([*strings, "beyond"], pa.string())[start:-1]
    assert read_ids(column, len(column), "id", RowErrors()).tolist() == [text or "" for text in strings[start:]]
