"""An empty list is a miss: in the Python API, `explain`, the summary, the A/B gate and custom metrics."""

import random
import re
import shlex

import pytest

import streamer
from streamer.errors import RequirementNotMetError
from streamer.settings.values import HOUR_MS, MINUTE_MS, SECOND_MS
from tests import naive
from tests.driver import START_MS, evaluate_log, make_interaction, make_recommendation
from tests.offline.commands import make_small_log, read_json_lines, run_cli, write_json_lines
from tests.tools import ROOT

HISTORY = [make_interaction("u", "a", 0), make_interaction("v", "b", 0)]
EMPTY_LIST = make_recommendation("u", [], MINUTE_MS, request_id="r")
CLICK_ON_EMPTY_LIST = make_interaction("u", "b", MINUTE_MS + SECOND_MS, request_id="r")
SERVED_VALUES = {"empty_share": 1, "list_length": 0}
MISS_VALUES = SERVED_VALUES | dict.fromkeys(naive.ZERO_FOR_AN_EMPTY_LIST, 0)
ID_COLUMNS = {"request_id", "user_id", "timestamp", "model", "surface"}


def get_metric_values(row):
    return {name: value for name, value in row.items() if value is not None and name not in ID_COLUMNS}


def score_empty_list(*custom_metrics):
    [row] = streamer.score(HISTORY, [EMPTY_LIST], metric_modules=custom_metrics)
    return row


def test_an_empty_list_is_a_miss_and_has_no_value_for_metrics_of_items():
    assert get_metric_values(score_empty_list()) == MISS_VALUES


def test_an_empty_list_that_feedback_cannot_reach_has_only_its_length():
    [row] = streamer.score(HISTORY, [make_recommendation(None, [], MINUTE_MS)])
    assert get_metric_values(row) == SERVED_VALUES


def test_a_click_that_names_an_empty_list_is_matched_and_makes_recall_0():
    engine, [row] = evaluate_log([*HISTORY, EMPTY_LIST, CLICK_ON_EMPTY_LIST])
    assert get_metric_values(row) == MISS_VALUES | {"recall": 0}
    assert engine.build_report().feedback["found"] == 1


def test_explain_gives_an_empty_list_the_same_scores():
    explanation = streamer.explain([*HISTORY, CLICK_ON_EMPTY_LIST], [EMPTY_LIST], "r")
    assert (get_metric_values(explanation.scores), explanation.items) == (MISS_VALUES | {"recall": 0}, ())
    assert str(explanation).split()[-5:] == ["(list)", "-", "-", "-", "0.000"]


@pytest.mark.parametrize("reduction", ["mean", "sum", "min", "max"])
def test_a_reduced_custom_metric_is_0_for_an_empty_list_only_with_include_empty(reduction):
    def last_rank(items):
        return items.rank

    assert score_empty_list(streamer.metric(reduce=reduction)(last_rank))["last_rank"] is None
    assert score_empty_list(streamer.metric(reduce=reduction, include_empty=True)(last_rank))["last_rank"] == 0


def test_a_per_list_custom_metric_chooses_the_value_of_an_empty_list():
    def unfilled_slots(items):
        return 10 - items.lists.length

    assert score_empty_list(streamer.metric(reduce=None)(unfilled_slots))["unfilled_slots"] is None
    assert score_empty_list(streamer.metric(reduce=None, include_empty=True)(unfilled_slots))["unfilled_slots"] == 10


@pytest.fixture
def run_replay(tmp_path):
    def run_replay(interactions, lists, *flags):
        interactions_path = write_json_lines(tmp_path / "clicks.jsonl", interactions)
        lists_path = write_json_lines(tmp_path / "lists.jsonl", lists)
        return run_cli("replay", "--interactions", interactions_path, "--recommendations", lists_path, *flags)

    return run_replay


def test_the_gate_fails_a_variant_that_answers_most_requests_with_an_empty_list(run_replay):
    interactions, lists = make_small_log(3000)
    flags = ("--control", "als", "--require")
    assert "NOT MET" not in run_replay(interactions, lists, *flags, "hit_rate>=-5%,empty_share<=0.05")

    rng = random.Random(0)
    for message in lists:
        if message["model"] == "popular" and rng.random() < 0.6:
            message["items"] = []
    for requirement in ("hit_rate>=-5%", "empty_share<=0.05", "list_length>=-5%"):
        with pytest.raises(RequirementNotMetError, match=f"{requirement} for popular"):
            run_replay(interactions, lists, *flags, requirement)


def test_the_summary_has_empty_lists_and_names_a_segment_that_has_stopped(run_replay):
    interactions, lists = make_small_log(300)
    lists += [make_recommendation("u1", [], minute * MINUTE_MS, model="broken") for minute in range(200)]
    output = run_replay(interactions, lists)
    header = next(line.split() for line in output.splitlines() if "list_length" in line)
    broken_row = next(line.split() for line in output.splitlines() if "broken" in line)
    cells = dict(zip(header, broken_row, strict=True))
    assert (cells["empty_share"], cells["list_length"], cells["novelty"]) == ("1.0000", "0.0000", "-")
    assert "segments with no recent lists at the end: 1 of 3\n  broken unknown\n" in output


@pytest.mark.parametrize("faulty_items", [["teapot"], []], ids=["out of stock", "empty"])
def test_the_out_of_stock_guide_raises_a_critical_alert(faulty_items, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "custom-metrics.md").read_text(encoding="utf-8")
    guide = page.partition("## Alerting on out-of-stock items")[2].partition("\n## ")[0]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "items.csv").write_text(blocks["csv"])
    (tmp_path / "stock_metrics.py").write_text(blocks["python"])
    offsets_ms = range(0, 3 * HOUR_MS, 15 * SECOND_MS)
    fault_offset_ms = 2 * HOUR_MS
    write_json_lines(
        tmp_path / "clicks.jsonl",
        [make_interaction(f"u{index % 200}", "kettle", offset_ms) for index, offset_ms in enumerate(offsets_ms)],
    )
    write_json_lines(
        tmp_path / "lists.jsonl",
        [
            make_recommendation(
                f"u{index % 200}", ["kettle"] if offset_ms < fault_offset_ms else faulty_items, offset_ms
            )
            for index, offset_ms in enumerate(offsets_ms)
        ],
    )

    run_cli(*shlex.split(blocks["sh"].replace("\\\n", ""))[1:])
    alerts = [alert for alert in read_json_lines(tmp_path / "alerts.jsonl") if alert["metric"] == "unavailable_share"]
    assert {(alert["state"], alert["severity"]) for alert in alerts} == {("firing", "page")}
    assert all(0 < alert["timestamp"] - START_MS - fault_offset_ms <= 10 * MINUTE_MS for alert in alerts)
