"""Live novelty, serendipity and drift alerts for production recommenders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamer.errors import StreamerError

if TYPE_CHECKING:
    from streamer.api.batch import explain, score
    from streamer.api.evaluator import Evaluator
    from streamer.api.formulas import novelty
    from streamer.api.inputs import InputWarning
    from streamer.engine.metrics.declaration import item_column, metric, user_column
    from streamer.engine.metrics.listed_items import Items
    from streamer.model.explanation import Explanation, ItemExplanation

__all__ = [
    "Evaluator",
    "Explanation",
    "InputWarning",
    "ItemExplanation",
    "Items",
    "StreamerError",
    "explain",
    "item_column",
    "metric",
    "novelty",
    "score",
    "user_column",
]

# The public names are imported lazily, because every command imports this package and Numba takes 0.5 s to load.
_MODULE_BY_NAME = {
    "Evaluator": "api.evaluator",
    "Explanation": "model.explanation",
    "InputWarning": "api.inputs",
    "ItemExplanation": "model.explanation",
    "Items": "engine.metrics.listed_items",
    "explain": "api.batch",
    "item_column": "engine.metrics.declaration",
    "metric": "engine.metrics.declaration",
    "novelty": "api.formulas",
    "score": "api.batch",
    "user_column": "engine.metrics.declaration",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'streamer' has no attribute {name!r}")
    return getattr(import_module(f"streamer.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
