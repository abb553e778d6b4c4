"""The field `version` is read from every source, and never makes input invalid."""

import datetime
from decimal import Decimal

import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import streamer
from streamer.errors import AmbiguousInputError
from streamer.formats.decoding.decoder import Decoder
from streamer.formats.decoding.reader import concat_decoded_batches
from streamer.formats.files.event_files import EventFiles
from streamer.formats.frames import decode_records, decode_table
from streamer.settings import Settings
from tests.formats.messages import (
    LIST_STREAM,
    NOW_MS,
    START_MS,
    decode_as_records,
    get_list_tuples,
    make_click,
    make_recommendation,
    pack_records,
)

UNUSUAL_VERSIONS = [None, "", {"major": 1}, [1, 2], "x" * 300, 1e30]


def get_versions(decoded):
    assert decoded.rejections == []
    return [version.decode() for version in decoded.lists.extras.arrays.get("version", [b""] * len(decoded.lists))]


def decode_file(path):
    chunks = [chunk.decoded for chunk in EventFiles([path], Settings(), LIST_STREAM, NOW_MS).read(path)]
    return concat_decoded_batches(chunks, [0] * len(chunks))


def test_messages_have_their_version_as_text_and_an_invalid_one_is_missing():
    messages = [make_recommendation(version=version) for version in [" é-2 ", 7, 1.5, *UNUSUAL_VERSIONS]] * 20
    expected = (["é-2", "7", "1.5"] + [""] * len(UNUSUAL_VERSIONS)) * 20
    assert get_versions(decode_as_records(messages, LIST_STREAM)) == expected
    packed = pack_records(list(map(orjson.dumps, messages)))
    assert get_versions(Decoder(Settings()).decode(packed, LIST_STREAM, NOW_MS)) == expected
    assert get_versions(decode_records(messages, Settings(), LIST_STREAM, NOW_MS)) == expected


def test_lists_without_a_version_have_no_column():
    assert decode_as_records([make_recommendation(version=None)], LIST_STREAM).lists.extras.arrays == {}


def test_batches_with_and_without_versions_are_concatenated():
    batches = [decode_as_records([make_recommendation(version=version)], LIST_STREAM) for version in (None, "a", "bc")]
    assert get_versions(concat_decoded_batches(batches, [0, 1, 2])) == ["", "a", "bc"]


def test_version_can_be_mapped_and_can_be_a_label():
    message = make_recommendation(build={"sha": "3f2a"}, version=1)
    decoded = decode_as_records([message], LIST_STREAM, fields="version=build.sha", labels="model,version")
    assert get_versions(decoded) == ["3f2a"]
    assert get_list_tuples(decoded)[0][-1] == "unknown/3f2a"
    assert get_versions(decode_as_records([message], LIST_STREAM, list_fields="version=none")) == [""]


def test_an_item_label_named_version_is_not_the_version_of_the_list():
    message = make_recommendation(items=[{"id": "a", "version": 1}, {"id": "b", "version": 2}])
    mapping = "items=items[].id,version=items[].version"
    assert get_versions(decode_as_records([message], LIST_STREAM, list_fields=mapping, item_labels="version")) == [""]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array(["v1", None]), ["v1", ""]),
        (pa.array(["v1", "v2"]).dictionary_encode(), ["v1", "v2"]),
        (pa.array([1, 2], pa.uint8()), ["1", "2"]),
        (pa.array([1.5, float("inf")]), ["1.5", ""]),
        (pa.array([1.5, 2], pa.float16()), ["1.5", "2"]),
        (pa.array([Decimal("1.10"), None]), ["1.1", ""]),
        (pa.array([b"\xff", b"a"]), ["ff", "a"]),
        (pa.array([None, None]), ["", ""]),
        (pa.array([{"major": 1}, None]), ["", ""]),
        (pa.array([[1, 2], []]), ["", ""]),
        (pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())), ["", ""]),
        (pa.array([datetime.date(2026, 1, 1), None]), ["", ""]),
        (pa.array([1, 2**62], pa.timestamp("ns", "UTC")), ["", ""]),
        (pa.array([1, 2**62], pa.timestamp("us")), ["", ""]),
    ],
    ids=lambda parameter: str(getattr(parameter, "type", "")),
)
def test_a_column_of_any_type_is_read(tmp_path, values, expected):
    table = pa.Table.from_pylist([make_recommendation()] * 2).append_column("version", values)
    pyarrow.parquet.write_table(table, tmp_path / "lists.parquet")
    assert get_versions(decode_table(table, Settings(), LIST_STREAM, NOW_MS)) == expected
    assert get_versions(decode_file(tmp_path / "lists.parquet")) == expected


def test_a_csv_column_is_read(tmp_path):
    rows = [b"u,a b,%d,%s\n" % (START_MS, version) for version in (b"1.10", b"", b"NULL", b"x" * 300, b"\xff")]
    (tmp_path / "lists.csv").write_bytes(b"".join([b"user_id,items,timestamp,Version\n", *rows]))
    *versions, _undecodable_version = get_versions(decode_file(tmp_path / "lists.csv"))
    assert versions == ["1.10", "", "", ""]


def test_a_frame_may_have_versions_of_several_types():
    lists = pd.DataFrame([make_recommendation(user_id=f"u{row}") for row in range(3)])
    lists["version"] = ["v1", 2, object()]
    assert len(streamer.score(pd.DataFrame([make_click()]), lists)) == 3


def test_a_version_column_that_separates_two_lists_must_still_be_mapped():
    rows = [
        {"user_id": "u", "timestamp": START_MS, "version": version, "rank": rank, "item_id": f"{version}{rank}"}
        for rank in range(1, 6)
        for version in "ab"
    ]
    with pytest.raises(AmbiguousInputError, match="version"):
        decode_records(rows, Settings(), LIST_STREAM, NOW_MS)
