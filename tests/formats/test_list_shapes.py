"""Every supported file layout and cell syntax yields the same lists. Ambiguous input is rejected with its cause."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamer.errors import StreamerError
from streamer.event_time.list_assembly import assemble_all_lists
from streamer.offline.replay import replay_log
from streamer.settings import Settings
from tests.formats.list_files import encode_csv, encode_parquet, get_item_lists
from tests.formats.messages import LIST_STREAM, START_MS, decode_as_records, get_list_tuples, make_recommendation
from tests.offline.commands import read_json_lines, write_json_lines

MAX_LIST_LENGTH = 12


def add_scores(items):
    """Returns (item, score) pairs with descending scores."""
    return [(item, round(0.9 - index / 100, 2)) for index, item in enumerate(items)]


CELL_FORMATTERS = {
    "list": str,
    "json": json.dumps,
    "tuple": lambda items: str(tuple(items)),
    "bars": lambda items: "|".join(map(str, items)),
    "spaces": lambda items: "  ".join(map(str, items)),
    "lines": lambda items: "\n".join(map(str, items)),
    "no brackets": lambda items: str(items)[1:-1],
    "postgres": lambda items: "{" + ",".join(map(str, items)) + "}",
    "numpy": lambda items: str(np.array(items)),
    "numpy repr": lambda items: repr(np.array(items, object)),
    "numpy scalars": lambda items: str(list(np.array(items))),
    "tensor": lambda items: f"tensor({items}, device='cuda:0')",
    "r": lambda items: f"c({json.dumps(items)[1:-1]})",
    "scala": lambda items: f"WrappedArray({', '.join(map(str, items))})",
    "pairs": lambda items: str(add_scores(items)),
    "numpy pairs": lambda items: str([(item, np.float32(score)) for item, score in add_scores(np.array(items))]),
    "json pairs": lambda items: json.dumps(add_scores(items)),
    "dicts": lambda items: str([{"score": score, "item_id": item} for item, score in add_scores(items)]),
    "numpy dicts": lambda items: str(np.array([{"movieId": item, "why": None} for item in items])),
    "shuffled dicts": lambda items: str([{"id": item, "rank": rank} for rank, item in enumerate(items)][::-1]),
    "scores by item": lambda items: str(dict(add_scores(items)[::-1])),
    "spark rows": lambda items: (
        f"[{', '.join(f'Row(item={item!r}, rating={score})' for item, score in add_scores(items))}]"
    ),
    "spark structs": lambda items: f"[{', '.join(f'{{{item}, {score}}}' for item, score in add_scores(items))}]",
    "python 2": lambda items: "[" + ", ".join(f"u'{item}'" for item in items) + "]",
    "ids and scores": lambda items: str((items, [score for _, score in add_scores(items)])),
    "rows of a query": lambda items: str([(item,) for item in items]),
}
# These need the mapping `items=items[][0]`, because the score could be part of the id.
SCORED_CELL_FORMATTERS = {
    "java": lambda items: ";".join(f"{item}={score}" for item, score in add_scores(items)),
    "mahout": lambda items: f"[{','.join(f'{item}:{score}' for item, score in add_scores(items))}]",
}


# An encoder converts a log, which has (user id, timestamp, item ids) for each list, to the content of a file.
def make_cell_encoder(format_cell, **dialect):
    """Returns an encoder for a CSV file with one row per list."""
    header = ["user_id", "timestamp", "items"]
    return lambda log: encode_csv(
        header, [(user, timestamp, format_cell(items)) for user, timestamp, items in log], **dialect
    )


def make_row_encoder(column_name, compute_value, interval_ms=0, reorder_rows=list):
    """Returns an encoder for a CSV file with one row per item. `compute_value` maps its index to the extra column."""

    def encode(log):
        rows = [
            (user, timestamp + interval_ms * index, item, compute_value(index))
            for user, timestamp, items in log
            for index, item in enumerate(items)
        ]
        return encode_csv(["user_id", "timestamp", "item_id", column_name], reorder_rows(rows))

    return encode


def make_wide_encoder(padding):
    """Returns an encoder for a CSV file with one column per rank."""
    header = ["user_id", "timestamp", *(f"rec_{rank}" for rank in range(1, MAX_LIST_LENGTH + 1))]
    return lambda log: encode_csv(
        header,
        [[user, timestamp, *items, *[padding] * (MAX_LIST_LENGTH - len(items))] for user, timestamp, items in log],
    )


def make_parquet_encoder(column_name, format_cell):
    return lambda log: encode_parquet(
        [{"user_id": user, "timestamp": timestamp, column_name: format_cell(items)} for user, timestamp, items in log]
    )


def encode_single_cell(cell):
    """Returns a CSV file with one list, whose `items` column is `cell`."""
    return make_cell_encoder(str)([("u", START_MS, cell)])


FILE_ENCODERS = {name: make_cell_encoder(format_cell) for name, format_cell in CELL_FORMATTERS.items()} | {
    "tsv of json": make_cell_encoder(json.dumps, delimiter="\t"),
    "semicolons": make_cell_encoder(str, delimiter=";"),
    "padded": make_cell_encoder(lambda items: str([*items, -1, -1])),
    "ranks": make_row_encoder("rnk", lambda index: index + 1, reorder_rows=reversed),
    "predictions": make_row_encoder("prediction", lambda index: 0.5 - index, reorder_rows=reversed),
    "ranks, a timestamp per row": make_row_encoder("position", lambda index: index, interval_ms=300),
    "no ranks, a timestamp per row": make_row_encoder("note", lambda _: "", interval_ms=1),
    "wide": make_wide_encoder(""),
    "wide and padded": make_wide_encoder(-1),
    "parquet": make_parquet_encoder("items", list),
    "parquet, grouped": make_parquet_encoder("item_id", list),
    "parquet structs": make_parquet_encoder(
        "recommendations", lambda items: [{"item": item, "rating": score} for item, score in add_scores(items)]
    ),
    "parquet text": make_parquet_encoder("items", lambda items: str(add_scores(items))),
}


ID_STRATEGIES = st.sampled_from([st.integers(0, 10**18), st.from_regex(r"[A-Z][a-z]?\d{1,3}|00\d", fullmatch=True)])
ITEM_LISTS = ID_STRATEGIES.flatmap(
    lambda ids: st.lists(st.lists(ids, min_size=1, max_size=MAX_LIST_LENGTH, unique=True), min_size=1, max_size=4)
)


def make_log(item_lists):
    return [(f"u{index % 2}", START_MS + 60_000 * (index + 1), items) for index, items in enumerate(item_lists)]


@given(ITEM_LISTS)
@settings(max_examples=25, deadline=None, derandomize=True)
@pytest.mark.slow
def test_every_file_layout_yields_the_same_lists(read_lists, item_lists):
    expected = [(user, list(map(str, items)), timestamp) for user, timestamp, items in make_log(item_lists)]
    for name, encode in FILE_ENCODERS.items():
        decoded = read_lists(encode(make_log(item_lists)))
        actual = sorted((row[:3] for row in get_list_tuples(decoded)), key=lambda row: row[2])
        assert (name, actual, decoded.rejections) == (name, expected, [])
    for name, format_cell in SCORED_CELL_FORMATTERS.items():
        decoded = read_lists(make_cell_encoder(format_cell)(make_log(item_lists)), list_fields="items=items[][0]")
        assert (name, [row[:3] for row in get_list_tuples(decoded)], decoded.rejections) == (name, expected, [])


@given(st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=5, unique=True), min_size=2, max_size=4))
@settings(max_examples=2, deadline=None, derandomize=True)
@pytest.mark.slow
def test_every_file_layout_yields_the_same_scores(tmp_path_factory, item_lists):
    directory = tmp_path_factory.mktemp("scores")
    log = make_log([*item_lists, [3, 1, 2]])
    clicks = [
        {"user_id": f"u{index % 3}", "item_id": index % 7, "timestamp": START_MS + 25_000 * index}
        for index in range(15)
    ]
    write_json_lines(directory / "clicks", clicks)
    replay_settings = Settings.parse(enabled_metrics="novelty,cold_item_share,precision,reciprocal_rank")

    def compute_scores(content):
        (directory / "lists").write_bytes(content)
        replay_log(
            replay_settings, [str(directory / "clicks")], [str(directory / "lists")], {"--scores": directory / "scores"}
        )
        return read_json_lines(directory / "scores")

    native_json = "\n".join(
        json.dumps(make_recommendation(user_id=user, timestamp=timestamp, items=items))
        for user, timestamp, items in log
    )
    expected = compute_scores(native_json.encode())
    assert len(expected) == len(log)
    for name, encode in FILE_ENCODERS.items():
        assert (name, compute_scores(encode(log))) == (name, expected)


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("[40. 30.]", ["40", "30"]),
        ("[40.0, nan, None, 30.0]", ["40", "30"]),
        ("[[40.   0.9]\n [30.   0.8]]", ["40", "30"]),
        ("(40, 0.9), (30, 0.8)", ["40", "30"]),
        ("[b'007', b'caf\\xc3\\xa9']", ["007", "café"]),
        ("[Toy Story, Ocean's Eleven]", ["Toy Story", "Ocean's Eleven"]),
        ("['Up (2009)' 'Jaws, 2']", ["Up (2009)", "Jaws, 2"]),
        ("(500) Days of Summer|Up (2009)", ["(500) Days of Summer", "Up (2009)"]),
        ("[REC]|[REC] 2", ["[REC]", "[REC] 2"]),
        ("'Til Death|Heat", ["'Til Death", "Heat"]),
        ("[urn:a:1, urn:a:2]", ["urn:a:1", "urn:a:2"]),
        ("item-0 item-1", ["item-0", "item-1"]),
        ("set()", []),
        ("tensor([[40, 30, 20]])", ["40", "30", "20"]),
        ("[sku=12, sku=13]", ["sku=12", "sku=13"]),
        ("[YWJj=, ZGVm=]", ["YWJj=", "ZGVm="]),
        ("[Toy Story (1995), Heat (1995)]", ["Toy Story (1995)", "Heat (1995)"]),
        ("[(40, 5), (20, 4), (30, 1)]", ["40", "20", "30"]),
        ("12:7|13:9|14:2", ["12:7", "13:9", "14:2"]),
        ("I <3 NY|a=b|AC/DC", ["I <3 NY", "a=b", "AC/DC"]),
    ],
)
def test_a_cell_is_parsed_into_item_ids(read_lists, cell, items):
    assert get_item_lists(read_lists(encode_single_cell(cell))) == [items]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (str(np.arange(2000)), "shortened with ..."),
        ("[40, 30, 2", "truncated"),
        ("['a', 'b]", "never closed"),
        ("[" * 5000, "truncated"),
        ("0    40\n1    30\nName: item, dtype: int64", "printed Series"),
        ("[4.e+07 3.e+01]", "lost digits"),
        ("[(0.9, 40), (0.8, 30)]", "not (id, score) pairs"),
        ("[(1, 40), (2, 30), (3, 20)]", "either may be the id"),
        ("[(5, 40), (4, 20), (1, 30)]", "either may be the id"),
        ("{'40': 1, '30': 2, '20': 3}", "either may be the id"),
        ("40:5 30:4", "a colon and a number"),
        ("<tf.Tensor: shape=(2,), dtype=int32, numpy=array([40, 30], dtype=int32)>", "cannot be parsed"),
        ("[<Item: 40>, <Item: 30>]", "cannot be parsed"),
        ("<generator object top at 0x7f>", "cannot be parsed"),
        ("defaultdict(<class 'float'>, {40: 0.9, 30: 0.8})", "cannot be parsed"),
        ("[40, 30, … 20]", "cannot be parsed"),
        ('"[40, 30]"', "cannot be parsed"),
        ("40 > 30", "cannot be parsed"),
        ("   item  score\n0    40    0.9\n1    30    0.8", "printed Series or frame"),
        ("[{'doc': 40, 'score': 0.9}]", "fields doc, score"),
        ("N40-0 N30-1", "ends in -0 or -1"),
        ("{sku=12,sku=13}", "duplicate key"),
        ("{YWJj=,ZGVm=}", "missing value"),
    ],
    ids=range(23),
)
def test_an_ambiguous_or_malformed_cell_is_rejected(read_lists, cell, cause):
    decoded = read_lists(encode_single_cell(cell))
    assert (len(decoded.lists), cause in decoded.rejections[0].cause) == (0, True)


def test_padding_is_removed_from_kafka_messages():
    messages = [make_recommendation(items=[7, 0, -1, "-10"])]
    assert get_item_lists(decode_as_records(messages, LIST_STREAM)) == [["7", "0", "-10"]]
    assert get_item_lists(decode_as_records(messages, LIST_STREAM, padding="none")) == [["7", "0", "-1", "-10"]]
    assert get_item_lists(decode_as_records(messages, LIST_STREAM, padding="0")) == [["7", "-1", "-10"]]
    assert get_item_lists(decode_as_records(messages, LIST_STREAM, null_values="0")) == [["7", "-10"]]


@pytest.mark.parametrize(
    ("fragments", "expected_lists"),
    [
        ("a1 b2 c1 d2 e3", ["ab", "cde"]),
        ("a1 b2 a1 c2", ["ab", "ac"]),
        ("a1 b2 a1 b2", ["aabb"]),  # The list was sent twice, and the engine drops duplicate items.
        ("a1 b1 c3", ["abc"]),
        ("a1 c3 b1", ["abc"]),
        ("b2 a1+ c3+", ["abc"]),
        ("a1 b2+ a1+ b2+", ["ab", "ab"]),
        ("a1 b2+ c3+ d1 e2+", ["abc", "de"]),
    ],
)
def test_fragments_are_grouped_into_lists_by_rank_and_timestamp(fragments, expected_lists):
    """A fragment is an item id and its rank. With a `+`, its timestamp is 1 ms after the previous fragment's."""
    timestamps = START_MS + np.cumsum([fragment.endswith("+") for fragment in fragments.split()])
    messages = [
        {"user_id": "u", "item_id": fragment[0], "rank": int(fragment[1]), "timestamp": timestamp}
        for fragment, timestamp in zip(fragments.split(), timestamps.tolist(), strict=True)
    ]
    decoded = decode_as_records(messages, LIST_STREAM)
    assert (
        list(map("".join, get_item_lists(decoded._replace(lists=assemble_all_lists(decoded.lists))))) == expected_lists
    )


