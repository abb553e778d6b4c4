"""`score` accepts the output formats of recommender libraries, and its errors suggest Python keyword arguments."""

import re
import warnings
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest

import streamer

# User 1 then clicks item 30, and user 2 clicks no listed item. Items 40 and 50 are cold.
ITEMS_BY_USER = {1: [40, 30, 20], 2: [10, 50, 40]}
TRAIN = pd.DataFrame({"user_id": [1, 2, 2, 4, *range(5, 30)], "item_id": [10, 10, 20, 30, *[10] * 25]})
TEST = pd.DataFrame({"user_id": [1, 2], "item_id": [30, 60]})
SERVED_AT = "2026-01-16 12:00"
TIMESTAMPED_LOG = pd.concat([TRAIN.assign(timestamp="2026-01-16 03:00"), TEST.assign(timestamp="2026-01-16 12:02")])
METRICS = ["cold_item_share", "precision", "reciprocal_rank"]
EXPECTED_SCORES = {"1": [1 / 3, 1 / 3, 1 / 2], "2": [2 / 3, 0, 0]}
ITEM_MATRIX = np.array(list(ITEMS_BY_USER.values()))
SCORE_MATRIX = np.array([[0.9, 0.8, 0.7]] * 2)
PADDED_MATRIX = np.pad(ITEM_MATRIX, [(0, 0), (0, 2)], constant_values=-1)
LONG_FRAME = pd.DataFrame(
    [(user, item) for user, items in ITEMS_BY_USER.items() for item in items], columns=["user_id", "item_id"]
)
Prediction = namedtuple("Prediction", "uid iid est")
ScoredItem = make_dataclass("ScoredItem", ["score", "item_id"])


def make_list_dict(convert_items):
    return {user: convert_items(items) for user, items in ITEMS_BY_USER.items()}


def make_list_frame(convert_items):
    return pd.DataFrame({"user_id": list(ITEMS_BY_USER), "items": list(make_list_dict(convert_items).values())})


def zip_with_scores(items):
    return list(zip(items, (0.9, 0.8, 0.7), strict=True))


def score_by_user(*inputs, **keywords):
    """Returns the values of METRICS by user id. An InputWarning is raised as an error."""
    with warnings.catch_warnings(action="error", category=streamer.InputWarning):
        result = streamer.score(*inputs, enabled_metrics=METRICS, **keywords)
    if isinstance(result, pd.DataFrame):
        result = result.to_dict("list")
    rows = result if isinstance(result, list) else pl.DataFrame(result).to_dicts()
    return {row["user_id"]: [row[name] for name in METRICS] for row in rows}


LISTS_BY_FORMAT = {
    "dict": ITEMS_BY_USER,
    "dict of arrays": make_list_dict(np.array),
    "dict of pairs": make_list_dict(zip_with_scores),
    "dict of scores by item": make_list_dict(lambda items: dict(zip_with_scores(items)[::-1])),
    "dict of Series of scores": make_list_dict(lambda items: pd.Series(dict(zip_with_scores(items)))),
    "dict of frames": make_list_dict(lambda items: pd.DataFrame({"item_id": items[::-1], "rank": [3, 2, 1]})),
    "dict of named tuples": make_list_dict(lambda items: [Prediction(0, *pair) for pair in zip_with_scores(items)]),
    "dict of ids and scores": make_list_dict(lambda items: (np.array(items), SCORE_MATRIX[0])),
    "dict of dataclasses": make_list_dict(
        lambda items: [ScoredItem(score, item) for item, score in zip_with_scores(items)]
    ),
    "dict of counts": make_list_dict(lambda items: pd.Series([9, 8, 7], pd.Index(items, name="item_id"))),
    "dict of floats as text": {f"{user}.0": [f"{item}.0" for item in items] for user, items in ITEMS_BY_USER.items()},
    "dict of text": make_list_dict(lambda items: " ".join(map(str, items))),
    "a dict's items": ITEMS_BY_USER.items(),
    "dicts with alias names": [{"user": user, "recs": items} for user, items in ITEMS_BY_USER.items()],
    "a dict for each item": LONG_FRAME.to_dict("records"),
    "named tuples": [
        Prediction(user, *pair) for user, items in ITEMS_BY_USER.items() for pair in zip_with_scores(items)[::-1]
    ],
    "a record array": LONG_FRAME.to_records(index=False),
    "mixed types": make_list_frame(lambda items: [items[0], f"{items[1]}.0", float(items[2])]),
    "dict of columns": LONG_FRAME.to_dict("list"),
    "dicts with pairs": [{"user_id": user, "items": zip_with_scores(items)} for user, items in ITEMS_BY_USER.items()],
    "Series": LONG_FRAME.groupby("user_id").item_id.agg(list),
    "Series of items": LONG_FRAME.set_index("user_id").item_id,
    "Series of scores": LONG_FRAME.assign(x=SCORE_MATRIX.ravel())
    .set_index(["user_id", "item_id"])
    .x.rename(None)[::-1],
    "grouped": LONG_FRAME.groupby("user_id").item_id.agg(list).reset_index(),
    "grouped by Polars": pl.DataFrame(LONG_FRAME.to_dict("list")).group_by("user_id").agg("item_id"),
    "pairs": make_list_frame(zip_with_scores),
    "pairs with text": make_list_frame(lambda items: zip_with_scores(list(map(str, items)))),
    "structs": make_list_frame(lambda items: [{"item_id": item, "rating": 1.0} for item in items]),
    "floats as text": make_list_frame(lambda items: str(list(map(float, items)))),
    "a column of floats as text": LONG_FRAME.astype(float).astype(str),
    "wide": pd.DataFrame(ITEM_MATRIX, pd.Index(ITEMS_BY_USER, name="user_id")),
    "with other columns": LONG_FRAME.assign(note=[{1}, *"abcde"], kind=pd.Categorical(["x"] * 6)),
}


