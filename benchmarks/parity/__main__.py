"""Prints streamer's metric values next to those of RecTools, Microsoft Recommenders and Evidently.

    python -m benchmarks.parity DATA

DATA is the directory that contains movietweetings/. Exits with an error if values that should be equal differ.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import streamer
from benchmarks.markdown import print_row
from benchmarks.parity.libraries import explode_lists, read_movietweetings, run_peer_script
from streamer.settings.values import DAY_MS

LIST_LENGTH = 10
SAMPLE_LIST_COUNT = 40  # Recommenders' feature-based metrics are too slow for all lists.
TOLERANCE = 1e-9
SERVED_AT_MS = round(pd.Timestamp("2013-06-01", tz="UTC").timestamp() * 1000)
PERIOD_MS = 30 * DAY_MS  # the length of the history, and of the feedback
BITS_PER_NAT = 1 / math.log(2)
LIBRARY_TITLES = {"rectools": "RecTools", "recommenders": "Recommenders", "evidently": "Evidently"}


class Dataset(NamedTuple):
    history: pd.DataFrame  # the interactions before SERVED_AT_MS
    lists: pd.DataFrame
    feedback: pd.DataFrame  # the later interactions of the users who have a list
    genres: pd.DataFrame  # one row per item, one indicator column per genre


class Comparison(NamedTuple):
    library: str
    peer_metric: str
    metric: str
    value: float
    expected_peer_value: float | None  # `value` in the peer's definition; None if there is no conversion


def load_dataset(data_directory: Path) -> Dataset:
    """Splits MovieTweetings at SERVED_AT_MS. The peers ignore timestamps, so every list is served at that time."""
    interactions, lists = read_movietweetings(data_directory)
    movie_lines = (data_directory / "movietweetings" / "movies.dat").read_text(encoding="utf-8").splitlines()
    movies = (line.split("::") for line in movie_lines)
    genres = pd.Series({item_id: tags for item_id, _, tags in movies if tags}).str.get_dummies()
    interactions = interactions[interactions["item_id"].isin(genres.index)].drop_duplicates(["user_id", "item_id"])
    history = interactions[interactions["timestamp"].between(SERVED_AT_MS - PERIOD_MS, SERVED_AT_MS - 1)]
    feedback = interactions[interactions["timestamp"].between(SERVED_AT_MS, SERVED_AT_MS + PERIOD_MS)]

    # Recommenders rejects a list that has a seen item, and RecTools omits a user who has no feedback.
    seen_items = history.groupby("user_id")["item_id"].agg(set)
    items_with_genres = set(genres.index)
    has_history_and_feedback = lists["user_id"].isin(seen_items.index) & lists["user_id"].isin(feedback["user_id"])
    lists = lists[(lists["timestamp"] >= SERVED_AT_MS) & has_history_and_feedback]
    is_usable = [
        len((set(row.items) & items_with_genres) - seen_items[row.user_id]) == LIST_LENGTH for row in lists.itertuples()
    ]
    lists = lists[is_usable].drop_duplicates("user_id")[["user_id", "items"]].assign(timestamp=SERVED_AT_MS)
    return Dataset(history, lists, feedback[feedback["user_id"].isin(lists["user_id"])], genres.rename_axis("item_id"))


def evaluate_with_streamer(data_directory: Path, dataset: Dataset) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Returns the scores of each list, and the exposure metrics over all lists."""
    settings: dict[str, Any] = {
        "history": "all",
        "profile_size": "all",
        "feedback_window": "30d",
        "windows": "1h",
        "catalogue": data_directory / "movietweetings" / "movies.dat",
    }
    evaluator = streamer.Evaluator(**settings)
    evaluator.add_interactions(dataset.history)
    evaluator.add_recommendations(dataset.lists)
    evaluator.advance()
    scores = streamer.score(pd.concat([dataset.history, dataset.feedback]), dataset.lists, **settings)
    return scores, evaluator.metrics("1h")[0]


