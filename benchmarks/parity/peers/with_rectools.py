"""Prints RecTools' metric values or run time as JSON: `with_rectools.py values|time DIRECTORY [text|integer]`."""

import json
import sys
from pathlib import Path

import pandas as pd
from rectools import metrics
from timing import measure_median_seconds

task, directory, *options = sys.argv[1:]
has_text_ids = "text" in options


def read_frame(name):
    return pd.read_csv(Path(directory, f"{name}.csv"), dtype=str if has_text_ids else None)


history = read_frame("history")
lists = read_frame("lists").astype({"rank": int})
novelty = metrics.MeanInvUserFreq(k=10)
if task == "time":
    print(json.dumps(measure_median_seconds(lambda: novelty.calc_per_user(lists, history), 15)))
else:
    metrics_by_name = {
        **{name: getattr(metrics, name)(k=10) for name in ("Precision", "Recall", "HitRate", "MRR", "Serendipity")},
        "NDCG": metrics.NDCG(k=10, divide_by_achievable=True),
        "MeanInvUserFreq": novelty,
        "CatalogCoverage": metrics.CatalogCoverage(k=10, normalize=True),
    }
    catalogue = history["item_id"].unique()
    print(json.dumps(metrics.calc_metrics(metrics_by_name, lists, read_frame("feedback"), history, catalogue)))
