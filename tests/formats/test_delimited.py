"""Irregular delimited files: duplicate column names, stray quotes and trailing delimiters."""

import pytest

from tests.formats.messages import START_MS, get_interaction_tuples
from tests.formats.test_files import HEADER


@pytest.mark.parametrize("columns", ["skip,user_id,skip,item_id,timestamp", ",user_id,,item_id,timestamp"])
@pytest.mark.parametrize("setting", ["columns", "interaction_columns"])
def test_duplicate_and_empty_column_names_keep_their_positions(read_file, setting, columns):
    assert get_interaction_tuples(read_file(f"1,u,2,i,{START_MS}", **{setting: columns})) == [("u", "i", START_MS, "")]


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("order_columns", [list, reversed])
def test_two_stray_quotes_do_not_merge_the_rows_between_them(read_file, delimiter, line_ending, order_columns):
    cells = ['"Long', "b", 'Remix 12"', '"c, d"', '"Up', 'e"', '"two\nlines, a, b"']
    lines = [("user_id", "timestamp", "item_id"), *(("u", str(START_MS), cell) for cell in cells)]
    decoded = read_file(line_ending.join(delimiter.join(order_columns(line)) for line in lines))
    assert decoded.interactions.item.tolist() == [*cells[:3], "c, d", *cells[4:6], "two\nlines, a, b"]


def test_a_quoted_string_with_as_many_commas_as_a_row_is_one_cell(read_file):
    decoded = read_file(f'{HEADER},review\nu,i,{START_MS},"Good.\nLong,slow,fine,2 stars"\nu,j,{START_MS},')
    assert (decoded.interactions.item.tolist(), decoded.rejections) == (["i", "j"], [])


@pytest.mark.parametrize("delimiter", ["\t", "::", "|"])
@pytest.mark.parametrize(
    ("cells", "unquoted_items"),
    [
        (['"Long', "b", 'Remix 12"', "d"], None),
        (["a", "b", "c", '"Long'], None),
        (['"Heroes" (live)', '"', '""Up', "d"], None),
        (['"a"', '"two\nlines"', '"12"" mix"', "d"], ["a", "two\nlines", '12" mix', "d"]),
    ],
)
def test_quotes_are_literal_unless_well_formed_with_other_delimiters(read_file, delimiter, cells, unquoted_items):
    lines = [("user_id", "timestamp", "item_id"), *(("u", str(START_MS), cell) for cell in cells)]
    assert read_file("\n".join(map(delimiter.join, lines))).interactions.item.tolist() == (unquoted_items or cells)


@pytest.mark.parametrize(
    "content", [f"{HEADER}\nu,i,{START_MS},\n", f"{HEADER},\nu,i,{START_MS}\n", f"{HEADER},\nu,i,{START_MS},\n"]
)
def test_a_trailing_delimiter_is_ignored(read_file, content):
    assert get_interaction_tuples(read_file(content)) == [("u", "i", START_MS, "")]
