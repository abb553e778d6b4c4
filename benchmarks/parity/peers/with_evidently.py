"""Prints Evidently's metric values as JSON: `with_evidently.py values DIRECTORY`."""

import json
import sys
from pathlib import Path

import pandas as pd
from evidently import DataDefinition, Dataset, Recsys, Report, metrics

_, directory = sys.argv[1:]
history, lists, feedback, genres = (
    pd.read_csv(Path(directory, f"{name}.csv")) for name in ("history", "lists", "feedback", "genres")
)
feature_columns = list(genres.columns[1:])
lists = lists.merge(feedback[["user_id", "item_id"]].assign(target=1), how="left").fillna({"target": 0})
definition = DataDefinition(ranking=[Recsys(prediction="rank", recommendations_type="rank")])
current_data = Dataset.from_pandas(lists.merge(genres), definition)
training_data = Dataset.from_pandas(history.merge(genres).assign(target=1, rank=1), definition)


def evaluate_metric(metric):
    snapshot = Report([metric]).run(current_data, additional_data={"current_train_data": training_data})
    result = next(iter(snapshot.metric_results.values()))
    # A table has a row for each cutoff up to k. MRR and NDCG number their rows from 2, so take the last, not rank 10.
    return float(result.value["value"].iloc[-1] if isinstance(result.value, pd.DataFrame) else result.value)


metrics_by_name = {
    "Novelty": metrics.Novelty(k=10),
    "Personalization": metrics.Personalization(k=10),
    "coverage": metrics.PopularityBiasMetric(k=10, metric="coverage"),
    "gini": metrics.PopularityBiasMetric(k=10, metric="gini"),
    "Diversity": metrics.Diversity(k=10, item_features=feature_columns),
    "Serendipity": metrics.Serendipity(k=10, item_features=feature_columns),
    **{
        name: getattr(metrics, name)(k=10, no_feedback_users=True)
        for name in ("PrecisionTopK", "HitRate", "MRR", "NDCG")
    },
}
print(json.dumps({name: evaluate_metric(metric) for name, metric in metrics_by_name.items()}))
