"""Every encoding, dialect and format of a file gives the same events, or an error that names the cause."""

import bz2
import gzip
import json
import lzma
import zipfile
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet
import pytest

from streamer.errors import StreamerError, UnreadableFileError
from streamer.formats import limits
from streamer.formats.files import json_text, tables
from tests.formats.messages import (
    BOTH_STREAMS,
    LIST_STREAM,
    START_MS,
    get_interaction_tuples,
    get_list_tuples,
    get_rejection_reasons,
    make_click,
    make_recommendation,
)

DAY_MS = 86_400_000
LONG_ID = "1234567890123456789"
EXPECTED_CLICKS = [("17850", "007", START_MS + DAY_MS, ""), (LONG_ID, "Café", START_MS + 13 * DAY_MS, "")]
CSV_CONTENT = f"user_id,item_id,timestamp\n17850,007,2026-01-02\n{LONG_ID},Café,2026-01-14\n"
CLICK_OBJECTS = [{"user_id": int(user), "item_id": item, "timestamp": time} for user, item, time, _ in EXPECTED_CLICKS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLICK_OBJECTS)
HEADER = "user_id,item_id,timestamp"


def encode_parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), buffer := pa.BufferOutputStream(), row_group_size=1)
    return buffer.getvalue().to_pybytes()


EQUIVALENT_FILES = {
    "csv": CSV_CONTENT,
    "semicolons": CSV_CONTENT.replace(",", ";"),
    "tabs": CSV_CONTENT.replace(",", "\t"),
    "spaces after commas": CSV_CONTENT.replace(",", ", ").replace("007", '"007"'),
    "bom and crlf": "\ufeff" + CSV_CONTENT.replace("\n", "\r\n"),
    "cr": CSV_CONTENT.replace("\n", "\r"),
    "utf-16": CSV_CONTENT.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CSV_CONTENT.replace("\n", "\r\n")).encode("utf-16-be"),
    "utf-16 json, gzipped": gzip.compress(JSON_LINES.encode("utf-16")),
    "another encoding in a title": b"Export\xe9\n" + CSV_CONTENT.encode(),
    "another encoding in an unread column": CSV_CONTENT.encode()
    .replace(b"\n", b',"\xe9\n"\n')
    .replace(b'"\xe9\n"', b"note", 1),
    "a title padded with zeros": "Export\0\0\0\n" + CSV_CONTENT,
    "blank rows": CSV_CONTENT.replace("\n", "\n\n  \n,,\n"),
    "no trailing newline": CSV_CONTENT.strip(),
    "title rows": "Export of user_id, 2026\n\n" + CSV_CONTENT,
    "float ids": CSV_CONTENT.replace("17850", "17850.0").replace(LONG_ID, LONG_ID + ".0"),
    "movielens": CSV_CONTENT.replace(HEADER, "userId,movieId,timestamp"),
    "capitals": CSV_CONTENT.replace(HEADER, "USER_ID,Item ID ,Date"),
    "recbole": CSV_CONTENT.replace(HEADER, "user_id:token,item_id:token,timestamp:float").replace(",", "\t"),
    "day first": CSV_CONTENT.replace("2026-01-02", "02/01/2026").replace("2026-01-14", "14/01/2026"),
    "month first": CSV_CONTENT.replace("2026-01-02", "1/2/26 0:00").replace("2026-01-14", "1/14/26 0:00"),
    "gzip in two members": gzip.compress(CSV_CONTENT[:30].encode()) + gzip.compress(CSV_CONTENT[30:].encode()),
    "bz2": bz2.compress(CSV_CONTENT.encode()),
    "xz": lzma.compress(JSON_LINES.encode()),
    "zstd": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(JSON_LINES.encode(), "lz4", asbytes=True),
    "json lines": JSON_LINES,
    "json lines from windows": "\ufeff\r\n" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "json lines with common column aliases": JSON_LINES.replace("user_id", "userId").replace("item_id", "movieId"),
    "json lines with other fields": JSON_LINES.replace("{", '{"action": "impression", "requestId": {}, '),
    "json array": json.dumps(CLICK_OBJECTS),
    "json array by lines": "[\n" + ",\n".join(map(json.dumps, CLICK_OBJECTS)) + "\n]",
    "indented array": json.dumps(CLICK_OBJECTS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in CLICK_OBJECTS),
    "parquet": encode_parquet(CLICK_OBJECTS),
    "gzipped parquet": gzip.compress(encode_parquet(CLICK_OBJECTS)),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
