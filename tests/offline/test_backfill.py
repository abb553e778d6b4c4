"""`streamer backfill`: the saved state, and how a worker continues from it."""

import pytest

from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.formats.output.scores import build_score_rows
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, STREAMS
from streamer.settings import Settings
from streamer.simulator import MODELS
from streamer.snapshots.directory import SnapshotDirectory
from streamer.worker.state import WorkerState
from tests.formats.messages import (
    INTERACTION_STREAM,
    LIST_STREAM,
    NOW_MS,
    START_MS,
    decode_as_records,
    make_click,
    make_recommendation,
)
from tests.offline.commands import (
    assert_scores,
    load_expected_scores,
    make_small_log,
    read_json_lines,
    run_cli,
    write_json_lines,
)


@pytest.fixture
def run_backfill(tmp_path):
    """A function that backfills `tmp_path / "state"`, and returns a worker's state restored from it."""

    def run_backfill(interactions, lists, *extra_flags):
        input_flags = ["--interactions", write_json_lines(tmp_path / "clicks", interactions)]
        if lists is not None:
            input_flags += ["--recommendations", write_json_lines(tmp_path / "lists", lists)]
        run_cli("backfill", *input_flags, "--state-dir", tmp_path / "state", *extra_flags)
        with SnapshotDirectory(tmp_path / "state") as directory:
            return WorkerState(Engine(Settings()), directory.read_checkpoint())

    return run_backfill


def test_backfill_followed_by_overlapping_topics_gives_the_expected_scores(data, run_backfill):
    interactions, lists = (
        read_json_lines(data / "movietweetings" / f"{name}.jsonl.gz") for name in ("interactions", "recommendations")
    )
    expected = load_expected_scores(data / "movietweetings")
    # The exported lists end before the interactions, and less than a minute after a list that is thus still open.
    last_index = next(
        index for index in range(9000, 9900) if 0 < lists[index]["timestamp"] - lists[index - 1]["timestamp"] < 60_000
    )
    state = run_backfill(interactions[:50_000], lists[: last_index + 1])
    runner = state.runner
    assert runner.buffer.watermark == lists[last_index]["timestamp"] < interactions[49_999]["timestamp"]
    open_list_count = runner.build_report().open_lists
    assert open_list_count > 0

    # The topics overlap the export. The trailing events advance the watermark past the end of the data set.
    trailing_fields = {"user_id": "nobody", "timestamp": START_MS}
    state.merger.assign_partitions({("clicks", 0): INTERACTION_STREAM, ("lists", 0): LIST_STREAM})
    state.add_events(
        ("clicks", 0),
        {INTERACTIONS: decode_as_records(interactions[30_000:] + [make_click(**trailing_fields)] * 20).interactions},
        NOW_MS,
    )
    state.add_events(
        ("lists", 0),
        {
            RECOMMENDATIONS: decode_as_records(
                lists[6000:] + [make_recommendation(**trailing_fields)] * 20, LIST_STREAM
            ).lists
        },
        NOW_MS,
    )
    for partition in ("clicks", 0), ("lists", 0):
        state.merger.set_partition_status(partition, is_at_end=True)
    results = []
    runner.on_result = results.append
    runner.advance_watermark(state.merger.compute_watermark(NOW_MS))
    settled_scores = [scores for result in results for scores in result.scores]
    rows = [row for scores in settled_scores for row in build_score_rows(scores, runner.plan, runner.settings.labels)]
    assert_scores(rows, expected[last_index - open_list_count :])
    report = runner.build_report()
    assert report.interactions == 100_000
    assert sum(state.read_progress.sum_counts(stream)["late_total"] for stream in STREAMS) == 0
    serendipity_sum = sum(segment.totals["serendipity"][0] for segment in report.segments)
    assert serendipity_sum == pytest.approx(sum(row["serendipity"] or 0 for row in expected))


def test_the_cut_over_is_the_end_of_the_interactions_or_until(run_backfill):
    interactions, _ = make_small_log(10)
    runner = run_backfill(interactions, None).runner
    assert set(runner.buffer.start_timestamps.values()) == {START_MS + 600_000}
    assert runner.build_report().interactions == 29
    runner = run_backfill(interactions, None, "--replace", "--until", "2026-01-01T00:02:00Z").runner
    assert runner.buffer.watermark == START_MS + 120_000
    assert runner.build_report().interactions == 5


def test_state_is_replaced_only_on_request_and_on_success(run_backfill, tmp_path):
    interactions, lists = make_small_log(10)
    run_backfill(interactions, lists)
    original_paths = SnapshotDirectory(tmp_path / "state").full_snapshot_paths
    with pytest.raises(StreamerError, match=r"already holds state.*--replace"):
        run_backfill(interactions, lists)
    with pytest.raises(StreamerError, match="holds no recommendations"):
        run_backfill(interactions, [], "--replace")
    with pytest.raises(StreamerError, match="no interaction is earlier"):
        run_backfill(interactions, lists[:1], "--replace")
    with SnapshotDirectory(tmp_path / "state"), pytest.raises(StreamerError, match="another streamer"):
        run_backfill(interactions, lists, "--replace")
    assert SnapshotDirectory(tmp_path / "state").full_snapshot_paths == original_paths
    run_backfill(interactions, lists, "--replace")
    new_paths = SnapshotDirectory(tmp_path / "state").full_snapshot_paths
    assert len(new_paths) == 1
    assert new_paths != original_paths


def test_backfilled_lists_build_the_drift_history(incident_log, tmp_path):
    start, end, input_flags = incident_log
    run_cli("backfill", *input_flags, "--enabled-metrics", "novelty", "--state-dir", tmp_path)
    settings = Settings.parse(enabled_metrics="novelty")
    with SnapshotDirectory(tmp_path) as directory:
        runner = WorkerState(Engine(settings), directory.read_checkpoint()).runner
    [verdict] = [
        verdict for verdict in runner.build_report().drift.verdicts if verdict.labels["model"] == MODELS[0].name
    ]
    assert verdict.drift == 0
    [incident] = verdict.incidents
    assert start < incident.start < end
