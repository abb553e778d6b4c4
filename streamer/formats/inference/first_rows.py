"""Completes a layout from the first rows of a file or frame, where the column names are not enough."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamer.errors import AmbiguousInputError
from streamer.formats.inference.column_names import is_hour_column
from streamer.formats.mapping.layout import SETTING_PREFIXES, Layout
from streamer.formats.mapping.paths import ALL_ELEMENTS, COMBINED_ROOT, VALUE_ROOT, Condition, FieldPath, format_paths
from streamer.formats.mapping.rows import Rows
from streamer.formats.values import raw
from streamer.formats.values.cells import SEPARATORS
from streamer.messages import Suggestion
from streamer.model.events import INTERACTIONS
from streamer.settings import Settings

_SAMPLE_ROW_COUNT = 1000
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_EPOCH_OR_TIME_AFTER_MIDNIGHT = re.compile(r"\d{9}|[ T](?!0?0:00(:00)?(?![:\d]))\d\d?:\d\d")
_ARRAY_LITERAL = re.compile(r"(\w+\()?\[.*\](, ?\w+=.*)?\)?|\{.*,.*\}|\(.*,.*\)", re.DOTALL)
_COLLECTION_NAME = re.compile(r"hist|seq|basket|list|(item|click|id|product|rec)s$", re.IGNORECASE)
# A number with thousands separators. A digit group with a leading zero is unlikely to be an id.
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([, ]\d{3})?[, ]0\d\d")
_ID_LIKE = re.compile(r"[A-Za-z_-]{0,8}\d[\w.-]*")


def fit_to_rows(layouts: Sequence[Layout], rows: Rows, settings: Settings, source: str) -> list[Layout]:
    """Returns the layouts, adapted to the values in `rows`. `source` names the input in messages.

    Raises AmbiguousInputError if a column may have several items in each cell.
    """
    rows = rows.filter_rows(np.arange(len(rows)) < _SAMPLE_ROW_COUNT)
    fitted_layouts = []
    for layout in layouts:
        fitted_layout = _infer_timestamp_columns(layout, rows)
        fitted_layout = _infer_array_columns(fitted_layout, rows, settings, source)
        fitted_layouts.append(_add_item_label_paths(fitted_layout))
    if len(fitted_layouts) == 2:
        interaction_layout, list_layout = fitted_layouts
        return [_infer_interaction_filter(interaction_layout, list_layout, rows), list_layout]
    return fitted_layouts


def _add_item_label_paths(layout: Layout) -> Layout:
    """Also looks for each item label in the elements of the items array, even if that array was not mapped."""
    array_paths = [
        path for path in layout.fields.get("items", ()) if path[0] == VALUE_ROOT and ALL_ELEMENTS not in path
    ]
    item_labels = {
        name: (
            *paths,
            *((*array_path, ALL_ELEMENTS, name) for array_path in array_paths if (VALUE_ROOT, name) in paths),
        )
        for name, paths in layout.item_labels.items()
    }
    return replace(layout, item_labels=item_labels) if item_labels else layout


def _find_field_values(layout: Layout, field: str, rows: Rows) -> tuple[FieldPath, list[Any]]:
    """Returns the first path of `field` that has values, and those values."""
    for path in layout.fields[field]:
        column = rows.read_column([path])
        if column is not None and (has_value := raw.compute_presence_mask(column)).any():
            return path, raw.to_display_values(raw.take_rows(column, np.flatnonzero(has_value)))
    return (), []


def _infer_timestamp_columns(layout: Layout, rows: Rows) -> Layout:
    """Combines a date column with a time column only if the latter has just the time of day, or the hour."""
    paths = layout.fields["timestamp"]
    combined_path = next((path for path in paths if path[0] == COMBINED_ROOT), None)
    if "timestamp" in layout.user_mapped or not combined_path:
        return layout
    _, date_path, time_path, *_ = combined_path
    times = rows.read_column([time_path])
    is_combined = times is not None and any(_TIME_OF_DAY.match(str(time)) for time in raw.to_display_values(times))
    if is_combined:
        combined_path = (COMBINED_ROOT, date_path, time_path)  # A time of day needs no columns for minutes and seconds.
    elif (
        times is not None
        and len(time_path) == 2
        and is_hour_column(time_path[1])
        and raw.compute_presence_mask(times).any()
    ):
        date_column = rows.read_column([date_path])
        dates = [] if date_column is None else raw.to_display_values(date_column)
        is_combined = not any(_EPOCH_OR_TIME_AFTER_MIDNIGHT.search(str(date)) for date in dates)
    paths = (combined_path,) if is_combined else tuple(path for path in paths if path[0] != COMBINED_ROOT)
    return replace(layout, fields=layout.fields | {"timestamp": paths})


def _is_array(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_ARRAY_LITERAL.fullmatch(value))
    return isinstance(value, list | tuple | np.ndarray | Mapping)


def _are_arrays(values: list[Any]) -> bool:
    """Returns whether most values are arrays, or some are and each of the others looks like a single id."""
    other_values = [value for value in values if not _is_array(value)]
    array_count = len(values) - len(other_values)
    return array_count > len(values) / 2 or (
        array_count > 0 and all(_ID_LIKE.fullmatch(str(value)) for value in other_values)
    )


def _infer_array_columns(layout: Layout, rows: Rows, settings: Settings, source: str) -> Layout:
    """Adapts the layout if the item_id column has a user's history, or a complete list, in each cell."""
    is_list_stream = layout.stream != INTERACTIONS
    if is_list_stream and rows.compute_presence_mask(layout.fields["items"]).any():
        rank_path, ranks = _find_field_values(layout, "rank", rows)
        if layout.infers_ranks and _are_arrays(ranks):
            return replace(layout, fields=layout.fields | {"ranks": (*layout.fields["ranks"], rank_path)})
        return layout
    item_path, item_ids = _find_field_values(layout, "item_id", rows)
    are_numbers = set(map(type, item_ids)) <= {int, float}
    if are_numbers or all(isinstance(item_id, str) and item_id.isalnum() for item_id in item_ids):
        return layout
    if not _are_arrays(item_ids):
        _check_cells_are_single_ids(layout, item_path, item_ids, settings, source)
        return layout
    if is_list_stream:
        rank_path, ranks = _find_field_values(layout, "rank", rows)
        if _are_arrays(ranks):
            element_paths = {"item_id": ((*item_path, ALL_ELEMENTS),), "rank": ((*rank_path, ALL_ELEMENTS),)}
            return replace(layout, fields=layout.fields | element_paths, user_mapped=layout.user_mapped | {"rank"})
        return replace(layout, fields=layout.fields | {"items": (item_path,), "item_id": ()})
    if any(isinstance(item_id, Mapping) for item_id in item_ids):
        return layout
    columns = {field: _find_field_values(layout, field, rows) for field in ("item_id", "timestamp", "event", "value")}
    element_paths = {
        field: ((*path, ALL_ELEMENTS),) for field, (path, values) in columns.items() if _are_arrays(values)
    }
    return replace(layout, fields=layout.fields | element_paths)