def test_rows_without_a_rank_or_a_user_form_one_list_only_if_their_timestamps_are_close(read_lists):
    assert get_item_lists(
        read_lists(f"user_id,item_id,timestamp\nu,a,{START_MS}\nu,b,{START_MS + 2}\nu,c,{START_MS + 900}")
    ) == [
        ["a", "b"],
        ["c"],
    ]
    content = f"item_id,rank,timestamp\na,1,{START_MS}\nb,2,{START_MS + 2}\nc,3,{START_MS + 900}"
    assert get_item_lists(read_lists(content, list_fields="user_id=none")) == [["a", "b"], ["c"]]


def test_an_algorithm_column_is_read_as_the_model_label(read_lists):
    rows = [
        (name, "u", item, rank, START_MS)
        for rank in (1, 2)
        for name, item in (("als", f"a{rank}"), ("pop", f"p{rank}"))
    ]
    lists = get_list_tuples(read_lists(encode_csv(["Algorithm", "user", "item", "rank", "timestamp"], rows)))
    assert [(row[1], row[4]) for row in lists] == [(["a1", "a2"], "als/unknown"), (["p1", "p2"], "pop/unknown")]


def test_unmapped_columns_that_affect_no_list_are_ignored(read_lists):
    rows = [
        ("u", "a", 1, "x", 9.5, START_MS),
        ("u", "b", 2, "x", 3.5, START_MS),
        ("u", "c", 2, "y", 7.5, START_MS),
        ("u", "d", 4, "y", 1, START_MS),
    ]
    assert get_item_lists(read_lists(encode_csv(["user", "item", "rank", "brand", "price", "timestamp"], rows))) == [
        list("abcd")
    ]
    rows = [
        ("u", item, distance, clicked, START_MS)
        for item, distance, clicked in zip("abc", (1.5, 2.5, 4), (0, 1, 0), strict=True)
    ]
    assert get_item_lists(read_lists(encode_csv(["user", "item", "distance", "clicked", "timestamp"], rows))) == [
        list("abc")
    ]


