"""`streamer replay`: input in any order, the output files and the printed summary."""

import csv
import json
import random
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest
from prometheus_client.parser import text_string_to_metric_families

from streamer.errors import StreamerError
from streamer.event_time import reorder_buffer
from streamer.formats.files import json_text
from streamer.offline import file_run, sorting
from streamer.offline import source as file_source
from streamer.simulator import MODELS
from tests.formats.messages import make_click, make_recommendation
from tests.offline.commands import (
    assert_scores,
    load_expected_scores,
    make_small_log,
    read_json_lines,
    run_cli,
    write_json_lines,
)

INTERACTIONS, LISTS = make_small_log()


@pytest.fixture
def run_replay(tmp_path):
    """A function that replays two logs, each a list of messages or a path, and returns the printed output."""

    def run_replay(interactions=INTERACTIONS, lists=LISTS, *extra_flags):
        interaction_path, list_path = [
            write_json_lines(tmp_path / name, log) if isinstance(log, list) else log
            for name, log in (("clicks.jsonl", interactions), ("lists.jsonl", lists))
        ]
        return run_cli("replay", "--interactions", interaction_path, "--recommendations", list_path, *extra_flags)

    return run_replay


@pytest.fixture
def replay_scores(run_replay, tmp_path):
    """Like `run_replay`, but returns the rows of `--scores`."""

    def replay_scores(interactions=INTERACTIONS, lists=LISTS, *extra_flags):
        run_replay(interactions, lists, "--scores", tmp_path / "scores.jsonl", *extra_flags)
        return read_json_lines(tmp_path / "scores.jsonl")

    return replay_scores


def test_movietweetings_gives_the_expected_scores(data, replay_scores):
    directory = data / "movietweetings"
    rows = replay_scores(directory / "interactions.jsonl.gz", directory / "recommendations.jsonl.gz")
    assert_scores(rows, load_expected_scores(directory))


def test_ranklens_in_one_metarank_file_gives_the_expected_scores(data, replay_scores):
    events = data / "ranklens" / "events.jsonl.gz"
    assert_scores(replay_scores(events, events, "--format", "metarank"), load_expected_scores(data / "ranklens"))


def test_published_data_sets_load_unmodified(data):
    output = run_cli("replay", "--interactions", data / "online-retail" / "retail.csv.gz", "--history", "all")
    assert "406,829 accepted, 135,080 rejected" in output
    assert "135,080 rejected as missing_field: user_id (at CustomerID)" in output
    assert "4,372 users and 3,684 items" in output
    ratings = data / "movietweetings" / "ratings-10k.dat"
    rows = [line.split("::") for line in ratings.read_text().splitlines()]
    output = run_cli("replay", "--interactions", ratings, "--columns", "user_id,item_id,value,timestamp")
    assert "10,000 accepted, 0 rejected" in output
    assert f"{len({row[0] for row in rows}):,} users and {len({row[1] for row in rows}):,} items" in output


@pytest.fixture
def shrink_buffers(monkeypatch):
    """A function that shrinks the chunks and buffers, so that a small log takes the code paths of a large one.

    It returns a list that records `score_while_reading` for each attempt of later replays.
    """

    def shrink_buffers(memory_bytes):
        attempts = []

        def create_source(inputs, score_while_reading, on_progress):
            attempts.append(score_while_reading)
            return file_source.FileSource(inputs, score_while_reading, on_progress)

        monkeypatch.setattr(file_run, "FileSource", create_source)
        monkeypatch.setattr(json_text, "CHUNK_MESSAGE_COUNT", 20)
        monkeypatch.setattr(file_source, "BATCH_EVENT_COUNT", 20)
        monkeypatch.setattr(file_source, "READ_AHEAD_EVENT_COUNT", 100)
        monkeypatch.setattr(reorder_buffer, "STEP_EVENTS", 50)
        monkeypatch.setattr(sorting, "MEMORY_BUDGET_BYTES", memory_bytes)
        return attempts

    return shrink_buffers


REORDER_FUNCTIONS = {
    "sorted": lambda log: log,
    "nearly sorted": lambda log: sorted(
        log, key=lambda event: event["timestamp"] + random.Random(str(event)).random() * 2e5
    ),
    "first event last": lambda log: [*log[1:], log[0]],
    "reversed": lambda log: log[::-1],
    "by user": lambda log: sorted(log, key=lambda event: event["user_id"]),
    "shuffled": lambda log: random.Random(1).sample(log, len(log)),
}


@pytest.mark.parametrize("order", REORDER_FUNCTIONS)
@pytest.mark.parametrize("use_fragments", [False, True])
@pytest.mark.slow
def test_any_order_gives_the_same_scores(replay_scores, shrink_buffers, order, use_fragments):
    expected = replay_scores()
    attempts = shrink_buffers(memory_bytes=20_000)
    fragments = [
        message | {"items": None, "item_id": item, "rank": rank, "timestamp": message["timestamp"] + 700 * rank}
        for message in LISTS
        for rank, item in enumerate(message["items"])
    ]
    reorder_log = REORDER_FUNCTIONS[order]
    assert_scores(
        replay_scores(reorder_log(INTERACTIONS), reorder_log(fragments if use_fragments else LISTS)), expected
    )
    if order == "sorted":
        assert attempts == [True]
    elif order == "first event last":
        assert attempts == [True, False]


