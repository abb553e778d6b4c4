"""The built-in metrics, with one module for each family. Custom metrics are declared in the same way."""

from streamer.engine.metrics import content, distance, familiarity, length, novelty, relevance, serendipity
from streamer.engine.metrics.declaration import Metric, StateColumn, find_declarations
from streamer.engine.metrics.exposure import EXPOSURE_METRICS
from streamer.engine.metrics.references import REFERENCE_NOVELTY
from streamer.model.metrics import MetricDefinition

# The order here, and within each module, is the order of the score columns and of the tables in the docs.
_MODULES = (novelty, familiarity, distance, content, length, serendipity, relevance)

METRIC_FAMILIES = {
    module.__name__.rpartition(".")[2].capitalize(): find_declarations(module, Metric) for module in _MODULES
}
LIST_METRICS = [metric for family in METRIC_FAMILIES.values() for metric in family]
STATE_COLUMNS = [column for module in _MODULES for column in find_declarations(module, StateColumn)]
METRICS: dict[str, MetricDefinition] = {
    metric.name: metric for metric in (*LIST_METRICS, *EXPOSURE_METRICS, REFERENCE_NOVELTY)
}

# The summary and the web page show these metrics first, in this order.
HEADLINE_METRICS = (
    *("novelty", "serendipity", "hit_rate", "empty_share", "list_length", "unseen_share", "repeat_share"),
    *("unexpectedness", "diversity", "long_tail_share", "cold_item_share", "shadow_overlap"),
)
# For all other metrics, the better direction depends on the recommender's goal.
HIGHER_IS_BETTER = {metric.name for metric in (*METRIC_FAMILIES["Serendipity"], *METRIC_FAMILIES["Relevance"])} - {
    "shadow_overlap"
}
