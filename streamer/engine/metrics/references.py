"""The novelty that three baseline recommenders would score now, as a scale for a model's novelty."""

import math

import numpy as np

from streamer.columnar.columns import Array
from streamer.model.metrics import NATS, MetricDefinition

REFERENCE_NOVELTY = MetricDefinition(
    name="reference_novelty",
    description="Novelty that a list of popular, recently popular or random items would score.",
    higher_means="less popular items",
    unit=NATS,
    high=math.inf,
)


def compute_reference_novelty(
    popularity: Array, recent_popularity: Array, user_count: int, list_length: int
) -> dict[str, float]:
    """Returns mean(ln(user_count / pop(i))) over the most popular, the most recently popular and all known items.

    The first two lists have `list_length` items. A tie in recent popularity is broken by overall popularity.

    >>> references = compute_reference_novelty(np.array([8, 2, 0]), np.array([0, 1, 0]), user_count=8, list_length=1)
    >>> {name: round(value, 3) for name, value in references.items()}
    {'popular': 0.0, 'recent': 1.386, 'random': 0.693}
    """
    known_popularity = popularity[popularity > 0]
    # Each key has the recent popularity in its high 32 bits, and the overall popularity in its low 32 bits.
    recent_sort_keys = (recent_popularity.astype(np.int64) << 32 | popularity)[recent_popularity > 0]
    popularity_by_reference = {
        "popular": _select_largest(known_popularity, list_length),
        "recent": _select_largest(recent_sort_keys, list_length) % 2**32,
        "random": known_popularity,
    }
    return {
        name: float(np.log(user_count / item_popularity).mean())
        for name, item_popularity in popularity_by_reference.items()
        if len(item_popularity)
    }


def _select_largest(values: Array, max_count: int) -> Array:
    return np.partition(values, -max_count)[-max_count:] if len(values) > max_count else values