def evaluate_with_peers(dataset: Dataset) -> dict[str, dict[str, float]]:
    """Returns the metric values by library and by that library's name for the metric."""
    frames = {
        "history": dataset.history,
        "feedback": dataset.feedback,
        "lists": explode_lists(dataset.lists),
        "sample_lists": explode_lists(dataset.lists[:SAMPLE_LIST_COUNT]),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, frame in frames.items():
            frame.filter(["user_id", "item_id", "rank"]).to_csv(Path(directory, f"{name}.csv"), index=False)
        dataset.genres.to_csv(Path(directory, "genres.csv"))
        return {library: run_peer_script(library, "values", directory) for library in LIBRARY_TITLES}


def build_comparisons(dataset: Dataset, scores: pd.DataFrame, exposure: dict[str, Any]) -> list[Comparison]:
    """Pairs each peer metric with one of streamer's. docs/parity.md explains the conversions."""
    means = {**exposure, **scores.mean(numeric_only=True)}
    sample_means = scores[:SAMPLE_LIST_COUNT].mean(numeric_only=True)
    user_count = dataset.history["user_id"].nunique()
    known_items = set(dataset.history["item_id"])
    cold_items = set(dataset.lists["items"].explode()) - known_items
    coverage_with_cold_items = means["coverage"] + len(cold_items) / len(known_items)
    warm_share = 1 - scores["cold_item_share"]
    warm_contribution = scores["novelty"] - scores["cold_item_share"] * math.log(user_count)
    warm_item_novelty = (warm_contribution / warm_share)[warm_share > 0].mean()
    novelty_by_interactions = (warm_contribution + warm_share * math.log(len(dataset.history) / user_count)).mean()

    def expect_value(library: str, peer_metric: str, metric: str, expected_value: float | None) -> Comparison:
        return Comparison(library, peer_metric, metric, means[metric], expected_value)

    def expect_equal(library: str, peer_metric: str, metric: str, values: Any = means) -> Comparison:
        return Comparison(library, peer_metric, metric, values[metric], values[metric])

    return [
        expect_value("rectools", "MeanInvUserFreq", "novelty", means["novelty"] * BITS_PER_NAT),
        expect_equal("rectools", "Precision", "precision"),
        expect_equal("rectools", "HitRate", "hit_rate"),
        expect_equal("rectools", "MRR", "reciprocal_rank"),
        expect_equal("rectools", "NDCG", "ndcg"),
        expect_equal("rectools", "Recall", "recall"),
        expect_value("rectools", "CatalogCoverage", "coverage", coverage_with_cold_items),
        expect_value("rectools", "Serendipity", "serendipity_murakami", None),
        expect_equal("recommenders", "serendipity", "distance_mean"),
        expect_equal("recommenders", "diversity", "diversity"),
        expect_equal("recommenders", "serendipity, by features", "content_distance_mean", sample_means),
        expect_equal("recommenders", "diversity, by features", "content_diversity", sample_means),
        expect_value("recommenders", "novelty", "novelty", novelty_by_interactions * BITS_PER_NAT),
        expect_value("recommenders", "catalog_coverage", "coverage", coverage_with_cold_items),
        expect_value("recommenders", "distributional_coverage", "entropy", means["entropy"] * BITS_PER_NAT),
        expect_value("evidently", "Novelty", "novelty", warm_item_novelty * BITS_PER_NAT),
        expect_equal("evidently", "PrecisionTopK", "precision"),
        expect_equal("evidently", "HitRate", "hit_rate"),
        expect_equal("evidently", "MRR", "reciprocal_rank"),
        expect_value("evidently", "NDCG", "ndcg", None),
        expect_equal("evidently", "Personalization", "personalization"),
        expect_equal("evidently", "coverage", "coverage"),
        expect_value("evidently", "Diversity", "content_diversity", means["content_diversity"] * (LIST_LENGTH - 1) / 2),
        expect_value("evidently", "gini", "gini", None),
        expect_value("evidently", "Serendipity", "content_distance_mean", None),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    data_directory = parser.parse_args().data_directory
    dataset = load_dataset(data_directory)
    peer_values = evaluate_with_peers(dataset)
    scores, exposure = evaluate_with_streamer(data_directory, dataset)

    print(
        f"{len(dataset.lists):,} lists, {len(dataset.history):,} interactions before them",
        f"and {len(dataset.feedback):,} after\n",
    )
    print_row("Library", "Peer's metric", "streamer's metric", "Value", "Converted", "Peer's value", "Difference")
    print("|---|---|---|--:|--:|--:|--:|")
    mismatches = []
    for library, peer_metric, metric, value, expected_value in build_comparisons(dataset, scores, exposure):
        title = LIBRARY_TITLES[library]
        peer_value = peer_values[library][peer_metric]
        converted_cell = "" if expected_value in (None, value) else f"{expected_value:.6f}"
        difference_cell = "differs"
        if expected_value is not None:
            difference = abs(expected_value - peer_value)
            difference_cell = f"{difference:.0e}" if difference else "0"
            if not difference <= TOLERANCE:  # also true for NaN
                mismatches.append(f"{title}'s {peer_metric}")
        print_row(
            title, peer_metric, f"`{metric}`", f"{value:.6f}", converted_cell, f"{peer_value:.6f}", difference_cell
        )
    if mismatches:
        raise SystemExit(f"these differ from streamer's values by more than {TOLERANCE}: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
