"""Runs `streamer replay` with its default settings on a log and the lists that were served for it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.drift.logs import InteractionLog
from benchmarks.drift.recommenders import LIST_LENGTH, ServedLists

type Segment = tuple[str, str]  # model, surface

_FLAGS = "--interactions log.parquet --recommendations lists.parquet --alerts alerts.jsonl"


def replay_log(
    log: InteractionLog, lists_by_segment: dict[Segment, ServedLists]
) -> tuple[pd.DataFrame, dict[Segment, np.ndarray]]:
    """Returns the firing alerts, with `time` in epoch seconds, and the novelty of each list by segment."""
    segment_lists = lists_by_segment.values()
    list_counts = [len(lists.timestamps) for lists in segment_lists]
    segment_indices = np.arange(len(list_counts)).repeat(list_counts)
    models, surfaces = zip(*lists_by_segment, strict=True)
    items = np.concatenate([lists.items for lists in segment_lists])
    list_columns = {
        "request_id": np.arange(sum(list_counts)),
        "user_id": np.concatenate([lists.users for lists in segment_lists]),
        "model": pa.array(models).take(segment_indices),
        "surface": pa.array(surfaces).take(segment_indices),
        "timestamp": np.concatenate([lists.timestamps for lists in segment_lists]) * 1000,
        "items": pa.FixedSizeListArray.from_arrays(items.ravel(), LIST_LENGTH),
    }
    with tempfile.TemporaryDirectory() as path:
        scores_path = Path(path, "scores.parquet")
        firing_alerts = run_replay(log, pa.table(list_columns), ["--scores", str(scores_path)])
        scores = pd.read_parquet(scores_path, columns=["request_id", "novelty"])
    novelty = scores.novelty.to_numpy()[np.argsort(scores.request_id.astype(int).to_numpy())]
    return firing_alerts, dict(zip(lists_by_segment, np.split(novelty, np.cumsum(list_counts)[:-1]), strict=True))


def run_replay(log: InteractionLog, lists: pa.Table, extra_flags: list[str]) -> pd.DataFrame:
    """Returns the firing alerts, with `time` in epoch seconds."""
    interaction_columns = {"user_id": log.users, "item_id": log.items, "timestamp": log.timestamps * 1000}
    with tempfile.TemporaryDirectory() as path:
        directory = Path(path)
        pq.write_table(lists.sort_by("timestamp"), directory / "lists.parquet")
        pq.write_table(pa.table(interaction_columns), directory / "log.parquet")
        command = [sys.executable, "-m", "streamer", "replay", *_FLAGS.split(), *extra_flags]
        subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        alerts = pd.read_json(directory / "alerts.jsonl", lines=True, convert_dates=False)
    alerts = alerts.reindex(columns=["timestamp", "model", "surface", "metric", "state", "severity"])
    firing_alerts = alerts[alerts.state == "firing"]
    return firing_alerts.assign(time=firing_alerts.timestamp // 1000)
