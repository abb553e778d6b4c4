"""Simple recommenders that serve a list after each interaction of a log. Each is trained only on earlier events."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from benchmarks.drift.logs import DAY_SECONDS, InteractionLog

# Trains on the log until a timestamp. Returns CANDIDATE_COUNT ranked items for each request row, or for all at once.
type Recommender = Callable[[InteractionLog, int, np.ndarray], np.ndarray]

LIST_LENGTH = 10
CANDIDATE_COUNT = 30

_MIN_TRAINING_ROWS = 500
_TRENDING_REFRESH_SECONDS = 600
_COOCCURRENCE_SHRINKAGE = 20
_EASE_ITEM_COUNT = 500
_EASE_REGULARIZATION = 200
_RANK_NOISE_STD = 3.5


@dataclass(frozen=True)
class ServedLists:
    """The recommendation lists of one segment, in timestamp order."""

    timestamps: np.ndarray
    users: np.ndarray
    items: np.ndarray  # [list, rank]

    @classmethod
    def from_requests(cls, log: InteractionLog, request_rows: np.ndarray, items: np.ndarray) -> Self:
        """Serves each list one second after the interaction that requested it."""
        return cls(log.timestamps[request_rows] + 1, log.users[request_rows], items)

    def select(self, mask: np.ndarray) -> Self:
        return type(self)(self.timestamps[mask], self.users[mask], self.items[mask])

    def replace_items(self, mask: np.ndarray, items: np.ndarray) -> Self:
        """Returns a copy in which the lists in `mask` have `items`: one row per list, or one row for all."""
        return type(self)(self.timestamps, self.users, np.where(mask[:, None], items, self.items))


def find_request_rows(log: InteractionLog) -> np.ndarray:
    """Returns the indices of the interactions that request a list: the first of each user in each second."""
    is_first = ~pd.DataFrame({"user": log.users, "time": log.timestamps}).duplicated().to_numpy()
    return np.flatnonzero(is_first & (log.timestamps >= log.serving_start))


def _find_training_rows(log: InteractionLog, trained_at: int, window_seconds: int) -> slice:
    """Returns the rows in the window before `trained_at`, extended backwards to at least _MIN_TRAINING_ROWS."""
    stop_index = int(log.timestamps.searchsorted(trained_at))
    start_index = min(int(log.timestamps.searchsorted(trained_at - window_seconds)), stop_index - _MIN_TRAINING_ROWS)
    return slice(max(start_index, 0), stop_index)


def _find_top_items(
    log: InteractionLog, trained_at: int, window_seconds: int, item_count: int = CANDIDATE_COUNT
) -> np.ndarray:
    """Returns the items with the most interactions in the window, repeated if there are fewer than `item_count`."""
    interaction_counts = pd.Series(log.items[_find_training_rows(log, trained_at, window_seconds)]).value_counts()
    return np.resize(interaction_counts.index[:item_count], item_count)


def recommend_bestsellers(log: InteractionLog, trained_at: int, _request_rows: np.ndarray | None = None) -> np.ndarray:
    return _find_top_items(log, trained_at, 7 * DAY_SECONDS)


def recommend_trending(log: InteractionLog, trained_at: int, _request_rows: np.ndarray) -> np.ndarray:
    return _find_top_items(log, trained_at, log.trending_window_seconds)


def recommend_related(log: InteractionLog, trained_at: int, request_rows: np.ndarray) -> np.ndarray:
    """Ranks items by co-occurrence with the viewed item within three interactions, and pads with bestsellers."""
    training_rows = _find_training_rows(log, trained_at, log.training_window_seconds)
    history = pd.DataFrame({"user": log.users[training_rows], "item": log.items[training_rows]})
    viewed_items, viewed_indices = np.unique(log.items[request_rows], return_inverse=True)
    pairs = pd.concat(
        history.assign(neighbour=history.groupby("user").item.shift(offset)) for offset in (-3, -2, -1, 1, 2, 3)
    )
    pairs = pairs[pairs.item.isin(viewed_items) & (pairs.item != pairs.neighbour)].dropna()
    pairs = pairs.astype(int).groupby(["item", "neighbour"]).size().rename("score").reset_index()
    pairs["score"] /= np.sqrt(np.bincount(log.items[training_rows])[pairs.neighbour] + _COOCCURRENCE_SHRINKAGE)
    top_pairs = pairs.sort_values("score", ascending=False, kind="stable").groupby("item").head(CANDIDATE_COUNT)
    candidates = np.tile(recommend_bestsellers(log, trained_at), (len(viewed_items), 1))
    candidates[viewed_items.searchsorted(top_pairs.item), top_pairs.groupby("item").cumcount()] = top_pairs.neighbour
    return candidates[viewed_indices]


def recommend_personal(log: InteractionLog, trained_at: int, request_rows: np.ndarray) -> np.ndarray:
    """EASE (Steck, 2019) over the _EASE_ITEM_COUNT most popular items. A cold user gets them in order of popularity."""
    training_rows = _find_training_rows(log, trained_at, log.training_window_seconds)
    items = pd.Index(_find_top_items(log, trained_at, log.training_window_seconds, _EASE_ITEM_COUNT)).unique()
    users = pd.Index(np.union1d(log.users[training_rows], log.users[request_rows]))
    user_indices = users.get_indexer(log.users[training_rows])
    item_indices = items.get_indexer(log.items[training_rows])
    is_top_item = item_indices >= 0
    user_item_matrix = np.zeros((len(users), len(items)), np.float32)
    user_item_matrix[user_indices[is_top_item], item_indices[is_top_item]] = 1
    gram_matrix = user_item_matrix.T @ user_item_matrix
    inverse = np.linalg.inv(gram_matrix + _EASE_REGULARIZATION * np.eye(len(items), dtype=np.float32))
    item_weights = -inverse / inverse.diagonal()

    requesting_users, profile_indices = np.unique(users.get_indexer(log.users[request_rows]), return_inverse=True)
    profiles = user_item_matrix[requesting_users]
    scores = np.where(profiles, -np.inf, profiles @ item_weights)
    return items.to_numpy()[np.argsort(-scores, axis=1, kind="stable")[:, :CANDIDATE_COUNT]][profile_indices]


MODELS: dict[str, Recommender] = {
    "trending": recommend_trending,
    "related": recommend_related,
    "personal": recommend_personal,
}


def select_recommender(seed: int) -> Recommender:
    return recommend_related if seed % 2 else recommend_personal


def generate_candidates(log: InteractionLog, request_rows: np.ndarray, recommender: Recommender) -> np.ndarray:
    """Returns each request's ranked candidates. `trending` is retrained every ten minutes, and the others nightly."""
    timestamps = log.timestamps[request_rows]
    if recommender is recommend_trending:
        training_times = timestamps // _TRENDING_REFRESH_SECONDS * _TRENDING_REFRESH_SECONDS
    else:
        training_times = log.get_last_retraining(timestamps)
    candidates = np.empty((len(request_rows), CANDIDATE_COUNT), np.int32)
    for trained_at, indices in pd.Series(training_times).groupby(training_times).indices.items():
        candidates[indices] = recommender(log, trained_at, request_rows[indices])
    return candidates


def generate_top_items(log: InteractionLog, recommender: Recommender) -> np.ndarray:
    """Returns the first LIST_LENGTH candidates of every request, without reranking."""
    return generate_candidates(log, find_request_rows(log), recommender)[:, :LIST_LENGTH]


def rerank_with_noise(candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the top LIST_LENGTH of each row after adding noise to the ranks, to imitate filters and exploration."""
    noisy_ranks = np.arange(CANDIDATE_COUNT) + rng.normal(0, _RANK_NOISE_STD, candidates.shape)
    return np.take_along_axis(candidates, np.argsort(noisy_ranks, axis=1)[:, :LIST_LENGTH], axis=1)


def serve_lists(log: InteractionLog, recommender: Recommender, rng: np.random.Generator) -> ServedLists:
    """Returns a reranked list for every request in `log`."""
    request_rows = find_request_rows(log)
    items = rerank_with_noise(generate_candidates(log, request_rows, recommender), rng)
    return ServedLists.from_requests(log, request_rows, items)
