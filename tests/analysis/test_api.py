"""The Python API: `score`, `explain` and `Evaluator`."""

import math
import random
import subprocess
import sys
import warnings
from datetime import UTC, datetime
from statistics import mean

import orjson
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import streamer
from streamer.settings.values import DAY_MS, MINUTE_MS
from tests import naive
from tests.offline.commands import assert_scores, load_expected_scores, read_json_lines

START_MS = 20_000 * DAY_MS
TABLE_CONSTRUCTORS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.Table.from_pylist, "dicts": list}
CATALOGUE = [{"item_id": item, "title": f"Item {item}", "tags": [item % 3, 3 + item % 4]} for item in range(10)]


def convert_to_rows(result):
    if isinstance(result, pd.DataFrame):
        result = pa.table(result.reset_index(drop=True))
    return result if isinstance(result, list) else pa.table(result).to_pylist()


def generate_log(seed):
    """Returns 60 interactions and 25 lists from two hours, in random order."""
    rng = random.Random(seed)

    def generate_event():
        return {"user_id": str(rng.randrange(8)), "timestamp": START_MS + MINUTE_MS * rng.randrange(120)}

    interactions = [generate_event() | {"item_id": str(int(rng.triangular(0, 12, 0)))} for _ in range(60)]
    lists = [
        generate_event() | {"items": [str(rng.randrange(14)) for _ in range(rng.randrange(7))], "request_id": f"r{row}"}
        for row in range(25)
    ]
    return interactions, lists


def read_movietweetings(data):
    return [
        read_json_lines(data / f"movietweetings/{stream}.jsonl.gz") for stream in ("interactions", "recommendations")
    ]