@pytest.mark.parametrize("uses_tiny_chunks", [False, True])
@pytest.mark.slow
def test_variants_give_the_same_events(read_file, variant, uses_tiny_chunks, monkeypatch):
    if uses_tiny_chunks:
        monkeypatch.setattr(tables, "_CHUNK_CELL_COUNT", 1)
        monkeypatch.setattr(tables, "_HEAD_CHARACTERS", 40)
        monkeypatch.setattr(json_text, "CHUNK_BYTES", 7)
    decoded = read_file(EQUIVALENT_FILES[variant])
    assert (get_interaction_tuples(decoded), decoded.rejections) == (EXPECTED_CLICKS, [])


@pytest.mark.parametrize(
    ("content", "expected_message", "settings"),
    [
        (CSV_CONTENT.partition("\n")[2].replace(",", "::"), "--columns", {"columns": HEADER}),
        (CSV_CONTENT.replace(",", "~"), "delimiter", {"delimiter": "~"}),
        (CSV_CONTENT.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (CSV_CONTENT.encode("cp850"), "--encoding", {"encoding": "cp850"}),
        (CSV_CONTENT.encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}),
        (CSV_CONTENT.replace("item_id", "thing"), "--interaction-fields item_id=COLUMN", {"fields": "item_id=thing"}),
    ],
)
def test_a_file_that_needs_a_setting_names_it(read_file, content, expected_message, settings):
    with pytest.raises(StreamerError, match=expected_message):
        read_file(content)
    assert get_interaction_tuples(read_file(content, **settings)) == EXPECTED_CLICKS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_bom_overrides_the_encoding_setting(read_file, encoding):
    assert (
        get_interaction_tuples(read_file(("\ufeff" + CSV_CONTENT).encode(encoding), encoding="cp1252"))
        == EXPECTED_CLICKS
    )


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_utf_16_or_utf_32_that_decodes_without_error_is_rejected(read_file, encoding):
    with pytest.raises(StreamerError, match="--encoding"):
        read_file(f"{HEADER}\nu,i,{START_MS}".encode(encoding))


def test_an_undecodable_byte_in_a_column_that_is_read_suggests_the_encoding_setting(read_file):
    with pytest.raises(UnreadableFileError, match=r"the cell 'caf\?' is not valid utf-8") as error:
        read_file(f"{HEADER}\nu,café,{START_MS}".encode("cp1252"))
    assert {suggestion.setting for suggestion in error.value.suggestions} == {"encoding"}


def test_an_undecodable_byte_elsewhere_is_harmless_and_differs_from_any_valid_character(read_file):
    item = "?\ufffd\uffff\u2028\x85\\udce9"
    decoded = read_file(f"{HEADER},note\nu,{item},{START_MS},".encode() + b"\xe9\nTotal: 5 \x80\n")
    assert (get_interaction_tuples(decoded), get_rejection_reasons(decoded)) == (
        [("u", item, START_MS, "")],
        {3: "malformed_row"},
    )


def test_the_delimiter_setting_wins_over_a_delimiter_that_fits_better(read_file):
    content = f"user,item,time,action;user_id;item_id;timestamp\n1,2,{START_MS},x;u;i;{START_MS}"
    assert get_interaction_tuples(read_file(content, delimiter=";")) == [("u", "i", START_MS, "")]
    content = f"a,b,c~i~{START_MS}\nd,e~j~{START_MS}"
    assert read_file(content, delimiter="~", columns=HEADER).interactions.user.tolist() == ["a,b,c", "d,e"]
    with pytest.raises(UnreadableFileError, match="no row has the 3 cells"):
        read_file(f"u;1,i,{START_MS}", delimiter=";", columns=HEADER)


