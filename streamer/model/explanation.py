"""The scores of one list, item by item. These classes are public API, and their field names are JSON keys."""

from dataclasses import dataclass, field

type ValuesByMetric = dict[str, float | None]

# The printed table has a column for each of these, and for each custom metric.
_PRINTED_METRICS = ("novelty", "distance_min", "unexpectedness", "content_distance_min", "serendipity")


@dataclass(frozen=True)
class ItemExplanation:
    item: str
    title: str | None
    popularity: int  # the number of users who have interacted with the item
    ahead: int  # the number of more popular items
    last_seen: int | None  # when this user last interacted with the item, in epoch milliseconds
    nearest: str | None  # the profile item that gives distance_min; None if none has co-occurred with this item
    nearest_by_content: str | None  # the profile item that gives content_distance_min
    values: ValuesByMetric  # at serving time; the list's score is their mean, or their sum for a metric that is one
    relevant: bool | None  # None if the list has not settled, or if feedback could not have reached it
    gains: ValuesByMetric  # of the feedback metrics; the list's score is their sum


@dataclass(frozen=True)
class Explanation:
    """Printing it gives a table."""

    request_id: str | None
    user_id: str | None
    timestamp: int
    labels: dict[str, str]
    users: int  # the number of users with any interaction in the history
    known_items: int
    profile: tuple[str, ...]  # from oldest to latest
    scores: ValuesByMetric
    items: tuple[ItemExplanation, ...]
    _custom_metrics: frozenset[str] = field(default=frozenset(), repr=False)  # The underscore keeps it out of JSON.

    def __str__(self) -> str:
        metrics = [name for name in self.scores if name in _PRINTED_METRICS or name in self._custom_metrics]
        rows = [["item", "popularity", "seen", "nearest", "relevant", *metrics, "title"]]
        for item in self.items:
            facts = item.item, item.popularity, item.last_seen is not None, item.nearest, item.relevant
            metric_values = map((item.values | item.gains).get, metrics)
            rows.append([*map(_format_cell, (*facts, *metric_values)), item.title or ""])
        rows.append(["(list)", "", "", "", "", *(_format_cell(self.scores[name]) for name in metrics), ""])
        nonempty_columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded_columns = [[cell.ljust(max(map(len, column))) for cell in column] for column in nonempty_columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded_columns, strict=True))


def _format_cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.3f}"
        case _:
            return str(value)
