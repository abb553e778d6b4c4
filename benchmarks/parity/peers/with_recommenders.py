"""Prints Microsoft Recommenders' metric values or run time as JSON: `with_recommenders.py values|time DIRECTORY`."""

import functools
import gc
import json
import sys
from pathlib import Path

import pandas as pd
from recommenders.evaluation import python_evaluation as metrics
from timing import measure_median_seconds

task, directory = sys.argv[1:]


def read_frame(name):
    frame = pd.read_csv(Path(directory, f"{name}.csv"), usecols=["user_id", "item_id"])
    return frame.rename(columns={"user_id": "userID", "item_id": "itemID"})


def measure_seconds(history, lists):
    # Recommenders memoizes results by the hash of the frames, so its caches are cleared before each run.
    cache_type = type(functools.cache(len))
    caches = [
        candidate
        for candidate in gc.get_objects()
        if type(candidate) is cache_type and candidate.__qualname__.startswith("lru_cache_df")
    ]
    assert caches

    def clear_caches():
        for cache in caches:
            cache.cache_clear()

    def evaluate_metrics():
        metrics.serendipity(history, lists)
        metrics.diversity(history, lists)

    return measure_median_seconds(evaluate_metrics, 3, reset=clear_caches)


def compute_values(history, lists):
    names = ("serendipity", "diversity", "novelty", "catalog_coverage", "distributional_coverage")
    values = {name: getattr(metrics, name)(history, lists) for name in names}

    # The feature-based metrics loop over all item pairs in Python, so they get a sample of lists and only its items.
    sample_lists = read_frame("sample_lists")
    sample_history = history[history["userID"].isin(sample_lists["userID"])]
    item_ids = sorted({*sample_history["itemID"], *sample_lists["itemID"]})
    genres = pd.read_csv(Path(directory, "genres.csv"), index_col="item_id").loc[item_ids]
    features = pd.DataFrame({"itemID": genres.index, "features": list(genres.to_numpy(float))})
    for name in ("serendipity", "diversity"):
        metric = getattr(metrics, name)
        values[f"{name}, by features"] = metric(sample_history, sample_lists, features, "item_feature_vector")
    return values


run_task = measure_seconds if task == "time" else compute_values
print(json.dumps(run_task(read_frame("history"), read_frame("lists"))))