def test_a_file_without_the_configured_delimiter_is_read_with_its_own(read_file):
    assert get_interaction_tuples(read_file(CSV_CONTENT, delimiter="~")) == EXPECTED_CLICKS


def test_ambiguous_dates_stop_the_reading_until_time_format_is_set(read_file):
    content = f"{HEADER}\nu,i,03/04/2026\n"
    with pytest.raises(StreamerError, match=r"row 2: timestamp '03/04/2026'.*--time-format month-first"):
        read_file(content)
    assert read_file(content, time_format="month-first").interactions.time.tolist() == [START_MS + 62 * DAY_MS]


def test_a_date_in_a_later_chunk_determines_the_day_month_order(read_file, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_CELL_COUNT", 1000)
    decoded = read_file(HEADER + "\nu,i,02/01/2026" * 10_000 + "\nu,i,14/01/2026")
    assert decoded.interactions.time.tolist() == [START_MS + DAY_MS] * 10_000 + [START_MS + 13 * DAY_MS]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (gzip.compress(JSON_LINES.encode() * 100)[:-20], "cannot read"),
        (encode_parquet(CLICK_OBJECTS)[:-20], "cannot read"),
        (json.dumps(CLICK_OBJECTS)[:-20], "is truncated"),
        (json.dumps(CLICK_OBJECTS)[:-1], "is truncated"),
        (zipfile.stringFileHeader + bytes(30), "save it as CSV"),
        ("user_id,item_id,item_id,timestamp\n1,2,3,4", "two columns named 'item_id'"),
        ("user_id,item_id\n1,2", "no column for timestamp"),
        (bytes(range(256)) * 1000, "cannot read"),
        (f'{HEADER},title\nu,i,{START_MS},"Up\nu,i,{START_MS},Jaws\n', "the quote before 'Up' is never closed"),
        (f'{HEADER},title\nu,i,{START_MS},"Up\nu,i,{START_MS},"Jaws\n', "the quote before 'Up' is never closed"),
    ],
    ids=range(10),
)
def test_a_corrupt_file_is_an_error(read_file, content, expected_message):
    with pytest.raises(StreamerError, match=expected_message):
        read_file(content)


def test_rejected_rows_are_numbered_as_in_the_file(read_file):
    rows = [
        "title",
        HEADER,
        f"u,i,{START_MS}",
        "",
        "u,i",
        f"NaN,i,{START_MS}",
        f"1.23457E+18,i,{START_MS}",
        "u,i,soon",
        f"1e5,i,{START_MS}",
    ]
    decoded = read_file("\n".join(rows))
    assert get_rejection_reasons(decoded) == {
        5: "malformed_row",
        6: "missing_field",
        7: "inexact_id",
        8: "unreadable_time",
    }
    assert decoded.interactions.user.tolist() == ["u", "1e5"]
    valid_line = json.dumps(make_click()).encode()
    lines = [
        b"{",
        valid_line,
        b"",
        valid_line.replace(b"u", b"\xff"),
        valid_line + b" " * 3 * limits.MAX_MESSAGE_BYTES,
        b"7",
        valid_line,
    ]
    decoded = read_file(b"\n".join([valid_line, *lines]))
    assert get_rejection_reasons(decoded) == {2: "not_json", 5: "not_json", 6: "too_large", 7: "wrong_type"}
    assert len(decoded.interactions) == 3


def test_a_mapped_column_must_exist(read_file):
    with pytest.raises(StreamerError, match="no column for event at kind"):
        read_file(CSV_CONTENT, fields="event=kind")


