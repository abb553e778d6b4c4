"""Reading the item catalogue from files in common formats, and from Kafka records."""

import gzip
from types import SimpleNamespace

import hypothesis
import orjson
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.columnar.columns import StringArray
from streamer.engine.stores.items.catalogue import Catalogue
from streamer.errors import StreamerError
from streamer.formats.catalogue import read_file, read_records
from streamer.settings import Settings

# Each item's title, tags and embedding.
EXPECTED_FILMS = {"007": ("Dr. No, 1962", {"Spy Film", "Action"}, []), "8": ("Amélie", {"Comedy"}, [])}


def get_attributes(catalogue, items):
    """Returns the title, tags and normalized embedding of each of `items`, by item id."""

    def get_row(column, code):
        return column.values[column.starts[code] : column.starts[code] + column.lengths[code]]

    codes = catalogue.item_ids.find_codes(StringArray.from_strings(list(items)))
    return {
        item: (
            title,
            set(catalogue.tag_names.get_ids(get_row(catalogue.tags, code)).tolist()),
            [round(value, 6) for value in get_row(catalogue.embeddings, code).tolist()],
        )
        for item, title, code in zip(items, catalogue.get_titles(list(items)), codes, strict=True)
    }


def load_catalogue(path, content=None, on_warning=pytest.fail, **settings):
    """Loads the file `path`. With `content`, `path` is a directory in which the file is written first."""
    if content is not None:
        path = path / "items"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    catalogue = Catalogue()
    catalogue.update(read_file(Settings.parse(catalogue=str(path), **settings), (), on_warning))
    return catalogue


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ('movieId,title,genres\n007,"Dr. No, 1962",Spy Film|Action\n8,Amélie,Comedy\n', {}),
        ("\ufeffFilms\r\n\r\nID;Name;Tags\r\n007;Dr. No, 1962;Spy Film, Action\r\n\r\n8.0;Amélie;Comedy\r\n", {}),
        ("item_id\ttitle\ttags\n007\tDr. No, 1962\t['Spy Film', 'Action']\n8\tAmélie\t['Comedy']\n", {}),
        ("item;title;tag\n007;Dr. No, 1962;Spy Film\n8;Amélie;Comedy\n007;Dr. No, 1962;Action\n", {}),
        ("007::Dr. No, 1962::Spy Film|Action\n8::Amélie::Comedy|(no genres listed)\n", {}),
        ("007::Dr. No, 1962::Spy Film|Action\n8::Amélie::Comedy\n".encode("cp1252"), {"encoding": "cp1252"}),
        (
            "Spy Film/Action\t007\tDr. No, 1962\nComedy\t8\tAmélie\n",
            {"catalogue_columns": "tags,id,title", "tag_separator": "/"},
        ),
        (
            "nr;titel;art\n007;Dr. No, 1962;Spy Film|Action\n8;Amélie;Comedy\n",
            {"catalogue_fields": "item_id=nr,title=titel,tags=art"},
        ),
        (
            gzip.compress(
                '{"id": "007", "title": "Dr. No, 1962", "tags": ["Spy Film", "Action", " Action "]}\n'
                '{"id": 8, "title": "Amélie", "genres": "Comedy"}\n'.encode(),
                mtime=0,
            ),
            {},
        ),
        (
            '[{"sku": "007", "name": "Dr. No, 1962", "about": {"kinds": [{"name": "Spy Film"}, {"name": "Action"}]}},\n'
            '{"sku": 8, "name": "Amélie", "about": {"kinds": [{"name": "Comedy"}]}}]',
            {"catalogue_fields": "tags=about.kinds[].name"},
        ),
    ],
    ids=lambda value: "",
)
def test_common_file_formats(tmp_path, content, settings):
    catalogue = load_catalogue(tmp_path, content, **settings)
    assert get_attributes(catalogue, EXPECTED_FILMS) == EXPECTED_FILMS
    assert len(catalogue) == 2


@pytest.mark.parametrize(
    "content",
    [
        'item_id,embedding\n1,"[3, -4]"\n2,\n3,"[0, 0]"\n',
        "item_id,vector\n1,[ 3. -4.]\n2,NaN\n",
        "item_id;embedding\n1;0.3 -0.4\n",
        "item_id,emb_1,emb_0\n1,-4,3\n2,,\n",
        "item_id;0;1\n1;0,3;-0,4\n",
        '{"item_id": 1, "embedding": [3, -4]}\n{"item_id": 2, "embedding": null}\n',
    ],
)
def test_common_embedding_formats(tmp_path, content):
    catalogue = load_catalogue(tmp_path, content)
    assert get_attributes(catalogue, "12") == {"1": (None, set(), [0.6, -0.8]), "2": (None, set(), [])}
    assert catalogue.embedding_dimension == 2