def _check_cells_are_single_ids(
    layout: Layout, path: FieldPath, values: list[Any], settings: Settings, source: str
) -> None:
    """Raises AmbiguousInputError if the cells look like ids joined by a separator.

    One id may contain a space or a comma, so a separator alone is not enough evidence.
    """
    cells = [value for value in values if isinstance(value, str) and value not in settings.null_values]
    separators = [settings.item_separator] if settings.item_separator else SEPARATORS
    separator = next((separator for separator in separators if any(separator in cell for cell in cells)), None)
    if not separator:
        return
    split_cells = [[token.strip() for token in cell.split(separator)] for cell in cells]
    token_counts = set(map(len, split_cells))
    are_id_sequences = (len(token_counts) > 1 or min(token_counts) > 3) and all(
        _ID_LIKE.fullmatch(token) for tokens in split_cells for token in tokens
    )
    # A title has a space after its commas, and few titles have more than two parts.
    are_word_sequences = (
        len(token_counts) > 2 and separator != " " and not any(f"{separator} " in cell for cell in cells)
    )
    are_sequences = (
        are_id_sequences
        or are_word_sequences
        or _do_first_and_last_tokens_overlap(split_cells, separator, cells)
        or _COLLECTION_NAME.search(str(path[-1]))
    )
    if are_sequences and sum(len(tokens) > 1 for tokens in split_cells) >= len(split_cells) / 10:
        mapping = (
            f"item_id={format_paths((*path, ALL_ELEMENTS))}"
            if layout.stream == INTERACTIONS
            else f"items={format_paths(path)}"
        )
        raise AmbiguousInputError(
            t"in {source}, {format_paths(path)} seems to have several items in a cell, "
            t"separated by {separator!r}. If so, give "
            t"{Suggestion(f'{SETTING_PREFIXES[layout.stream]}_fields', mapping)}. "
            t"If a cell is one id, set item_separator "
            t"to a character that no id has"
        )


def _do_first_and_last_tokens_overlap(split_cells: list[list[str]], separator: str, cells: list[str]) -> bool:
    """In histories, the same ids occur first and last. The parts of a compound id, such as shop and article, do not."""
    if separator in ", " and any(_GROUPED_NUMBER.fullmatch(cell) for cell in cells):
        return False
    all_tokens = {token for tokens in split_cells for token in tokens}
    if not all(map(_ID_LIKE.fullmatch, all_tokens)) and any(" " in cell for cell in cells):
        return False
    first_tokens = {tokens[0] for tokens in split_cells if tokens[0] != tokens[-1]}
    last_tokens = {tokens[-1] for tokens in split_cells if tokens[0] != tokens[-1]}
    return len(first_tokens & last_tokens) > max(len(first_tokens), len(last_tokens)) / 10


def _infer_interaction_filter(interaction_layout: Layout, list_layout: Layout, rows: Rows) -> Layout:
    """Reads a list's row as interactions too, if the user has mapped item_id to a column that only such rows fill."""
    if interaction_layout.conditions or list_layout.conditions or "item_id" not in interaction_layout.user_mapped:
        return interaction_layout
    click_paths = interaction_layout.fields["item_id"]
    is_list = rows.compute_presence_mask(list_layout.fields["items"])
    if not is_list.any() or (rows.compute_presence_mask(click_paths) & ~is_list).any():
        return interaction_layout
    return replace(interaction_layout, conditions=(Condition(click_paths, None, False),))