@pytest.mark.parametrize("list_format", LISTS_BY_FORMAT)
@pytest.mark.slow
def test_supported_list_formats(list_format):
    assert (
        score_by_user(TIMESTAMPED_LOG, LISTS_BY_FORMAT[list_format], served_at=SERVED_AT)
        == score_by_user(TRAIN, LISTS_BY_FORMAT[list_format], test=TEST)
        == EXPECTED_SCORES
    )


@pytest.mark.parametrize(
    "matrix",
    [
        ITEM_MATRIX,
        ITEM_MATRIX.astype(float),
        ITEM_MATRIX.tolist(),
        (ITEM_MATRIX, SCORE_MATRIX),
        (SCORE_MATRIX, ITEM_MATRIX),
    ],
)
def test_item_matrix_with_users(matrix):
    assert score_by_user(TRAIN, matrix, users=np.array([1, 2]), test=TEST, fields={}) == EXPECTED_SCORES


def make_sparse_matrix(frame):
    """Returns a fake SciPy matrix that has only `tocoo`. Its last entry is an explicit zero."""
    entries = {"row": [*frame.user_id, 1], "col": [*frame.item_id, 40], "data": [*[1] * len(frame), 0]}
    return SimpleNamespace(
        tocoo=lambda: SimpleNamespace(**{name: np.array(values) for name, values in entries.items()})
    )


@pytest.mark.parametrize(
    "convert_frame",
    [
        make_sparse_matrix,
        lambda frame: frame.groupby("user_id").item_id.agg(set).to_dict(),
        lambda frame: frame.groupby("user_id").item_id.agg(list),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.assign(timestamp=np.arange(len(frame)) * 10**7 + 10**9),  # spans years; the sets overlap
    ],
    ids=range(5),
)
def test_supported_train_and_test_formats(convert_frame):
    assert score_by_user(convert_frame(TRAIN), ITEMS_BY_USER, test=convert_frame(TEST)) == EXPECTED_SCORES


def test_feedback_metrics_are_missing_without_timestamps_or_test_set():
    assert score_by_user(TRAIN.to_dict("records"), ITEMS_BY_USER) == {
        "1": [1 / 3, None, None],
        "2": [2 / 3, None, None],
    }


def test_explain_omits_the_same_values_as_score_without_timestamps_or_test_set():
    train = TRAIN.to_dict("records")
    lists = {1: ITEMS_BY_USER[1]}
    (score_row,) = streamer.score(train, lists)
    explanation = streamer.explain(train, lists)
    assert explanation.scores == pytest.approx({name: score_row[name] for name in explanation.scores})
    assert explanation.scores["precision"] is None
    assert [item.relevant for item in explanation.items] == [None] * 3
    assert {gain for item in explanation.items for gain in item.gains.values()} == {None}


def test_train_test_split_equals_timestamped_log():
    split_scores = streamer.score(TRAIN, LONG_FRAME, test=TEST)
    log_scores = streamer.score(TIMESTAMPED_LOG, LONG_FRAME, served_at=SERVED_AT, recent="1d")
    pd.testing.assert_frame_equal(split_scores.drop(columns="timestamp"), log_scores.drop(columns="timestamp"))
    assert streamer.explain(TRAIN, {1: ITEMS_BY_USER[1]}, test=TEST).items[1].relevant


def test_field_mapping_does_not_apply_to_a_dict_by_user():
    train, test = (frame.rename(columns={"user_id": "who"}) for frame in (TRAIN, TEST))
    assert score_by_user(train, ITEMS_BY_USER, test=test, fields={"user_id": "who"}) == EXPECTED_SCORES


@pytest.mark.parametrize(
    "matrix", [PADDED_MATRIX, PADDED_MATRIX.astype(np.uint32), np.ma.masked_equal(PADDED_MATRIX.clip(0), 0)]
)
def test_padding_is_dropped_with_a_warning(matrix):
    with pytest.warns(streamer.InputWarning, match="such as -1"):
        scores = streamer.score(TRAIN, matrix, users=[1, 2], test=TEST)
    assert scores[METRICS].to_numpy().tolist() == list(EXPECTED_SCORES.values())