def test_a_file_whose_ranks_are_all_duplicated_raises(read_lists):
    content = encode_csv(
        ["user", "item", "rank", "timestamp"], [("u", item, index // 2, START_MS) for index, item in enumerate("abcd")]
    )
    with pytest.raises(StreamerError, match="most ranks occur more than once"):
        read_lists(content)
    assert get_item_lists(read_lists(content, list_fields="rank=none")) == [list("abcd")]


def test_a_score_that_determines_the_order_must_be_a_number(read_lists):
    header = ["user", "timestamp", "item", "score"]
    assert get_item_lists(
        read_lists(encode_csv(header, [("u", START_MS, "a", "9%"), ("u", START_MS, "b", "0.5")]))
    ) == [["b", "a"]]
    assert "score is not" in read_lists(encode_csv(header, [("u", START_MS, "a", "tensor(0.9)")])).rejections[0].cause


def test_a_score_matrix_is_not_read_as_one_column_per_rank(read_lists):
    with pytest.raises(StreamerError, match="instead of items"):
        read_lists(encode_csv(["user", "timestamp", "0", "1"], [("u", START_MS, 0.1, 0.9)]))


def test_grouped_ranks_and_labels_stay_aligned_with_their_items(read_lists):
    assert get_item_lists(
        read_lists(encode_csv(["user", "timestamp", "item", "rank"], [("u", START_MS, [30, 40], [2, 1])]))
    ) == [["40", "30"]]
    items = [{"id": 30, "rank": 2, "source": "b"}, {"id": 40, "rank": 1, "source": "a"}]
    for encode in (make_cell_encoder(str), make_parquet_encoder("items", list)):
        decoded = read_lists(encode([("u", START_MS, items)]), item_labels="source")
        assert get_item_lists(decoded) == [["40", "30"]]
        assert decoded.lists.item_labels.values.tolist() == ["source=a", "source=b"]


def test_a_missing_list_or_label_falls_back_to_the_next_column(read_lists):
    content = encode_csv(["user", "timestamp", "a", "b", "region", "zone"], [("u", START_MS, "NA", "1|2", "NA", "NA")])
    [(_, item_ids, _, _, labels)] = get_list_tuples(
        read_lists(content, list_fields="items=a|b,model=region|b,surface=zone")
    )
    assert (item_ids, labels) == (["1", "2"], "1|2/NA")


@pytest.mark.parametrize("other_cell", ["0|3", "3|3"])
def test_a_duplicate_item_is_not_treated_as_padding(read_lists, other_cell):
    assert len(read_lists(make_cell_encoder(str)([("u", START_MS, "1|0|0"), ("v", START_MS, other_cell)])).lists) == 2


def test_ids_and_scores_in_spreadsheet_number_format_are_parsed(read_lists):
    rows = [
        ("u", START_MS, "1,050", "\N{MINUS SIGN}2"),
        ("u", START_MS, "12\N{NO-BREAK SPACE}345", "-1"),
        ("u", START_MS, "7", "-3"),
    ]
    assert get_item_lists(read_lists(encode_csv(["user", "timestamp", "item", "score"], rows))) == [
        ["12345", "1050", "7"]
    ]
