"""Rewrites the tables that come from declarations: `python -m docs.tables`."""

import math
import re
from dataclasses import fields
from pathlib import Path

from streamer.engine.metrics import EXPOSURE_METRICS, LIST_METRICS, STATE_COLUMNS
from streamer.engine.metrics.facts import FACTS, FEEDBACK
from streamer.engine.metrics.plan import find_required_components
from streamer.settings import Settings


def _format_table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _format_metrics(metrics):
    def format_range(metric):
        return f"{metric.low:g} and up" if metric.high == math.inf else f"{metric.low:g} to {metric.high:g}"

    rows = [
        [f"`{metric.name}`", metric.description, metric.unit, format_range(metric), metric.higher_means]
        for metric in metrics
    ]
    return _format_table(["Metric", "Description", "Unit", "Range", "Higher means"], rows)


def _format_columns():
    rows = [[f"`{name}`", "list" if fact.per_list else "item", fact.description] for name, fact in FACTS.items()]
    rows += [
        [f"`{column.name}`", "list" if column.per_user else "item", column.description] for column in STATE_COLUMNS
    ]
    return _format_table(["Column", "One value per", "Meaning"], sorted(rows))


def _format_settings(group):
    declared = {field.name: field.metadata for field in fields(group)}
    rows = [
        [
            f"`{name}`",
            f"`{metadata['default']}`" if metadata["default"] else "",
            metadata["description"] + " No flag." * metadata["secret"],
        ]
        for name, metadata in declared.items()
    ]
    return _format_table(["Setting", "Default", "Meaning"], rows)


TABLES = {
    "served metrics": _format_metrics(
        [metric for metric in LIST_METRICS if FEEDBACK not in find_required_components(metric)]
    ),
    "feedback metrics": _format_metrics(
        [metric for metric in LIST_METRICS if FEEDBACK in find_required_components(metric)]
    ),
    "columns of items": _format_columns(),
    "exposure metrics": _format_metrics(EXPOSURE_METRICS),
    **{group.__name__: _format_settings(group) for group in Settings.__bases__},
}
PAGES = [Path(__file__).with_name(name) for name in ("metrics.md", "custom-metrics.md", "settings.md")]


def refresh_tables(text):
    """Returns `text` with each table regenerated that follows a `<!-- table: NAME -->` comment."""
    return re.sub(r"(<!-- table: (.*) -->\n\n)(?:\|.*\n)*", lambda match: match[1] + TABLES[match[2]], text)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refresh_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
