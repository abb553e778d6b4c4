"""Custom metrics and state columns, through the Python API, the command line and the worker's pipeline."""

import logging
import random
import re
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streamer
from streamer.errors import StreamerError
from streamer.model.metric_samples import is_reserved_series_name
from streamer.web.exposition import render_exposition
from tests import naive
from tests.driver import (
    DAY_MS,
    HOUR_MS,
    MINUTE_MS,
    START_MS,
    Driver,
    evaluate_log,
    make_interaction,
    make_recommendation,
)
from tests.engine.test_against_naive import make_random_log, make_random_settings, send_out_of_order, split_log
from tests.engine.test_time import advance_streams
from tests.offline import commands
from tests.worker.process import parse_scrape

DOCS_PAGE = (Path(__file__).parents[2] / "docs" / "custom-metrics.md").read_text(encoding="utf-8")
EVENTS = [
    make_interaction("u", "a", 0),
    make_interaction("v", "a", 1),
    make_interaction("w", "a", 2),
    make_interaction("v", "b", HOUR_MS),
    make_recommendation("u", "abc", 2 * HOUR_MS, request_id="r"),
    make_interaction("u", "b", 2 * HOUR_MS + 1),
]


@pytest.fixture
def write_module(tmp_path):
    """A function that writes `code` to a module, after two lines of imports, and returns its path."""

    def write_code(code):
        path = tmp_path / "custom.py"
        path.write_text(f"import numpy as np\nimport streamer\n{code}")
        return str(path)

    return write_code


@pytest.fixture
def example_module(write_module):
    """The path of a module with the Python examples of the documentation page that need no catalogue."""
    return write_module("\n".join(re.findall(r"```python\n(?!# stock_metrics)(.*?)```", DOCS_PAGE, re.DOTALL)))


def score_list(*metrics, **settings):
    """Returns the scores of the only list in EVENTS."""
    lists, interactions = split_log(EVENTS)
    [row] = streamer.score(interactions, lists, metric_modules=metrics, **settings)
    return row


def test_documented_examples(example_module):
    row = score_list(example_module)
    assert row["rare_top_share"] == pytest.approx(1 / 3)
    assert row["surprisal_spread"] == pytest.approx(statistics.pstdev([0, np.log(3), np.log(3)]))
    assert row["idle_hours"] == pytest.approx((2 - 2 / HOUR_MS + 1) / 2)


def test_replay_outputs_scores_series_intervals_and_summary(example_module, tmp_path):
    paths = [
        commands.write_json_lines(tmp_path / str(index), events)
        for index, events in enumerate(commands.make_small_log(600))
    ]
    output = commands.run_cli(
        *("replay", "--interactions", paths[0], "--recommendations", paths[1], "--metric-modules", example_module),
        *("--control", "als", "--scores", tmp_path / "scores.jsonl", "--metrics", tmp_path / "metrics"),
    )
    values = [row["rare_top_share"] for row in commands.read_json_lines(tmp_path / "scores.jsonl")]
    scrape = parse_scrape((tmp_path / "metrics").read_text())
    assert scrape.sum_series("list_rare_top_share_sum") == pytest.approx(sum(values)) != 0
    assert scrape.sum_series("rare_top_share", window="24h") > 0
    assert scrape.sum_series("difference_low", metric="rare_top_share") < 0
    assert (scrape.sum_series("own_metric_info"), scrape.sum_series("metric_errors_total")) == (3, 0)
    assert output.count("rare_top_share") == 2


def test_module_is_imported_by_name_from_the_working_directory(example_module, monkeypatch):
    Path(example_module).rename(Path(example_module).with_name("metrics_of_this_test.py"))
    monkeypatch.chdir(Path(example_module).parent)
    assert score_list("metrics_of_this_test")["rare_top_share"] == pytest.approx(1 / 3)


def get_relevant(items):
    """Reads the fact by its name in a helper function, where dependency detection must also find it."""
    return getattr(items, "relevant")  # noqa: B009


@streamer.metric(reduce="sum")
def revenue(items):
    return np.where(get_relevant(items), items.price * items.popularity, np.nan)


@streamer.metric(unit="share")
def house_brand_share(items):
    return (items["Brand name"] == "ours") | np.isin(items.item_id, ["c"])


def test_metrics_read_feedback_and_catalogue_and_appear_in_explain(tmp_path):
    path = tmp_path / "items.csv"
    path.write_text("item_id,Price,Brand name\na,2,ours\nb,3.5,\n")
    row = score_list(revenue, house_brand_share, catalogue=path)
    assert (row["revenue"], row["house_brand_share"]) == (3.5, 2 / 3)  # The click on b came after the list.
    lists, interactions = split_log(EVENTS)
    items = [{"item_id": "a", "price": 2, "Brand name": "ours"}, {"item_id": "b", "price": 3.5}]
    explanation = streamer.explain(interactions, lists, catalogue=items, metric_modules=[revenue, house_brand_share])
    assert [(item.values["house_brand_share"], item.gains["revenue"]) for item in explanation.items] == [
        (1, 0),
        (0, 3.5),
        (1, 0),
    ]
    assert "house_brand_share" in str(explanation)


