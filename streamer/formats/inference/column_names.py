"""Fits a layout to the column names of a file or frame, so that common names need no mapping."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from streamer.errors import MissingColumnError
from streamer.formats.mapping.aliases import FIELD_ALIASES, normalize_name
from streamer.formats.mapping.layout import SETTING_PREFIXES, Layout
from streamer.formats.mapping.paths import (
    ALL_ELEMENTS,
    COMBINED_ROOT,
    VALUE_ROOT,
    FieldPath,
    format_paths,
    list_source_paths,
)
from streamer.messages import MessageSource, Suggestion
from streamer.model.events import INTERACTIONS

CONSTANT_TIMESTAMP_MAPPING = (
    "timestamp='2026-03-01 12:00'"  # The mapping that is suggested for input without timestamps.
)

# A wide table has a numbered column for each rank of a list. These are common normalized names, without the numbers.
_WIDE_COLUMN_STEMS = [*f"rec recs reco recommendation top {FIELD_ALIASES['item_id']} rank pos position".split(), ""]
_HOUR_COLUMN_NAMES = ("hour", "hr", "hourofday", "eventhour")
_MAX_SHOWN_NAME_COUNT = 30
_MAX_SHOWN_NAME_LENGTH = 40

type _FieldPaths = dict[str, tuple[FieldPath, ...]]


def fit_to_columns(layout: Layout, column_names: Sequence[str]) -> Layout:
    """Returns a layout for these columns. A field with no column of its name is looked up by its aliases."""
    # Layouts that differ only in the order of their labels are equal, so the orders are part of the cache key.
    return _fit_to_columns_cached(layout, tuple(column_names), tuple(layout.labels), tuple(layout.item_labels))


@functools.lru_cache(256)
def _fit_to_columns_cached(layout: Layout, column_names: tuple[str, ...], *_label_orders: tuple[str, ...]) -> Layout:
    names_by_normalized = {normalize_name(name): name for name in reversed(column_names)}

    def resolve_path(path: FieldPath) -> FieldPath:
        if path[0] == COMBINED_ROOT:
            return (COMBINED_ROOT, *map(resolve_path, path[1:]))
        if path[0] != VALUE_ROOT or path[1:2] == (ALL_ELEMENTS,) or (path[1:] and path[1] in column_names):
            return path
        path_text = format_paths(path)
        if path_text.endswith("*"):
            return _combine_numbered_columns(normalize_name(path_text), column_names) or path
        # The column's name may differ in case, or be a flattened path.
        column_name = names_by_normalized.get(normalize_name(path_text))
        return (VALUE_ROOT, column_name) if column_name and ALL_ELEMENTS not in path[:-1] else path

    def resolve_paths(paths: tuple[FieldPath, ...]) -> tuple[FieldPath, ...]:
        return tuple(dict.fromkeys(candidate for path in paths for candidate in (resolve_path(path), path)))

    fields = {field: resolve_paths(paths) for field, paths in layout.fields.items()}
    labels = {label: resolve_paths(paths) for label, paths in layout.labels.items()}
    item_labels = {label: resolve_paths(paths) for label, paths in layout.item_labels.items()}
    conditions = tuple(condition._replace(paths=resolve_paths(condition.paths)) for condition in layout.conditions)

    used_paths = {path for field, paths in (fields | labels).items() if field != "request_id" for path in paths}
    for field, paths in (fields | labels).items():
        if field not in layout.user_mapped and paths == ((VALUE_ROOT, field),) and field not in column_names:
            aliases = FIELD_ALIASES.get(field, "").split()
            alias_paths = [
                (VALUE_ROOT, names_by_normalized[alias]) for alias in aliases if alias in names_by_normalized
            ]
            unused_paths = [path for path in alias_paths if path not in used_paths]
            (fields if field in fields else labels)[field] = (*paths, *unused_paths[:1])
    if "timestamp" not in layout.user_mapped:
        fields["timestamp"] += _combine_date_and_time_columns(fields["timestamp"], names_by_normalized)
    if "items" in fields:
        fields["items"] += _find_wide_items_path(fields, column_names)

    has_ranks = _has_field(fields, "rank", column_names)
    return replace(
        layout,
        fields=fields,
        labels=labels,
        item_labels=item_labels,
        conditions=conditions,
        needs_rank=layout.needs_rank and (_has_field(fields, "items", column_names) or has_ranks),
        has_ranks=has_ranks,
    )


def _find_wide_items_path(fields: _FieldPaths, column_names: Sequence[str]) -> tuple[FieldPath, ...]:
    """Returns one path that combines the numbered item columns of a wide table, or no path."""
    if not _has_field(fields, "user_id", column_names):
        return ()
    if _has_field(fields, "items", column_names) or _has_field(fields, "rank", column_names):
        return ()
    has_item_id = _has_field(fields, "item_id", column_names)
    for stem in _WIDE_COLUMN_STEMS:
        if (stem or not has_item_id) and (path := _combine_numbered_columns(stem, column_names)):
            return (path,)
    return ()


def _combine_numbered_columns(stem: str, column_names: Sequence[str]) -> FieldPath:
    """Returns the path that combines the columns named `stem` with 1, 2, 3 or 0, 1, 2 in that order, or ()."""
    names_by_number = {}
    for name in column_names:
        normalized_name = normalize_name(name)
        suffix = normalized_name.removeprefix(stem)
        if normalized_name.startswith(stem) and suffix.isdecimal():
            names_by_number[int(suffix)] = name
    numbers = sorted(names_by_number)
    is_consecutive = len(numbers) > 1 and numbers[0] <= 1 and numbers[-1] - numbers[0] < len(numbers)
    return (COMBINED_ROOT, *((VALUE_ROOT, names_by_number[number]) for number in numbers)) if is_consecutive else ()


def _combine_date_and_time_columns(
    paths: tuple[FieldPath, ...], names_by_normalized: dict[str, str]
) -> tuple[FieldPath, ...]:
    """Returns one path that combines two columns such as event_date and time, if either is among `paths`."""
    mapped_names = [
        name for name in (normalize_name(format_paths(path)) for path in paths) if name in names_by_normalized
    ]
    stems = [name[: -len("date")] for name in mapped_names if name.endswith(("date", "time"))]
    date_names = [*(stem + "date" for stem in stems), "date", "day", "eventdate"]
    time_names = [
        *(stem + "time" for stem in stems),
        "time",
        "timeofday",
        *_HOUR_COLUMN_NAMES,
        "eventtime",
        "timestamp",
    ]
    date_name = next((name for name in date_names if name in names_by_normalized), None)
    time_name = next((name for name in time_names if name in names_by_normalized), None)
    if not date_name or not time_name or not {date_name, time_name} & set(mapped_names):
        return ()
    names = [date_name, time_name]
    if time_name in _HOUR_COLUMN_NAMES:
        names += takewhile(names_by_normalized.__contains__, ("minute", "second"))
    return ((COMBINED_ROOT, *((VALUE_ROOT, names_by_normalized[name]) for name in names)),)


def is_hour_column(column_name: str) -> bool:
    return normalize_name(column_name) in _HOUR_COLUMN_NAMES


def fit_to_keys(layout: Layout, keys: Sequence[str]) -> Layout:
    """Like `fit_to_columns`, for JSON objects.

    A layout that already fits is returned unchanged, so that a dump of a topic is read as the worker reads the topic.
    """
    has_items = layout.stream == INTERACTIONS or _has_field(layout.fields, "items", keys)
    return layout if has_items and _find_missing_field(layout, keys) is None else fit_to_columns(layout, keys)


def needs_aliases(layout: Layout, keys: Sequence[str]) -> bool:
    """Returns whether dicts with these keys cannot be read as messages, but can as the rows of a table."""
    has_list = "items" not in layout.fields or any(
        _has_field(layout.fields, field, keys) for field in ("items", "rank")
    )
    if _find_missing_field(layout, keys) is None and (has_list or not layout.needs_rank):
        return False
    fitted_layout = fit_to_columns(layout, keys)
    return _find_missing_field(fitted_layout, keys) is None and _has_field(fitted_layout.fields, "user_id", keys)


def find_recognized_columns(layouts: Sequence[Layout], column_names: Sequence[str]) -> set[str]:
    """Returns the names of the columns that the layouts would read once they are fitted."""
    return get_mapped_columns([fit_to_columns(layout, column_names) for layout in layouts], column_names)


def get_mapped_columns(fitted_layouts: Iterable[Layout], column_names: Sequence[str]) -> set[str]:
    """Returns the names of the columns that the layouts read."""
    mapped_names = (_get_column_name(path) for layout in fitted_layouts for path in layout.mapped_paths)
    return {name for name in mapped_names if name in column_names}


def find_nullable_columns(fitted_layouts: Iterable[Layout], column_names: Sequence[str]) -> set[str]:
    """Returns the columns in which an empty cell matters, because a filter tests it or a fallback column follows."""
    nullable_paths: list[FieldPath] = []
    for layout in fitted_layouts:
        nullable_paths += [
            path for condition in layout.conditions if condition.values is None for path in condition.paths
        ]
        for paths in (layout.fields | layout.labels).values():
            if len(paths) > 1:
                nullable_paths += [path for path in paths if _has_path(path, column_names)][:-1]
    return {name for name in map(_get_column_name, nullable_paths) if name in column_names}


def require_columns(fitted_layout: Layout, column_names: Sequence[str], source: str) -> None:
    """Raises MissingColumnError if the layout needs a column that is not among `column_names`."""
    field = _find_missing_field(fitted_layout, column_names) or _find_missing_optional_field(
        fitted_layout, column_names
    )
    if not field:
        return
    setting = f"{SETTING_PREFIXES[fitted_layout.stream]}_fields"
    alternative: MessageSource = "choose a format"
    if field == "timestamp":
        alternative = t"give all rows one timestamp, as in {Suggestion(setting, CONSTANT_TIMESTAMP_MAPPING)}"
    elif field == "user_id" and fitted_layout.stream != INTERACTIONS:
        alternative = t"declare the lists anonymous with {Suggestion(setting, 'user_id=none')}"
    elif field == "items":
        stems = [
            name[:-1] for name in column_names if _combine_numbered_columns(normalize_name(name[:-1]), column_names)
        ]
        if stems:
            alternative = t"read a column for each rank with {Suggestion(setting, f'items={stems[0]}*')}"
    paths = fitted_layout.fields | fitted_layout.labels
    description = f"{field} at {format_paths(*paths[field])}" if field in fitted_layout.user_mapped else field
    raise MissingColumnError(
        t"{source} has no column for {description}; it has {format_column_names(column_names)}. "
        t"Map it with {Suggestion(setting, f'{field}=COLUMN')}, or {alternative}"
    )


def format_column_names(column_names: Sequence[str]) -> str:
    """Returns a list of the names for a message, of bounded length."""
    return ", ".join(repr(name[:_MAX_SHOWN_NAME_LENGTH]) for name in column_names[:_MAX_SHOWN_NAME_COUNT])


def has_column(layout: Layout, field: str, column_names: Sequence[str]) -> bool:
    """Returns whether `field` can be read from these columns, under its name or an alias."""
    return _has_field(fit_to_columns(layout, column_names).fields, field, column_names)


def _find_missing_field(layout: Layout, column_names: Sequence[str]) -> str | None:
    """Returns the first required field that has no column. Some fields can be replaced by an alternative."""
    required = [("item_id",), ("user_id", "request_id")] if layout.stream == INTERACTIONS else [("items", "item_id")]
    for alternatives in (*required, ("timestamp",)):
        if not any(_has_field(layout.fields, field, column_names) for field in alternatives):
            return alternatives[0]
    return None


def _find_missing_optional_field(layout: Layout, column_names: Sequence[str]) -> str | None:
    """Returns a field that the user has mapped but that has no column, or user_id if nothing identifies a row."""
    paths = layout.fields | layout.labels
    # The setting `fields` applies to both streams, and may map these three for only one of them.
    for field in sorted(layout.user_mapped - {"item_id", "items", "request_id"}):
        if paths[field] and not _has_field(paths, field, column_names):
            return field
    if paths["user_id"] and not any(_has_field(paths, field, column_names) for field in ("user_id", "request_id")):
        return "user_id"
    return None


def _has_field(fields: _FieldPaths, field: str, column_names: Sequence[str]) -> bool:
    return any(_has_path(path, column_names) for path in fields.get(field, ()))


def _has_path(path: FieldPath, column_names: Sequence[str]) -> bool:
    """Returns whether every column that `path` reads is among `column_names`."""
    return all(
        source[0] != VALUE_ROOT or _get_column_name(source) in column_names for source in list_source_paths(path)
    )


def _get_column_name(path: FieldPath) -> str:
    """Returns the top-level column that `path` reads, or "" if it reads none."""
    return next((str(step) for step in path[1:] if step is not ALL_ELEMENTS), "") if path[0] == VALUE_ROOT else ""