def test_events_beyond_the_memory_budget_are_spilled(replay_scores, shrink_buffers, monkeypatch):
    expected = replay_scores()
    shrink_buffers(memory_bytes=8000)
    spilled_run_lengths = []
    spill_run = sorting._spill_run

    def record_spill(run):
        spilled_run_lengths.append(len(run))
        return spill_run(run)

    monkeypatch.setattr(sorting, "_spill_run", record_spill)
    assert_scores(replay_scores(INTERACTIONS[::-1], LISTS[::-1]), expected)
    assert sum(spilled_run_lengths) > 0.75 * len(INTERACTIONS + LISTS)


def test_globs_and_directories_of_files_that_overlap_in_time(replay_scores, shrink_buffers, tmp_path):
    expected = replay_scores()
    attempts = shrink_buffers(memory_bytes=10**9)
    for index in range(3):
        write_json_lines(tmp_path / "clicks" / f"{index}.json", INTERACTIONS[index::3])
        write_json_lines(tmp_path / "lists" / f"{9 - index}.json", LISTS[100 * index : 100 * index + 100])
    (tmp_path / "lists" / "_SUCCESS").write_text("done")
    (tmp_path / "lists" / "empty.json").touch()
    assert_scores(replay_scores(tmp_path / "clicks" / "*.json", tmp_path / "lists"), expected)
    assert attempts == [True]


@pytest.mark.slow
def test_both_streams_in_one_pipe(replay_scores, tmp_path):
    arguments = ["replay", "--interactions", "-", "--recommendations", "-", "--scores", "-"]
    log = write_json_lines(tmp_path / "both", LISTS + INTERACTIONS).read_text()
    process = subprocess.run([sys.executable, "-m", "streamer", *arguments], input=log, capture_output=True, text=True)
    assert process.returncode == 0
    assert "900 accepted" in process.stderr
    assert_scores(list(map(json.loads, process.stdout.splitlines())), replay_scores())


def test_score_formats_agree_and_csv_formulas_are_escaped(replay_scores, run_replay, tmp_path):
    formula_ids = ["=1+1", "+x", "-x", "@x", '\t=a,"b"']
    safe_ids = ["-5", ""]
    lists = [
        make_recommendation(user_id=user_id, request_id=f"r{user_id}", model="=m", items=[])
        for user_id in formula_ids + safe_ids
    ]
    lists += LISTS
    expected = replay_scores(INTERACTIONS, lists)
    assert list(expected[0])[:6] == ["request_id", "user_id", "timestamp", "model", "surface", "novelty"]
    for name in ("scores.parquet", "scores.csv", "scores.jsonl.gz"):
        run_replay(INTERACTIONS, lists, "--scores", tmp_path / name)
    assert pyarrow.parquet.read_table(tmp_path / "scores.parquet").to_pylist() == expected
    assert read_json_lines(tmp_path / "scores.jsonl.gz") == expected
    with (tmp_path / "scores.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["user_id"] for row in rows[:7]] == [f"'{user_id}" for user_id in formula_ids] + safe_ids
    assert rows[0]["model"] == "'=m"
    assert [float(row["novelty"]) if row["novelty"] else None for row in rows] == [row["novelty"] for row in expected]


def test_parquet_input(replay_scores, tmp_path):
    for name, log in (("clicks", INTERACTIONS), ("lists", LISTS)):
        table = pa.Table.from_pylist(log)
        timestamps = table["timestamp"].cast(pa.timestamp("ms", "Asia/Tokyo"))
        table = table.drop_columns("timestamp").append_column("event_time", timestamps)
        pyarrow.parquet.write_table(table, tmp_path / name, row_group_size=100)
    assert_scores(replay_scores(tmp_path / "clicks", tmp_path / "lists"), replay_scores())


def test_metrics_alerts_and_report(replay_scores, tmp_path):
    output_flags = [argument for name in ("metrics", "alerts", "report") for argument in (f"--{name}", tmp_path / name)]
    rows = replay_scores(
        [*INTERACTIONS, make_click(item_id=None), make_click(event="impression")], LISTS, *output_flags
    )
    families = text_string_to_metric_families((tmp_path / "metrics").read_text())
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value for family in families for sample in family.samples
    }
    assert samples["streamer_interactions_total",] == 900
    assert samples["streamer_rejected_total", "interactions", "missing_field"] == 1
    assert samples["streamer_skipped_total", "interactions"] == 1
    serendipity_sum = sum(row["serendipity"] for row in rows if row["model"] == "als")
    assert samples["streamer_list_serendipity_sum", "als", "unknown"] == pytest.approx(serendipity_sum)
    assert (tmp_path / "alerts").read_text() == ""
    assert "popular" in (tmp_path / "report").read_text()


