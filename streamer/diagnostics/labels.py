"""Detects a configured label that no list has, which nearly always means that its name is misspelled."""

from collections.abc import Iterable, Sequence

from streamer.messages import Suggestion, UserMessage
from streamer.model.events import UNKNOWN_LABEL
from streamer.model.report import Report
from streamer.settings import Settings

_DEFAULT_LABELS = Settings().labels  # Many logs have neither of these, so their absence is not reported.


def find_missing_labels(report: Report, min_list_count: int = 1) -> dict[str, str]:
    """Returns a warning, by name, for each label, item label and shadow model that no list has.

    Returns none while the report has fewer than `min_list_count` lists.
    """
    if sum(segment.lists for segment in report.segments) < max(min_list_count, 1):
        return {}
    label_names = list(report.segments[0].labels)
    warnings = find_unknown_labels(label_names, [list(segment.labels.values()) for segment in report.segments])
    for label in report.item_labels:
        listed_groups = {group.group for group in report.groups if group.item_label == label and group.items}
        if listed_groups == {UNKNOWN_LABEL}:
            warnings[label] = UserMessage(
                t"no listed item has the item label {label}, in its list or in the catalogue: check the name, or map "
                t"it with {Suggestion('list_fields', f'{label}=PATH')} or "
                t"{Suggestion('catalogue_fields', f'{label}=PATH')}"
            )
    for model in set(report.shadow_models) - {segment.labels.get("model") for segment in report.segments}:
        warnings[model] = f"shadow_models names {model}, but no list has that model"
    return warnings


def find_unknown_labels(label_names: Sequence[str], segment_labels: Iterable[Sequence[str]]) -> dict[str, str]:
    """Returns a warning for each label that is unknown in every segment. `segment_labels` has each one's values."""
    return {
        name: UserMessage(
            t"no list has the label {name}, so it is always {UNKNOWN_LABEL}: check the name, or map it with "
            t"{Suggestion('list_fields', f'{name}=PATH')}"
        )
        for name, values in zip(label_names, zip(*segment_labels, strict=True), strict=False)
        if set(values) == {UNKNOWN_LABEL} and tuple(label_names) != _DEFAULT_LABELS
    }
