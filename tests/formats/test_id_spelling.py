"""An id is rewritten only if the data or a setting says so. Otherwise it is kept, or reading stops with a setting."""

import json

import pyarrow as pa
import pytest

from streamer.errors import AmbiguousInputError
from streamer.formats import catalogue
from streamer.formats.files import tables
from streamer.formats.frames import decode_records, decode_table
from streamer.settings import Settings
from tests.formats.messages import (
    INTERACTION_STREAM,
    LIST_STREAM,
    NOW_MS,
    START_MS,
    decode_as_records,
    get_list_tuples,
    make_click,
    make_recommendation,
    to_nested_lists,
)
from tests.formats.test_files import HEADER, encode_parquet

ARXIV_IDS = ["arXiv:2101.00001", "arXiv:1706.03762"]


def format_list_csv(cell):
    return f'user_id,timestamp,items\nu,{START_MS},"{cell}"'


def format_click_csv(item_ids):
    return HEADER + "".join(f'\nu,"{item_id}",{START_MS}' for item_id in item_ids)


def get_items(decoded):
    assert decoded.rejections == []
    return [row[1] for row in get_list_tuples(decoded)]


def get_suggested_settings(error):
    return [{suggestion.setting: suggestion.value} for suggestion in error.value.suggestions]


@pytest.fixture
def read_catalogue(tmp_path):
    def read_catalogue(content, **settings):
        (path := tmp_path / "catalogue").write_text(content)
        return catalogue.read_file(Settings.parse(catalogue=str(path), **settings))

    return read_catalogue


def test_ids_that_share_a_prefix_are_kept_whole_in_every_input(read_file):
    rows = [make_recommendation(items=ARXIV_IDS)]
    for decoded in (
        read_file(format_list_csv("|".join(ARXIV_IDS)), LIST_STREAM),
        read_file(format_list_csv(ARXIV_IDS), LIST_STREAM),
        read_file(json.dumps(rows), LIST_STREAM),
        read_file(encode_parquet(rows), LIST_STREAM),
        decode_table(pa.Table.from_pylist(rows), Settings(), LIST_STREAM, NOW_MS),
        decode_as_records(rows, LIST_STREAM),
        decode_as_records([make_recommendation(items="|".join(ARXIV_IDS))], LIST_STREAM, item_separator="|"),
    ):
        assert get_items(decoded) == [ARXIV_IDS]


@pytest.mark.parametrize(
    ("cell", "without_scores", "with_numbers"),
    [
        ("40:0.9|30:1.0E-4", ["40", "30"], ["40:0.9", "30:1.0E-4"]),
        ("40:1|30:-0.5|nan|", ["40", "30"], ["40:1", "30:-0.5"]),
        ("40 (0.9), 30 (0.8)", ["40", "30"], ["40 (0.9)", "30 (0.8)"]),
        ("40 -> 0.9;30 -> 0.8", ["40", "30"], ["40 -> 0.9", "30 -> 0.8"]),
        ("[40=0.9, 30=0.8]", ["40", "30"], ["40=0.9", "30=0.8"]),
        ("numpy:1.26|scikit-learn:1.5", ["numpy", "scikit-learn"], ["numpy:1.26", "scikit-learn:1.5"]),
        ("arXiv:2101.00001:0.9", ["arXiv:2101.00001"], ["arXiv:2101.00001:0.9"]),
    ],
)
def test_a_possible_score_stops_reading_and_both_suggestions_work(read_file, cell, without_scores, with_numbers):
    with pytest.raises(AmbiguousInputError) as error:
        read_file(format_list_csv(cell), LIST_STREAM)
    as_score, as_id = get_suggested_settings(error)
    assert get_items(read_file(format_list_csv(cell), LIST_STREAM, **as_score)) == [without_scores]
    assert get_items(read_file(format_list_csv(cell), LIST_STREAM, **as_id)) == [with_numbers]
    assert get_items(decode_as_records([make_recommendation(items=with_numbers)], LIST_STREAM, **as_score)) == [
        without_scores
    ]
    assert get_items(decode_as_records([make_recommendation(items=with_numbers)], LIST_STREAM)) == [with_numbers]


def test_tags_are_cut_only_by_a_mapping(read_catalogue):
    assert to_nested_lists(read_catalogue("item_id,tags\n1,python:3.14|python:3.13").tags) == [
        ["python:3.14", "python:3.13"]
    ]
    content = "item_id,tags\n1,rock:0.9|pop:0.5"
    with pytest.raises(AmbiguousInputError) as error:
        read_catalogue(content)
    as_weight, as_tag = get_suggested_settings(error)
    assert to_nested_lists(read_catalogue(content, **as_weight).tags) == [["rock", "pop"]]
    assert to_nested_lists(read_catalogue(content, **as_tag).tags) == [["rock:0.9", "pop:0.5"]]


@pytest.mark.parametrize(
    ("item_ids", "loose_ids"),
    [
        (["2101.00000", "2101.00001"], ["2101", "2101.00001"]),
        (["10.0", "10.00"], ["10", "10"]),
        (["7", "7.0"], ["7", "7"]),
        (["12,345", "12,34"], ["12345", "12,34"]),
    ],
)
def test_ids_that_may_be_text_or_numbers_need_id_spelling(read_file, read_catalogue, item_ids, loose_ids):
    rows = [make_click(item_id=item_id) for item_id in item_ids]
    catalogue_content = "item_id;tags" + "".join(f"\n{item_id};rock|pop" for item_id in item_ids)
    readers = (
        lambda **settings: read_file(format_click_csv(item_ids), **settings).interactions.item.tolist(),
        lambda **settings: get_items(read_file(format_list_csv("|".join(item_ids)), LIST_STREAM, **settings))[0],
        lambda **settings: decode_records(
            rows, Settings.parse(**settings), INTERACTION_STREAM, NOW_MS
        ).interactions.item.tolist(),
        lambda **settings: read_catalogue(catalogue_content, **settings).item.tolist(),
    )
    for read_ids in readers:
        with pytest.raises(AmbiguousInputError) as error:
            read_ids()
        exact, loose = get_suggested_settings(error)
        assert read_ids(**exact) == item_ids
        assert read_ids(**loose) == loose_ids
    assert decode_as_records(rows).interactions.item.tolist() == item_ids


def test_evidence_in_a_later_chunk_also_stops_reading(read_file, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_CELL_COUNT", 1000)
    with pytest.raises(AmbiguousInputError, match=r"'1\.0' in one row and '1\.1' in another"):
        read_file(format_click_csv(["1.0", *["2"] * 10_000, "1.1"]))


@pytest.mark.parametrize("cell", ["[10.0, 10.10, 10.1]", "(10.0, 10.10, 10.1)"])
def test_a_printed_array_follows_id_spelling(read_file, cell):
    with pytest.raises(AmbiguousInputError):
        read_file(format_list_csv(cell), LIST_STREAM)
    assert get_items(read_file(format_list_csv(cell), LIST_STREAM, id_spelling="exact")) == [["10.0", "10.10", "10.1"]]


def test_padding_in_a_history_of_floats_is_skipped(read_file):
    assert read_file(format_click_csv(["[40.0, 30.0, -1.0]"])).interactions.item.tolist() == ["40", "30"]


def test_the_delimiter_setting_wins_over_colons_in_a_catalogue(read_catalogue):
    entries = read_catalogue("shop::1~rock\nshop::2~pop", delimiter="~", catalogue_columns="item_id,tags")
    assert entries.item.tolist() == ["shop::1", "shop::2"]