def test_parquet_file(tmp_path):
    frame = pd.DataFrame({"item_id": [1, 2], "tags": [[5, 6], None], "embedding": [[3.0, 4.0], [0.0, 2.0]]})
    frame.to_parquet(tmp_path / "items.parquet")
    expected = {"1": (None, {"5", "6"}, [0.6, 0.8]), "2": (None, set(), [0, 1])}
    assert get_attributes(load_catalogue(tmp_path / "items.parquet"), "12") == expected
    assert load_catalogue(tmp_path / "items.parquet", catalogue_fields="embedding=none").embedding_dimension == 0


@pytest.mark.parametrize(
    ("header", "tags"),
    [("id\tcategory", {"Science Fiction"}), ("item_id:token\tclass:token_seq", {"Science", "Fiction"})],
)
def test_space_separates_tags_only_in_recbole_format(tmp_path, header, tags):
    assert get_attributes(load_catalogue(tmp_path, f"{header}\n1\tScience Fiction\n"), "1")["1"][1] == tags


@pytest.mark.parametrize(
    "cell",
    [
        "[{'id': 1, 'name': 'Science Fiction'}, {'id': 2, 'name': \"Kids' TV\"}]",
        '[{"id": 1, "name": "Science Fiction"}, {"id": 2, "name": "Kids\' TV"}]',
        "('Science Fiction', \"Kids' TV\")",
        "{'Science Fiction', \"Kids' TV\"}",
        "{'Science Fiction': 120, \"Kids' TV\": 7}",
        "array(['Science Fiction', \"Kids' TV\"], dtype=object)",
        "[('Science Fiction', 0.9), (\"Kids' TV\", 0.2)]",
        "[Science Fiction, Kids' TV]",
        "[u'Science Fiction', u\"Kids' TV\"]",
    ],
)
@pytest.mark.parametrize("writer_method", ["to_csv", "to_parquet", "to_json"])
def test_tags_written_as_literals(tmp_path, cell, writer_method):
    frame = pd.DataFrame({"id": [1, 2], "genres": [cell, "[]"]})
    getattr(frame, writer_method)(tmp_path / "items", **({"orient": "records"} if writer_method == "to_json" else {}))
    attributes = get_attributes(load_catalogue(tmp_path / "items"), "12")
    assert [attributes[item][1] for item in "12"] == [{"Science Fiction", "Kids' TV"}, set()]


@pytest.mark.parametrize(
    ("rows", "tags"),
    [
        (["1,space", "2,dark", '1,"slow, but good"', "2,AC|DC"], [{"space", "slow, but good"}, {"dark", "AC|DC"}]),
        (["1,a", "1,b", '2,"x, y"', '3,"p, q"'], [{"a", "b"}, {"x, y"}]),
        (["1,a|b", "2,c|d", "1,e"], [{"e"}, {"c", "d"}]),
        (['1,"a,b"', '2,"AC|DC,b"', *(f'{item},"a,b"' for item in range(3, 7))], [{"a", "b"}, {"AC|DC", "b"}]),
    ],
)
def test_separator_in_one_tag_does_not_affect_other_items(tmp_path, rows, tags):
    attributes = get_attributes(load_catalogue(tmp_path, "\n".join(["item_id,tag", *rows])), "12")
    assert [attributes[item][1] for item in "12"] == tags


def test_unparsable_tags_raise_an_error_whose_suggestion_works(tmp_path):
    with pytest.raises(StreamerError, match="tags is in a syntax that cannot be parsed"):
        load_catalogue(tmp_path, 'item_id,tags\n1,"[<Tag: a>, <Tag: b>]"')
    nested_content = "item_id,tags\n1,\"[['a', 'b'], ['a', 'c']]\""
    with pytest.raises(StreamerError, match=r"'tags=tags\[\]\[\]'"):
        load_catalogue(tmp_path, nested_content)
    assert get_attributes(load_catalogue(tmp_path, nested_content, catalogue_fields="tags=tags[][]"), "1")["1"][
        1
    ] == set("abc")


def test_tags_are_unicode_normalized(tmp_path):
    attributes = get_attributes(load_catalogue(tmp_path, "item_id,tags\n1,Com\u00e9die\n2,Come\u0301die"), "12")
    assert attributes["1"][1] == attributes["2"][1]


def test_published_movietweetings_file(data):
    path = data / "movietweetings" / "movies.dat"
    rows = [line.split("::") for line in path.read_text(encoding="utf-8").splitlines()]
    expected = {item: (title.strip(), set(tags.split("|")) - {""}, []) for item, title, tags in rows}
    assert get_attributes(load_catalogue(path), expected) == expected