@pytest.mark.parametrize(("reduce", "expected"), [("mean", 2.5), ("sum", 5), ("min", 2), ("max", 3)])
def test_reductions_skip_nan(reduce, expected):
    @streamer.metric(reduce=reduce)
    def unseen_rank(items):
        return np.where(items.seen, np.nan, items.rank)

    assert score_list(unseen_rank)["unseen_rank"] == expected


def test_metric_cannot_mutate_the_inputs_of_other_metrics():
    @streamer.metric
    def mutates_inputs(items):
        items.ahead[:] = 0
        items.lists.known_items[:] = 0
        items.seen[:] = True
        return (items.users * 10**5) ** 2

    assert score_list(mutates_inputs) == score_list() | {"mutates_inputs": 9e10}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise SystemExit(3)", r"SystemExit: 3 \(.*custom.py, line 6\)"),
        ("return items.popularty", "did you mean popularity"),
        ("return items.rank[1:]", "expected an array of 2 numbers"),
        ("return 1.0", "a single float"),
        ("return items.lists.users", "reduce=None"),
        ("return items.item_id", "could not convert"),
        ("return getattr(items, 'rele' + str('vant'))", r"reads=\['relevant'\]"),
    ],
)
def test_failing_metric_is_logged_and_counted_and_loses_only_that_batch(write_module, caplog, body, cause):
    code = f"@streamer.metric\ndef flaky(items):\n    if items.length[0] == 2:\n        {body}\n    return items.rank"
    driver = Driver(metric_modules=write_module(code))
    for hour, items in enumerate(["abc", "ab", "ab", "a"]):
        driver.send(make_recommendation("u", items, hour * HOUR_MS))
        advance_streams(driver, hour * HOUR_MS + 30 * MINUTE_MS)
        if hour == 2:
            driver.restart()
    actual = [(row["flaky"], row["unseen_share"]) for row in driver.rows if row["user_id"] == "u"]
    assert actual == [(2, 1), (None, 1), (None, 1), (1, 1)]
    [error] = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert error.startswith("flaky")
    assert re.search(cause, error)
    assert driver.runner.build_report().metric_errors == {"flaky": 2}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", "no function has @streamer.metric"),
        ("streamer.metric(print)", "written with def"),
        ("1 / 0", r"ZeroDivisionError.*custom.py, line 3"),
        ("@streamer.metric(reduce='median')\ndef f(items): ...", "expected one of mean"),
        ("@streamer.metric\ndef novelty(items): ...", "uses that name"),
        ("@streamer.metric\ndef healthy(items): ...", "uses that name"),
        ("@streamer.metric\ndef model(items): ...", "labels holds model"),
        ("@streamer.item_column('max')\ndef rank(rows): ...", "uses that name"),
    ],
)
def test_invalid_module_fails_at_startup(write_module, code, message):
    with pytest.raises(StreamerError, match=message):
        score_list(write_module(code))


def test_every_exported_series_name_is_reserved():
    engine, _ = evaluate_log(EVENTS, control="unknown")
    names = {name for name, _ in parse_scrape(render_exposition(engine.build_report(), {}).decode())}
    assert {name for name in names if not is_reserved_series_name(name)} <= engine.plan.enabled_metrics.keys()


@streamer.item_column("sum")
def interactions_since_cold(interactions):
    return np.ones(len(interactions.time))


@streamer.user_column("min")
def first_relevant(interactions):
    return np.where(interactions.relevant, interactions.time - START_MS, np.nan)


@streamer.metric(reduce="sum")
def demand(items):
    return items.interactions_since_cold


@streamer.metric(reduce="max")
def loyalty(items):
    return items.first_relevant + items.relevant


def test_column_that_reads_relevant_does_not_delay_dependent_metrics():
    @streamer.metric
    def tenure(items):
        return items.time - items.first_relevant

    assert "tenure" in evaluate_log(EVENTS, metric_modules=[first_relevant, tenure])[0].plan.served.metric_indices