@pytest.mark.parametrize(
    ("interactions", "lists", "keywords", "expected_message", "corrected_keywords"),
    [
        (TIMESTAMPED_LOG, LONG_FRAME, {}, "Pass served_at=", {"served_at": SERVED_AT}),
        (TIMESTAMPED_LOG, ITEM_MATRIX, {"served_at": SERVED_AT}, "pass users=", {"users": [1, 2]}),
        (TRAIN, LONG_FRAME.assign(timestamp=SERVED_AT), {}, "the test set as test=", {"test": TEST}),
        (TRAIN, LONG_FRAME.rename(columns={"user_id": "COLUMN"}), {"test": TEST}, "list_fields='user_id=COLUMN'", None),
        (
            TRAIN,
            LONG_FRAME.assign(y=[5, 4, 3, 9, 8, 7]).iloc[[1, 0, 2, 3, 4, 5]],
            {"test": TEST},
            "list_fields='score=y'",
            None,
        ),
        (
            TIMESTAMPED_LOG.replace("2026-01-16 03:00", "2025-01-16"),
            LONG_FRAME,
            {"served_at": SERVED_AT},
            "history='all'",
            None,
        ),
        (
            TIMESTAMPED_LOG.assign(timestamp=SERVED_AT),
            LONG_FRAME,
            {"served_at": SERVED_AT},
            "no interaction is earlier",
            {},
        ),
        (TRAIN, SCORE_MATRIX, {"users": [1, 2]}, "has scores, not item ids", {}),
        (TRAIN, ITEM_MATRIX, {"users": [1]}, "has 2 rows, but users has 1", {}),
        (TRAIN, make_list_dict(set), {}, "has no order", {}),
        (TRAIN, make_list_frame(set), {}, "has no order", {}),
        (TRAIN, make_list_dict(lambda items: pd.Series([9, 8, 7], items)), {}, "series.to_dict()", {}),
        (TRAIN, pd.DataFrame.from_dict(ITEMS_BY_USER, "index"), {"test": TEST}, "pass users=", {"users": [1, 2]}),
        (TRAIN, PADDED_MATRIX.clip(0), {"users": [1, 2], "test": TEST}, "padding='0'", {}),
        (TRAIN, ITEMS_BY_USER, {"test": {"u1": [30]}}, "no user of test has a list", {"test": {1: 30, 2: 60}}),
        (TRAIN.assign(timestamp=0), ITEMS_BY_USER, {"test": TEST}, "interaction_fields='timestamp=none'", None),
        (
            TIMESTAMPED_LOG.rename(columns={"timestamp": "COLUMN"}),
            ITEMS_BY_USER,
            {"served_at": SERVED_AT},
            "interaction_fields='timestamp=COLUMN'",
            None,
        ),
        (np.eye(3), ITEMS_BY_USER, {}, "a sparse matrix", {}),
    ],
    ids=range(18),
)
def test_error_suggests_the_keyword_that_fixes_it(interactions, lists, keywords, expected_message, corrected_keywords):
    """`corrected_keywords` must make the call succeed. If None, they are parsed from the message; if empty, skipped."""
    with pytest.raises(streamer.StreamerError, match=re.escape(expected_message)) as error:
        score_by_user(interactions, lists, **keywords)
    assert "--" not in str(error.value)
    if corrected_keywords is None:
        name, _, value = expected_message.partition("=")
        corrected_keywords = {name: value.strip("'")}
    if corrected_keywords:
        assert score_by_user(interactions, lists, **keywords | corrected_keywords) == EXPECTED_SCORES


@pytest.mark.parametrize(
    ("lists", "expected_message"),
    [
        ({user: ["010", "020"] for user in range(5, 30)}, "hardly any listed item"),
        ({f"u{user}": [10, 20] for user in range(5, 30)}, "hardly any list's user"),
        ([{"account": 1, "items": [10]}], "no list has a user"),
    ],
)
def test_mismatched_ids_give_a_warning(lists, expected_message):
    with pytest.warns(streamer.InputWarning, match=expected_message):
        streamer.score(TRAIN, lists)


def test_unmatched_request_ids_give_a_warning():
    lists = LONG_FRAME.assign(request_id=LONG_FRAME.user_id)
    clicks = TEST.assign(request_id="other")
    with pytest.warns(streamer.InputWarning, match="request_id=none"):
        streamer.score(TRAIN, lists, test=clicks)
    assert score_by_user(TRAIN, lists, test=clicks, interaction_fields="request_id=none") == EXPECTED_SCORES


def test_every_model_is_scored_against_the_full_test_set():
    lists = pd.concat([LONG_FRAME.assign(model=model) for model in ("a", "b")])
    assert streamer.score(TRAIN, lists, test=TEST).precision.tolist() == [1 / 3, 0] * 2


def test_mismatched_test_item_ids_give_a_warning():
    with pytest.warns(streamer.InputWarning, match="no item of test"):
        streamer.score(TRAIN, ITEMS_BY_USER, test={1: ["i30"]})


def test_fully_expired_history_gives_a_warning():
    with pytest.warns(streamer.InputWarning, match="history='all'"):
        streamer.score(TIMESTAMPED_LOG[:3], ITEMS_BY_USER, served_at="2026-06-01")