def test_metarank_items_among_other_events(data):
    catalogue = load_catalogue(data / "ranklens" / "events.jsonl.gz", format="metarank", catalogue_fields="tags=genres")
    assert get_attributes(catalogue, "3") == {"3": ("Grumpier Old Men", {"romance", "comedy"}, [])}


def test_invalid_rows_are_reported_and_valid_rows_are_loaded(tmp_path):
    warnings = []
    catalogue = load_catalogue(tmp_path, "id,embedding\n1,3 4\n,1 2\n3,1 x\n4,1 inf\n5,1 2 3\n6,0 1\n", warnings.append)
    assert (len(catalogue), catalogue.embedding_dimension) == (3, 2)
    assert "3 rows" in warnings[0]
    assert "item_id is missing (1, first in row 3)" in warnings[0]
    assert "embeddings of 2 lengths" in warnings[1]


@pytest.mark.parametrize(
    ("content", "settings", "expected_message"),
    [
        ("", {}, "holds no item"),
        ("1,Up,Comedy\n", {}, "--catalogue-columns"),
        ("nr,title,tags\n1,Up,Comedy\n", {}, "--catalogue-fields item_id=COLUMN"),
        ("id,price\n1,2\n", {}, "--catalogue-fields tags=COLUMN"),
        ("id,title,tags\n1,Up,a\n", {"catalogue_fields": "tags=kinds"}, "no column for tags at kinds"),
        ("id,tags\n1,a\n", {"catalogue_fields": "tag=tags"}, "choose from item_id"),
        ('{"nr": 1, "tags": ["a"]}\n', {}, "item_id is missing"),
    ],
)
def test_unusable_file_raises_an_actionable_error(tmp_path, content, settings, expected_message):
    with pytest.raises(StreamerError, match=expected_message):
        load_catalogue(tmp_path, content, **settings)


KEY_VALUE_PAIRS = [
    (b"1", b'{"title": "Old", "tags": ["a"]}'),
    (b"2", b'{"tags": "a"}'),
    (b"1", b'{"tags": "b, c"}'),
    (b"2", None),
    (None, b'{"item_id": 3.0, "title": "Three"}'),
    (b"3", b"{not JSON"),
    (b"3", b'{"tags": [{"name": "a"}]}'),
    (b"3", b"[1]"),
    (b'{"id": 4}', b'{"tags": ["a"]}'),
    (b'{"id": 4}', None),
    (b'"5"', b'{"tags": "x|y, z"}'),
    (None, None),
]


@pytest.mark.parametrize("batch_size", [1, 5, len(KEY_VALUE_PAIRS)])
def test_records_replace_items_and_tombstones_delete_them(batch_size, caplog):
    catalogue = Catalogue()
    records = [SimpleNamespace(key=key, value=value) for key, value in KEY_VALUE_PAIRS]
    for start in range(0, len(records), batch_size):
        catalogue.update(read_records(records[start : start + batch_size], Settings.parse(catalogue_topic="items")))
    no_attributes = (None, set(), [])
    expected = [(None, {"b", "c"}, []), no_attributes, ("Three", set(), []), no_attributes, (None, {"x", "y, z"}, [])]
    assert list(get_attributes(catalogue, "12345").values()) == expected
    assert len(catalogue) == 3
    assert sum(record.args[0] for record in caplog.records) == 4


EDGE_CASE_STRINGS = st.sampled_from(
    ["", "[", "[]", "{}", "{a,b}", "[1, 'x']", '["a", null]', "[[1]]", "1|2", "nan", "1e999", "\0"]
)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=4)
    | EDGE_CASE_STRINGS,
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(["name", "value", "id"]), children)
    ),
    max_leaves=5,
)
FIELD_NAMES = st.sampled_from(
    ["id", "item_id", "title", "tags", "genres", "embedding", "vector", "0", "1", "fields", "event"]
)
PAYLOADS = (
    (st.dictionaries(FIELD_NAMES, JSON_VALUES) | JSON_VALUES).map(orjson.dumps) | st.binary(max_size=3) | st.none()
)


@given(st.lists(st.tuples(PAYLOADS, PAYLOADS), max_size=4), st.sampled_from(["native", "metarank"]))
@hypothesis.settings(max_examples=120)
def test_arbitrary_records_do_not_affect_a_valid_record_in_their_batch(arbitrary_pairs, preset):
    catalogue = Catalogue()
    valid_pair = (b"good", b'{"title": "Good", "tags": "a|b", "embedding": [3, 4]}')
    records = [SimpleNamespace(key=key, value=value) for key, value in (*arbitrary_pairs, valid_pair)]
    catalogue.update(read_records(records, Settings.parse(catalogue_topic="items", format=preset)))
    assert get_attributes(catalogue, ["good"]) == {"good": ("Good", {"a", "b"}, [0.6, 0.8])}
