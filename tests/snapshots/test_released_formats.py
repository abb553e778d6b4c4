"""State that a released version saved must open completely in every later one. Never rewrite a released fixture.

`python -m tests.snapshots.test_released_formats` writes the fixture for the current format.
"""

import gzip
import io
from pathlib import Path

import pytest

from streamer.columnar.serialization import serialize
from streamer.engine.engine import Engine
from streamer.kafka.positions import ReadPosition
from streamer.model.events import INTERACTIONS
from streamer.settings import Settings
from streamer.snapshots.archive import SnapshotReader, read_archive, write_archive
from streamer.snapshots.chain import load_chain
from streamer.snapshots.migrations import FORMAT_VERSION
from streamer.worker.state import WorkerState
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS, make_interaction, make_recommendation, round_trip_archive
from tests.events import collect_score_rows, make_step

SETTINGS = Settings.parse(control="A", profile_size=5)
SAVED_AT_MS = 30 * HOUR_MS
COLLAPSE_AT_MS = 31 * HOUR_MS  # From this time on, model B always recommends the same two items.
END_MS = 2 * DAY_MS
EVENT_INTERVAL_MS = MINUTE_MS // 4
PARTITION = INTERACTIONS, ("interactions", 0)
SAVED_POSITION = ReadPosition(7200, "topic-id")
# These metrics are newer than the format, or have changed since, so their sums restart.
ADDED_AFTER_FORMAT_2 = {"empty_share", "list_length"}
RESTARTED_METRICS = {
    1: {"serendipity", "serendipity_discounted", "ndcg", "recall", "novelty_relevant", "repeat_share", "uptake_gini"}
    | ADDED_AFTER_FORMAT_2,
    2: ADDED_AFTER_FORMAT_2,
}


def omit_keys(mapping, keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def get_fixture_path(format_version):
    return Path(__file__).with_name(f"format-{format_version}.npz.gz")


def apply_events(state, start, end, watermark):
    """Adds the events from `start` to `end`, and advances to `watermark`. Returns the score rows and the alerts."""
    events = []
    for timestamp in range(start, end, EVENT_INTERVAL_MS):
        index = timestamp // EVENT_INTERVAL_MS
        user = f"u{index * 7 % 61}"
        model = "AB"[index % 2]
        items = (
            ["i0", "i1"] if model == "B" and timestamp >= COLLAPSE_AT_MS else [f"i{index % 97}", f"i{index * 5 % 89}"]
        )
        events += [
            make_recommendation(user, items, timestamp, model=model),
            make_interaction(user, items[1] if index % 499 == 0 else f"i{index % 3}", timestamp),
        ]
    step = make_step(events, 0)
    results = []
    runner = state.runner
    runner.buffer.add(step.interactions)
    runner.buffer.add(step.lists)
    runner.on_result = results.append
    runner.advance_watermark(START_MS + watermark)
    rows = collect_score_rows(runner.plan, [scores for result in results for scores in result.scores])
    return rows, [alert for result in results for alert in result.alerts]


def build_fixture_state():
    """Returns the state that the fixtures hold. It has open lists, and events in the reorder buffer."""
    state = WorkerState(Engine(SETTINGS), None)
    apply_events(state, 0, SAVED_AT_MS, SAVED_AT_MS - MINUTE_MS)
    state.read_progress[PARTITION].position = SAVED_POSITION
    return state


def count_compared_lists(report):
    return {difference.metric: difference.lists for difference in report.differences}


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
@pytest.mark.slow
def test_restored_state_continues_like_an_uninterrupted_run(format_version):
    with gzip.open(get_fixture_path(format_version)) as file:
        restored = WorkerState(Engine(SETTINGS), load_chain([SnapshotReader(file, "fixture")]))
    uninterrupted = build_fixture_state()
    assert restored.read_progress[PARTITION].position == SAVED_POSITION
    rows, alerts = apply_events(restored, SAVED_AT_MS, END_MS, END_MS)
    expected_rows, expected_alerts = apply_events(uninterrupted, SAVED_AT_MS, END_MS, END_MS)
    restarted = RESTARTED_METRICS.get(format_version, set())
    for row, expected_row in zip(rows, expected_rows, strict=True):
        # Soon after the upgrade, a new metric has no value if it needs state that the older version did not save.
        is_soon_after_upgrade = row["timestamp"] < START_MS + SAVED_AT_MS + HOUR_MS
        missing = {metric for metric in restarted if row.get(metric) is None and is_soon_after_upgrade}
        assert omit_keys(row, missing) == pytest.approx(omit_keys(expected_row, missing))
    if format_version > 1:  # Format 1 has the history of a different detector, which monitored fewer metrics.
        assert alerts == expected_alerts
    assert all(0 < alert.time - START_MS - COLLAPSE_AT_MS < 15 * MINUTE_MS for alert in alerts)
    assert any(alert.labels["model"] == "B" and alert.metric == "novelty" for alert in alerts)

    report = restored.runner.build_report()
    expected_report = uninterrupted.runner.build_report()
    for segment, expected_segment in zip(report.segments, expected_report.segments, strict=True):
        expected_totals = {metric: pytest.approx(total) for metric, total in expected_segment.totals.items()}
        assert omit_keys(segment.totals, restarted) == omit_keys(expected_totals, restarted)
        expected_rolling = omit_keys(expected_segment.rolling["24h"], restarted)
        assert omit_keys(segment.rolling["24h"], restarted) == pytest.approx(expected_rolling)
    for metric in restarted & restored.runner.plan.settling.metric_indices.keys():
        values = [row[metric] for row in rows if row[metric] is not None]
        total, count = map(sum, zip(*(segment.totals[metric] for segment in report.segments), strict=True))
        assert (total, count) == pytest.approx((sum(values), len(values)))
    list_counts = count_compared_lists(report)
    assert omit_keys(list_counts, restarted) == omit_keys(count_compared_lists(expected_report), restarted) != {}
    assert all(list_counts[metric] < len(rows) for metric in restarted & list_counts.keys())


def collect_key_paths(tree, path=""):
    """Returns the path of each leaf, with an array's dtype. A numeric key, such as a pane's start, is written `#`."""
    if isinstance(tree, list):
        return {leaf for child in tree for leaf in collect_key_paths(child, f"{path}[]")}
    if not isinstance(tree, dict):
        return {f"{path} {tree.dtype}" if hasattr(tree, "dtype") else path}
    return {
        leaf
        for key, child in tree.items()
        for leaf in collect_key_paths(child, f"{path}/{'#' if key.isdigit() else key}")
    }


@pytest.mark.slow
def test_the_keys_are_those_of_the_fixture():
    """To change a key or a dtype, start a new format with a migration."""
    with gzip.open(get_fixture_path(FORMAT_VERSION)) as file:
        expected_paths = collect_key_paths(read_archive(file, "fixture"))
    paths = collect_key_paths(round_trip_archive(serialize(build_fixture_state().create_checkpoint())))
    # A new metric or state column adds its own key, which an older snapshot may lack.
    assert {path for path in paths ^ expected_paths if "/arrays/" not in path and "item_columns/" not in path} == set()


if __name__ == "__main__":
    archive = io.BytesIO()
    write_archive(archive, serialize(build_fixture_state().create_checkpoint()))
    with gzip.open(get_fixture_path(FORMAT_VERSION), "wb") as output:
        output.write(archive.getvalue())