def find_interactions_since_cold(served_at, interactions, history_ms, id_field, entity_id):
    """Returns a user's or an item's interactions before `served_at`, since it last had none within the history."""

    def has_history(timestamp):
        seen_by_user = naive.compute_seen_items(timestamp, interactions, history_ms)
        return entity_id in (seen_by_user if id_field == "user_id" else naive.compute_popularity(seen_by_user))

    matches = []
    for event in sorted(interactions, key=lambda event: event["timestamp"]):
        timestamp = event["timestamp"]
        is_match = event["user_id"] and event[id_field] == entity_id and event["kind"] != naive.ERASURE
        if is_match and timestamp < served_at:
            is_first_at_timestamp = not matches or matches[-1]["timestamp"] < timestamp
            if is_first_at_timestamp and not has_history(timestamp):
                matches = []
            matches.append(event)
    return matches if has_history(served_at) else []


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_state_columns_are_saved_restored_expired_and_erased(seed):
    rng = random.Random(seed)
    log = make_random_log(rng)
    rules, settings = make_random_settings(rng)
    log = [event | {"request_id": None} for event in log if event["user_id"] or "items" in event]
    declarations = [interactions_since_cold, first_relevant, demand, loyalty]
    driver = Driver(partition_count=2, metric_modules=declarations, **settings)
    send_out_of_order(driver, log, rng)
    driver.finish(START_MS + DAY_MS)
    lists, interactions = split_log(log)
    expected = []  # -1 stands for a missing value, so that the rows can be sorted.
    for recommendation in lists:
        served_at = recommendation["timestamp"]
        find_history = partial(find_interactions_since_cold, served_at, interactions, rules.history)
        items = naive.get_listed_items(recommendation, rules.top_k)
        expected_demand = sum(len(find_history("item_id", item)) for item in items) if items else -1
        user_history = find_history("user_id", recommendation["user_id"])
        relevant_offsets = [event["timestamp"] - START_MS for event in user_history if event["kind"] == naive.RELEVANT]
        hit_rate = naive.score_list(recommendation, interactions, rules).get("hit_rate") if items else None
        expected_loyalty = relevant_offsets[0] + hit_rate if relevant_offsets and hit_rate is not None else -1
        expected.append((served_at, expected_demand, expected_loyalty))
    actual = [
        [-1 if row[name] is None else row[name] for name in ("timestamp", "demand", "loyalty")] for row in driver.rows
    ]
    assert sorted(map(tuple, actual)) == sorted(expected)


def test_code_change_resets_a_metric_but_docstring_change_does_not(write_module):
    code = '@streamer.metric\ndef depth(items):\n    """{}"""\n    return items.rank * {}\n'
    driver = Driver(metric_modules=write_module(code.format("Old.", 1)))
    driver.send(make_recommendation("u", "abc", 0))
    advance_streams(driver, HOUR_MS)
    totals = []
    for docstring, factor in (("New.", 1), ("New.", 10)):
        driver.restart(metric_modules=write_module(code.format(docstring, factor)))
        totals.append(driver.runner.build_report().segments[0].totals)
    assert [(total["depth"], total["unseen_share"]) for total in totals] == [((2, 1), (1, 1)), ((0, 0), (1, 1))]


def test_setting_include_empty_resets_a_metric(write_module):
    code = "@streamer.metric(include_empty={})\ndef depth(items):\n    return items.rank\n"
    driver = Driver(metric_modules=write_module(code.format(False)))
    driver.send(make_recommendation("u", "abc", 0))
    advance_streams(driver, HOUR_MS)
    driver.restart(metric_modules=write_module(code.format(True)))
    assert driver.runner.build_report().segments[0].totals["depth"] == (0, 0)


def test_list_open_at_restart_gets_a_new_metric_only_if_its_columns_were_retained(caplog):
    @streamer.metric(reduce="sum")
    def unseen_hits(items):
        return items.relevant & ~items.seen

    driver = Driver()
    driver.send(
        make_interaction("v", "a", -DAY_MS), make_interaction("v", "a", -HOUR_MS), make_recommendation("u", "ab", 0)
    )
    advance_streams(driver, MINUTE_MS)
    driver.restart(metric_modules=[unseen_hits, first_relevant, loyalty, interactions_since_cold, demand])
    driver.send(make_interaction("u", "a", 2 * MINUTE_MS), make_recommendation("u", "ab", 3 * MINUTE_MS))
    advance_streams(driver, HOUR_MS)
    actual = [(row["unseen_hits"], row["loyalty"], row["demand"]) for row in driver.rows if row["user_id"] == "u"]
    assert actual == [(1, None, None), (0, 2 * MINUTE_MS, 2)]
    assert "the column interactions_since_cold is new" in caplog.text


@streamer.item_column("sum")
def failing_count(interactions):
    if (interactions.time == START_MS + HOUR_MS).any():
        raise ValueError("not at this hour")
    return 1


@streamer.metric(reduce="sum")
def count_or_100(items):
    return np.where(np.isnan(items.failing_count), 100, items.failing_count)


def test_failing_state_column_gives_missing_values():
    driver = Driver(metric_modules=[count_or_100])
    for hour, item in enumerate("abb"):
        driver.send(make_interaction("v", item, hour * HOUR_MS), make_recommendation("u", "ab", hour * HOUR_MS + 1))
        advance_streams(driver, hour * HOUR_MS + 30 * MINUTE_MS)
        driver.restart()
    assert [row["count_or_100"] for row in driver.rows if row["user_id"] == "u"] == [1, None, 101]


def test_pandas_series_is_aligned_by_its_index():
    @streamer.metric(reduce="sum", name="weighted")
    def sorted_ranks(items):
        ranks = pd.Series(items.rank, dtype="Float64").where(items.rank < 3).sort_values(ascending=False)
        return ranks * pd.Series(items.popularity)[ranks.index]

    assert score_list(sorted_ranks)["weighted"] == 1 * 3 + 2 * 1


def test_out_of_range_value_is_a_failure_with_an_input_warning():
    @streamer.metric(unit="share")
    def percent_seen(items):
        return 100 * items.seen

    with pytest.warns(streamer.InputWarning, match="percent_seen has failed.*allow 0 to 1"):
        assert score_list(percent_seen)["percent_seen"] is None