def test_the_summary_has_each_segment_and_escapes_markup_and_control_codes(run_replay, replay_scores):
    lists = [*LISTS, make_recommendation(model="[red]x[/b] :smile:\x1b[2J")]
    output = run_replay(INTERACTIONS, lists)
    novelty = [row["novelty"] for row in replay_scores() if row["model"] == "als" and row["novelty"] is not None]
    assert f"{sum(novelty) / len(novelty):.4f}" in next(line for line in output.splitlines() if line.startswith("als"))
    assert r"[red]x[/b] :smile:\x1b[2J" in output
    assert "warning" not in output


@pytest.mark.slow
def test_the_summary_compares_variants_or_warns_that_it_cannot(incident_log, run_replay):
    output = run_cli("replay", *incident_log.input_flags, "--enabled-metrics", "novelty", "--control", MODELS[0].name)
    comparison = output.partition(f"against {MODELS[0].name}")[2]
    assert all(re.search(rf"{model.name} home +novelty .* (higher|lower)", comparison) for model in MODELS[1:])
    assert "no segment has model = absent" in run_replay(INTERACTIONS, LISTS, "--control", "absent")


def test_ids_that_do_not_match_are_flagged(run_replay):
    output = run_replay(
        INTERACTIONS, [message | {"items": [f"sku-{item}" for item in message["items"]]} for message in LISTS]
    )
    assert "warning: hardly any listed item" in output


def test_a_failed_replay_leaves_the_outputs_unchanged(run_replay, tmp_path):
    (tmp_path / "scores.csv").write_text("earlier")
    with pytest.raises(
        StreamerError, match=r"all 300 rows of recommendations were rejected:\s+300 missing_field: timestamp"
    ):
        run_replay(
            INTERACTIONS, [message | {"timestamp": None} for message in LISTS], "--scores", tmp_path / "scores.csv"
        )
    assert (tmp_path / "scores.csv").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clicks.jsonl", "lists.jsonl", "scores.csv"]


@pytest.mark.parametrize(
    ("output_flags", "expected_message"),
    [
        (["--scores", "./lists.jsonl"], "which is an input"),
        (["--scores", "link"], "which is an input"),
        (["--scores", "out", "--metrics", "out"], "which is the file of --scores"),
        (["--report", "."], "which is a directory"),
        (["--alerts", "absent/out"], "cannot write --alerts"),
    ],
)
def test_conflicting_or_unwritable_outputs_are_refused(
    run_replay, tmp_path, monkeypatch, output_flags, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("lists.jsonl")
    with pytest.raises(StreamerError, match=expected_message):
        run_replay(INTERACTIONS, LISTS, *output_flags)
    assert read_json_lines(tmp_path / "lists.jsonl") == LISTS


def test_missing_and_empty_inputs(run_replay, tmp_path):
    with pytest.raises(StreamerError, match="there is no file at"):
        run_replay(tmp_path / "*.csv")
    with pytest.raises(StreamerError, match="no events: 1 rows were skipped"):
        run_replay([make_click(event="impression")], [])
    assert "warning: the input holds no interactions" in run_replay([])


def test_alerts_mark_the_start_and_end_of_an_incident(incident_log, tmp_path):
    start, end, input_flags = incident_log
    output = run_cli("replay", *input_flags, "--enabled-metrics", "novelty", "--alerts", tmp_path / "alerts")
    alerts = [alert for alert in read_json_lines(tmp_path / "alerts") if alert.get("model") == MODELS[0].name]
    assert [list(alert) for alert in alerts] == [
        ["timestamp", "model", "surface", "metric", "state", "value", "expected", "severity"]
    ] * 3
    transitions = [(alert["state"], alert["severity"]) for alert in alerts]
    assert transitions == [("firing", "notice"), ("firing", "page"), ("resolved", "page")]
    assert start < alerts[0]["timestamp"] < alerts[1]["timestamp"] < end < alerts[2]["timestamp"]
    assert alerts[0]["value"] < alerts[0]["expected"]
    assert "drift alerts:" in output


@pytest.mark.slow
def test_the_summary_shows_the_share_of_time_in_which_drift_was_evaluated(incident_log, run_replay):
    def parse_shares(output):
        return [int(share) for share in re.findall(r"(\d+)%", output.partition("drift could be evaluated")[2])]

    short_log_output = run_replay(INTERACTIONS, LISTS)
    long_log_output = run_cli("replay", *incident_log.input_flags, "--enabled-metrics", "novelty")
    assert set(parse_shares(short_log_output)) == {0}
    assert "in every segment, so a change would have gone undetected" in short_log_output
    assert len(parse_shares(long_log_output)) == len(MODELS)
    assert all(0 < share < 100 for share in parse_shares(long_log_output))


def test_lists_before_start_from_are_not_scored(replay_scores):
    later_lists = LISTS[len(LISTS) // 2 :]
    assert replay_scores(INTERACTIONS, LISTS, "--start-from", later_lists[0]["timestamp"]) == replay_scores(
        INTERACTIONS, later_lists
    )