@pytest.mark.parametrize(
    "content",
    [
        f'user_id,timestamp,items\nu,{START_MS},"[1, 2]"\nv,{START_MS},[]',
        f"user_id;timestamp;item_ids\nu;{START_MS};1.0,2.0\nv;{START_MS};",
        "\n".join(
            json.dumps(make_recommendation(user_id=user, items=items)) for user, items in [("u", "1|2"), ("v", "")]
        ),
        encode_parquet([make_recommendation(items=[1, 2]), make_recommendation(user_id="v", items=[])]),
    ],
    ids=range(4),
)
def test_lists_are_read_from_arrays_and_from_delimited_cells(read_file, content):
    assert [row[:2] for row in get_list_tuples(read_file(content, LIST_STREAM))] == [("u", ["1", "2"]), ("v", [])]


@pytest.mark.parametrize(("column", "cells"), [("rank", (2, 1, 3)), ("score", (0.5, 0.9, 0.1)), ("note", (0, 0, 0))])
def test_list_fragments_are_ordered_by_rank_then_score_then_row(read_file, column, cells):
    rows = "".join(f"u,{item},{START_MS},{cell}\n" for item, cell in zip("bac", cells, strict=True))
    lists = read_file(f"{HEADER},{column}\n{rows}", LIST_STREAM).lists
    assert lists.items.values[lists.rank.argsort()].tolist() == list("bac" if column == "note" else "abc")


def test_rows_with_a_rank_are_fragments_regardless_of_the_item_column_name(read_file):
    lists = read_file(
        f"user_id,timestamp,recommendations,position\nu,{START_MS},b,2\nu,{START_MS},a,1", LIST_STREAM
    ).lists
    assert lists.rank.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("ids", "expected_id"),
    [
        (pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
        (pa.array([Decimal(LONG_ID)], pa.decimal128(38, 0)), LONG_ID),
        (pa.array([Decimal(LONG_ID)], pa.decimal128(38, 9)), LONG_ID),
        (pa.array([17850.0], pa.float32()), "17850"),
        (pa.array([b"abc"]), "abc"),
        (pa.array([UUID(int=2**127).bytes], pa.uuid()), str(UUID(int=2**127))),
        (pa.array(["a"], pa.large_string()).dictionary_encode(), "a"),
    ],
)
def test_every_parquet_id_type_is_read_as_a_string(read_file, ids, expected_id):
    columns = {"user_id": ids, "model": ids, "items": pa.LargeListArray.from_arrays([0, 1], ids)}
    columns["timestamp"] = pa.array([START_MS * 10**6], pa.timestamp("ns"))
    columns["tags"] = pa.array([[("surface", "home")]], pa.map_(pa.string(), pa.string()))
    pyarrow.parquet.write_table(pa.table(columns), buffer := pa.BufferOutputStream())
    decoded = read_file(buffer.getvalue().to_pybytes(), LIST_STREAM, fields="surface=tags.surface")
    assert get_list_tuples(decoded) == [(expected_id, [expected_id], START_MS, "", f"{expected_id}/home")]


def test_a_directory_name_gives_a_partition_column(read_file):
    assert (
        get_list_tuples(read_file(encode_parquet([make_recommendation()]), LIST_STREAM, name="model=a%2Fb/chunk"))[0][
            -1
        ]
        == "a/b/unknown"
    )


def test_a_personalize_export_gives_clicks_and_lists(read_file):
    seconds = START_MS // 1000
    content = f"USER_ID,ITEM_ID,EVENT_TYPE,TIMESTAMP,IMPRESSION\nu,a,click,{seconds},a|b\nu,c,click,{seconds},"
    assert get_interaction_tuples(read_file(content, format="personalize")) == [
        ("u", "a", START_MS, ""),
        ("u", "c", START_MS, ""),
    ]
    lists = read_file(
        content, BOTH_STREAMS, format="personalize", list_filter="IMPRESSION", list_fields="items=IMPRESSION"
    )
    assert [row[:3] for row in get_list_tuples(lists)] == [("u", ["a", "b"], START_MS)]


def test_a_nested_path_matches_a_flattened_column(read_file):
    content = f"event,userId,timestamp,properties_product_id\nProduct Clicked,u,{START_MS},a\nOther,u,{START_MS},b"
    assert get_interaction_tuples(read_file(content, format="segment")) == [("u", "a", START_MS, "")]