@pytest.mark.slow
def test_import_loads_no_heavy_dependencies():
    script = (
        "import sys, streamer; assert 'numpy' not in sys.modules; [getattr(streamer, n) for n in streamer.__all__];"
        "assert not {'faust', 'aiokafka', 'pandas', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("table_type", TABLE_CONSTRUCTORS)
def test_scores_equal_naive_reference_and_keep_input_type_and_order(table_type):
    interactions, lists = generate_log(1)
    result = streamer.score(
        TABLE_CONSTRUCTORS[table_type](interactions), TABLE_CONSTRUCTORS[table_type](lists), profile_size=3, top_k=4
    )
    assert type(result) is type(TABLE_CONSTRUCTORS[table_type](lists))
    for row, recommendation in zip(convert_to_rows(result), lists, strict=True):
        expected = naive.score_list(recommendation, interactions, naive.Config(profile_size=3, top_k=4), lists=lists)
        expected |= {name: recommendation[name] for name in ("request_id", "user_id", "timestamp")}
        expected |= {"model": "unknown", "surface": "unknown"}
        assert {name: value for name, value in row.items() if value is not None} == pytest.approx(expected, abs=1e-9)


def test_movietweetings_gives_expected_scores(data):
    expected = pd.DataFrame(load_expected_scores(data / "movietweetings"))
    interactions, lists = map(pd.DataFrame, read_movietweetings(data))
    scores = streamer.score(interactions, lists)
    pd.testing.assert_frame_equal(scores[expected.columns], expected, atol=1e-6, rtol=0)


def test_ranklens_gives_expected_scores(data):
    events = read_json_lines(data / "ranklens" / "events.jsonl.gz")
    assert_scores(streamer.score(events, events, format="metarank"), load_expected_scores(data / "ranklens"))


def test_long_format_with_integer_ids_and_no_timestamps():
    interactions = pd.DataFrame({"userId": [1, 2, 2], "movieId": [7, 7, 8], "datetime": pd.Timestamp("2024-01-01")})
    lists = pd.DataFrame({"user_id": [2, 1, 2, 1], "item_id": [7, 8, 8, 9], "rank": [2, 1, 1, 2]})
    scores = streamer.score(interactions.set_index("datetime"), lists, served_at=datetime(2024, 1, 2, tzinfo=UTC))
    expected = {"1": math.log(2), "2": math.log(2) / 2}
    assert dict(zip(scores["user_id"], scores["novelty"], strict=True)) == pytest.approx(expected)
    assert set(scores["timestamp"]) == {1_704_153_600_000}


def test_rejected_rows_are_reported_and_remaining_rows_keep_their_index():
    interactions, lists = generate_log(2)
    frame = pd.DataFrame(lists, index=range(100, 125)).assign(notes=[{1}, *"x" * 24])
    all_scores = streamer.score(interactions, frame)
    frame.loc[103, "timestamp"] = None
    with pytest.warns(streamer.InputWarning, match="1 of 25 rows of recommendations .* position 3") as caught_warnings:
        remaining_scores = streamer.score(interactions, frame)
    assert (caught_warnings[0].message.rows, caught_warnings[0].filename) == ([3], __file__)
    pd.testing.assert_frame_equal(remaining_scores, all_scores.drop(103))


def test_id_column_with_mixed_types():
    interactions, lists = generate_log(3)
    frame = pd.DataFrame(interactions).rename(columns={"item_id": "movieId"})
    frame["user_id"] = [int(user) if row % 2 else user for row, user in enumerate(frame["user_id"])]
    assert streamer.score(frame, lists) == streamer.score(interactions, lists)


@pytest.mark.parametrize("table_type", ["pandas", "polars", "arrow"])
def test_empty_frames(table_type):
    interactions, lists = (TABLE_CONSTRUCTORS[table_type](events) for events in generate_log(4))
    assert len(streamer.score(interactions, lists[:0])) == 0
    assert {row["novelty"] for row in convert_to_rows(streamer.score(interactions[:0], lists))} == {None}


@pytest.mark.parametrize(
    ("interactions", "settings", "expected_message"),
    [
        ([{"user_id": 1, "timestamp": START_MS}], {}, "1 of 1 rows of interactions were rejected: item_id is missing"),
        (pd.DataFrame({"user_id": [1], "item_id": [1]}), {}, "no column for timestamp"),
        ([], {"histroy": "1d"}, "did you mean history"),
        ([], {"catalogue_topic": "items"}, "pass catalogue"),
    ],
)
def test_invalid_input_raises_a_specific_error(interactions, settings, expected_message):
    with pytest.raises(streamer.StreamerError, match=expected_message):
        streamer.score(interactions, generate_log(1)[1], **settings)


def test_lazy_frame_and_file_name_raise_type_error():
    with pytest.raises(TypeError, match="collect"):
        streamer.score(pl.LazyFrame(generate_log(1)[0]), [])
    with pytest.raises(TypeError, match="not str"):
        streamer.score("ratings.csv", [])


@pytest.mark.parametrize("table_type", TABLE_CONSTRUCTORS)
@pytest.mark.slow
def test_catalogue_of_any_table_type_equals_catalogue_file(table_type, tmp_path):
    path = tmp_path / "items.json"
    path.write_bytes(orjson.dumps(CATALOGUE))
    expected = streamer.score(*generate_log(5), catalogue=path)
    assert any(row["miscalibration"] for row in expected)
    assert streamer.score(*generate_log(5), catalogue=TABLE_CONSTRUCTORS[table_type](CATALOGUE)) == expected


def test_incremental_evaluator_equals_score_function():
    interactions, lists = generate_log(6)
    evaluator = streamer.Evaluator(catalogue=CATALOGUE)
    rows = []
    for start_ms in range(START_MS, START_MS + 120 * MINUTE_MS, 7 * MINUTE_MS):
        end_ms = start_ms + 7 * MINUTE_MS
        for recommendation in lists:
            if start_ms <= recommendation["timestamp"] < end_ms:
                evaluator.add_recommendations(recommendation)
        evaluator.add_interactions(event for event in interactions if start_ms <= event["timestamp"] < end_ms)
        rows += evaluator.advance()
        evaluator.explain([1, 2, "never seen"], user_id=3)
    assert 0 < len(rows) < len(lists)
    rows += evaluator.finish()
    expected = streamer.score(interactions, lists, catalogue=CATALOGUE)
    assert sorted(rows, key=lambda row: int(row["request_id"][1:])) == [pytest.approx(row) for row in expected]
    [total] = evaluator.metrics()
    [last_day] = evaluator.metrics("24h")
    assert total["lists"] == last_day["lists"] == 25
    assert total["novelty"] == pytest.approx(mean(row["novelty"] for row in expected if row["novelty"] is not None))
    assert last_day["serendipity"] == pytest.approx(total["serendipity"])
    assert 0 < last_day["coverage"] <= 1


def test_evaluator_counts_and_reports_late_and_rejected_events():
    evaluator = streamer.Evaluator()
    assert (evaluator.finish(), evaluator.metrics(), evaluator.clock) == ([], [], None)
    evaluator.add_interactions({"user_id": 1, "item_id": 1, "timestamp": START_MS})
    with pytest.raises(streamer.StreamerError, match="call advance"):
        evaluator.metrics()
    evaluator.advance(datetime.fromtimestamp(START_MS / 1000 + 60, UTC))
    assert evaluator.clock == START_MS + MINUTE_MS
    with pytest.warns(streamer.InputWarning, match="1 recommendations came behind the watermark and are scored"):
        evaluator.add_recommendations(
            [{"items": [1], "timestamp": timestamp} for timestamp in (START_MS, START_MS + MINUTE_MS)]
        )
    with pytest.warns(streamer.InputWarning) as caught_warnings:
        evaluator.add_interactions([{"user_id": 2, "item_id": 2, "timestamp": START_MS}, {"user_id": 2}])
    assert len(caught_warnings) == 2
    assert [row["novelty"] for row in evaluator.finish()] == [0, pytest.approx(math.log(2))]
    assert evaluator.late == {"interactions": 1, "recommendations": 1}
    assert evaluator.rejected == {("interactions", "missing_field"): 1}


def test_invalid_batch_is_not_added_when_warnings_are_errors():
    evaluator = streamer.Evaluator()
    with warnings.catch_warnings(action="error"), pytest.raises(streamer.InputWarning):
        evaluator.add_interactions([*generate_log(1)[0], {}])
    evaluator.finish()
    assert evaluator.report().interactions == 0


@pytest.mark.parametrize("settings", [{"top_k": 4, "profile_size": 3}, {"top_k": 1}, {"enabled_metrics": "novelty"}])
@pytest.mark.slow
def test_explanation_item_values_aggregate_to_list_scores(settings):
    interactions, lists = generate_log(7)
    for row in streamer.score(interactions, lists, catalogue=CATALOGUE, **settings):
        explanation = streamer.explain(interactions, lists, row["request_id"], catalogue=CATALOGUE, **settings)
        identifiers = {name: getattr(explanation, name) for name in ("request_id", "user_id", "timestamp")}
        assert explanation.scores | explanation.labels | identifiers == pytest.approx(row)
        for name in explanation.items[0].values if explanation.items else ():
            values = [item.values[name] for item in explanation.items if item.values[name] is not None]
            assert (mean(values) if values else None) == pytest.approx(row[name])
        for name in explanation.items[0].gains if explanation.items else ():
            gains = [item.gains[name] for item in explanation.items]
            assert (None if None in gains else sum(gains)) == pytest.approx(row[name])
        assert len(str(explanation).splitlines()) == len(explanation.items) + 2


def test_explanation_identifies_nearest_and_relevant_items():
    interactions, lists = generate_log(8)
    nearest_count = 0
    relevant_count = 0
    tags = {str(item["item_id"]): set(item["tags"]) for item in CATALOGUE}
    for recommendation in lists:
        explanation = streamer.explain(interactions, recommendation, catalogue=CATALOGUE, profile_size=3)
        seen_by_user = naive.compute_seen_items(recommendation["timestamp"], interactions, math.inf)
        last_seen_by_item = seen_by_user.get(recommendation["user_id"], {})
        assert set(explanation.profile) == naive.compute_profile(last_seen_by_item, 3)
        for item in explanation.items:
            assert item.popularity == naive.compute_popularity(seen_by_user)[item.item]
            assert item.last_seen == last_seen_by_item.get(item.item)
            clicks = [event for event in interactions if event["item_id"] == item.item]
            assert item.relevant == any(
                naive.credits_list(click, recommendation, interactions, 10 * MINUTE_MS) for click in clicks
            )
            assert (item.nearest is None) == (item.values["distance_min"] in (None, 1))
            relevant_count += item.relevant
            if item.nearest not in (None, item.item):
                pair_scores = naive.score_list(
                    recommendation | {"items": [item.item, item.nearest]}, interactions, naive.Config(profile_size=3)
                )
                assert item.nearest in explanation.profile
                assert pair_scores["diversity"] == pytest.approx(item.values["distance_min"])
                nearest_count += 1
            if item.nearest_by_content:
                shared_tag_count = len(tags[item.item] & tags[item.nearest_by_content])
                assert 1 - shared_tag_count / 2 == pytest.approx(item.values["content_distance_min"])
    assert nearest_count > 5
    assert relevant_count > 0


def test_explain_requires_exactly_one_list():
    with pytest.raises(streamer.StreamerError, match="holds 25 lists: name one"):
        streamer.explain(*generate_log(1))
    with pytest.raises(streamer.StreamerError, match="holds 0 lists with the request_id 'r99'"):
        streamer.explain(*generate_log(1), "r99")


def test_evaluator_compares_models_on_real_traffic(data):
    """Each model is split in two by user id. The two halves must not differ significantly, and the models must."""
    interactions, lists = read_movietweetings(data)
    evaluator = streamer.Evaluator(control="popular 0", enabled_metrics="novelty,hit_rate,unexpectedness")
    evaluator.add_interactions(interactions)
    evaluator.add_recommendations(row | {"model": f"{row['model']} {int(row['user_id']) % 2}"} for row in lists)
    evaluator.finish()
    differences = {
        (difference.labels["model"], difference.metric): difference for difference in evaluator.differences()
    }
    means = {row["model"]: row["novelty"] for row in evaluator.metrics()}
    for metric in ("novelty", "hit_rate", "unexpectedness"):
        assert differences["popular 1", metric].low < 0 < differences["popular 1", metric].high
    model_difference = differences["item-knn 1", "novelty"]
    assert 0 < model_difference.low < means["item-knn 1"] - means["popular 0"] < model_difference.high


@pytest.mark.slow
def test_evaluator_metrics_and_alerts_are_independent_of_report_frequency():
    settings = {"labels": "model", "outcomes": "click=click:1h", "item_labels": "source", "drift_floor": "novelty=9"}
    rng = random.Random(0)
    polled = streamer.Evaluator(**settings)
    unpolled = streamer.Evaluator(**settings)
    for start_ms in range(START_MS, START_MS + 130 * MINUTE_MS, MINUTE_MS):
        events = [{"user_id": rng.randrange(900), "timestamp": start_ms + rng.randrange(MINUTE_MS)} for _ in range(24)]
        interactions = [event | {"item_id": rng.randrange(30), "event": "click"} for event in events[:12]]
        lists = [event | {"items": rng.sample(range(30), 3), "model": "m", "source": "s"} for event in events[12:]]
        for evaluator in (polled, unpolled):
            evaluator.add_interactions(interactions)
            evaluator.add_recommendations(lists)
            evaluator.advance(start_ms + MINUTE_MS)
        polled.report()
    expected_alerts = [(alert.time, alert.state) for alert in polled.alerts]
    assert [(alert.time, alert.state) for alert in unpolled.alerts] == expected_alerts
    assert unpolled.alerts
    for window in (None, "5m", "24h"):
        assert unpolled.metrics(window) == [pytest.approx(row) for row in polled.metrics(window)]
    assert unpolled.report().segments[0].outcomes == polled.report().segments[0].outcomes
    assert [group.items for group in unpolled.report().groups] == [130 * 36] * 2
