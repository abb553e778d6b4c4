"""Converts the outputs of recommender libraries to rows: dicts and Series by user, top-k matrices and sparse matrices.

pandas, Polars and SciPy are optional, so this module never imports them.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamer.errors import UsageError
from streamer.formats.decoding.elements import ITEM_ID_ALIASES
from streamer.formats.inference.column_names import find_recognized_columns
from streamer.formats.mapping.aliases import find_by_alias
from streamer.formats.mapping.layout import SETTING_PREFIXES, Layout
from streamer.formats.values.raw import import_arrow
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS
from streamer.settings import Settings

_MIN_KEY_COUNT_OF_USER_DICT = 1000  # A dict with this many keys is keyed by user, whatever the keys are.
_INSPECTED_ROW_COUNT = 100


class Records(list[dict[str, Any]]):
    """Dicts that are decoded as the rows of a table, and not as messages."""


def is_frame_from(library: str, value: object) -> bool:
    """Returns whether `value` is a DataFrame of `library`, which is "pandas" or "polars"."""
    return _is_instance(value, library, "DataFrame")


def is_frame(value: object) -> bool:
    """Returns whether `value` is a pandas DataFrame, or any table that exports an Arrow stream."""
    is_series = _is_instance(value, "pandas", "Series") or _is_instance(value, "polars", "Series")
    return (hasattr(value, "__arrow_c_stream__") and not is_series) or is_frame_from("pandas", value)


def convert_to_rows(source: Any, stream: str, settings: Settings, users: Any = None) -> tuple[Any, Settings]:
    """Returns `source` as a pandas DataFrame, an Arrow table or a list of dicts, and the settings to decode it with.

    If `users` is set, `source` is a top-k matrix and `users` has the user of each of its rows.
    """
    if users is not None:
        native_rows = _convert_top_k_matrix(source, users)
    elif is_frame_from("pandas", source):
        _check_columns_are_named(source, stream, settings)
        return source, settings
    elif is_frame(source):
        return import_arrow()[0].table(source), settings
    elif hasattr(source, "tocoo"):
        native_rows = _convert_sparse_matrix(source.tocoo(), stream)
    elif _is_instance(source, "pandas", "Series"):
        if source.index.nlevels > 1:
            return source.reset_index(name=source.name or _get_weight_field(stream)), settings
        user_item_pairs = zip(source.index.tolist(), source.tolist(), strict=True)
        native_rows = _convert_items_by_user(user_item_pairs, stream, source.index)
    elif isinstance(source, Mapping):
        if _is_keyed_by_field(source, stream, settings):
            return _convert_field_dict(source), settings
        native_rows = _convert_items_by_user(source.items(), stream)
    else:
        rows = convert_to_list(source)
        if not _are_user_item_pairs(rows):
            return _convert_row_objects(rows, stream), settings
        native_rows = _convert_items_by_user(rows, stream)
    return native_rows, _make_native_settings(settings, stream)


def convert_to_list(source: Any) -> list[Any]:
    """Returns the rows of an iterable. A dict is a single row. Raises TypeError for anything else."""
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        hint = ": call collect() first" if hasattr(source, "collect") else ""
        raise TypeError(
            f"expected a pandas or Polars DataFrame, an Arrow table or dicts, not {type(source).__name__}{hint}"
        )
    return [source] if isinstance(source, Mapping) else list(source)


def check_items_are_ordered(items: Any) -> None:
    """Raises UsageError if a recommendation list is a set of several items."""
    if isinstance(items, set | frozenset) and len(items) > 1:
        raise UsageError("recommendations has a set of items, which has no order: pass a list, best first")


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, without importing the module. If the module is not loaded, its classes have no instances."""
    return module_name in sys.modules and isinstance(value, getattr(sys.modules[module_name], class_name))


def _is_collection(value: Any) -> bool:
    """Returns whether `value` is iterable, and is neither a string nor an array of zero dimensions."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _get_weight_field(stream: str) -> str:
    """Returns the native field for a number that accompanies a (user, item) pair."""
    return "value" if stream == INTERACTIONS else "score"


def _make_native_settings(settings: Settings, stream: str) -> Settings:
    """Returns the settings for rows that have native field names. Only the constants of the field mappings remain."""
    constant_mappings: dict[str, Any] = {
        setting: {field: path for field, path in getattr(settings, setting).items() if path.startswith("'")}
        for setting in ("fields", f"{SETTING_PREFIXES[stream]}_fields")
    }
    return replace(
        settings, format="native", list_format=None, interaction_filter=(), list_filter=(), **constant_mappings
    )


def _check_columns_are_named(frame: Any, stream: str, settings: Settings) -> None:
    """Raises UsageError for a pandas frame of lists that looks like a top-k matrix."""
    has_mapping = settings.fields or settings.list_fields
    if stream != INTERACTIONS and not has_mapping and frame.index.names == [None] and frame.columns.dtype.kind == "i":
        raise UsageError(
            "the columns of recommendations have no names, as in a matrix. If each row is a user's list, pass "
            "users= with the user of each row, such as the frame's index"
        )


def _is_keyed_by_field(source: Mapping[Any, Any], stream: str, settings: Settings) -> bool:
    """Returns True for a message or a dict of columns, and False for a dict that is keyed by user."""
    if not 0 < len(source) < _MIN_KEY_COUNT_OF_USER_DICT:
        return False
    field_keys = find_recognized_columns(
        [Layout.from_settings(settings, stream)], [key for key in source if isinstance(key, str)]
    )
    # If all values are collections, one user id may equal a field name by chance, so two keys must match.
    min_match_count = min(len(source), 2) if all(map(_is_collection, source.values())) else 1
    return len(field_keys) >= min_match_count


def _convert_field_dict(source: Mapping[str, Any]) -> Any:
    """Returns an Arrow table if the values are columns of equal length, and otherwise a list of one message."""
    are_columns = len(source) > 1 and all(
        _is_collection(value) and not isinstance(value, Mapping) for value in source.values()
    )
    if not are_columns or len({len(column) for column in source.values()}) > 1:
        return [source]
    return import_arrow()[0].table(dict(source))


def _are_user_item_pairs(rows: list[Any]) -> bool:
    """Returns whether each row is a (user, items) tuple, as from `items()` of a dict that is keyed by user."""
    return bool(rows) and all(
        type(row) is tuple and len(row) == 2 and not _is_collection(row[0]) and _is_collection(row[1]) for row in rows
    )


def _convert_row_objects(rows: list[Any], stream: str) -> list[Any]:
    """Converts named tuples and NumPy records to dicts. Raises UsageError if the rows have no field names."""
    if rows and hasattr(rows[0], "_asdict"):
        rows = [row._asdict() for row in rows]
    elif rows and isinstance(rows[0], np.void) and rows[0].dtype.names:
        rows = [dict(zip(row.dtype.names, row.tolist(), strict=True)) for row in rows]
    # A message may itself be a list of dicts, as in Gorse's format.
    events = (event for row in rows[:_INSPECTED_ROW_COUNT] for event in (row[:1] if isinstance(row, list) else [row]))
    if rows and not any(isinstance(event, Mapping) for event in events) and _is_collection(rows[0]):
        remedy = "a sparse matrix of users by items" if stream == INTERACTIONS else "users= with the user of each row"
        raise UsageError(
            f"the rows of {stream} have no field names, as in a matrix: pass {remedy}, "
            "or a frame with the columns user_id and item_id"
        )
    return rows


def _convert_items_by_user(pairs: Iterable[tuple[Any, Any]], stream: str, series_index: Any = None) -> Any:
    """Converts (user, items) pairs to native rows. `items` may also be a single item.

    Lists that come from a pandas Series become a DataFrame with its `series_index`, which the result of `score` keeps.
    """
    rows = [(user, _normalize_items(items, stream) if _is_collection(items) else items) for user, items in pairs]
    if stream == INTERACTIONS:
        return Records(
            {"user_id": user, "item_id": item, "value": value}
            for user, items in rows
            for item, value in _pair_items_with_values(items)
        )
    # If each user has one row, a string is a complete list. Otherwise it is one item of a list that spans several rows.
    has_one_row_per_user = series_index is None or series_index.is_unique
    has_lists = any(_is_collection(items) or (has_one_row_per_user and isinstance(items, str)) for _, items in rows)
    item_field = "items" if has_lists else "item_id"
    if series_index is None:
        return Records({"user_id": user, item_field: items} for user, items in rows)
    return sys.modules["pandas"].DataFrame(rows, index=series_index, columns=["user_id", item_field], dtype=object)


def _normalize_items(items: Any, stream: str) -> Any:
    """Converts one user's collection of items to a list, or to a mapping from item to score."""
    if _is_instance(items, "pandas", "Series") and _is_indexed_by_item(items):
        return items.to_dict()
    if stream != INTERACTIONS:
        check_items_are_ordered(items)
    if is_frame(items):
        return import_arrow()[0].table(items).to_pylist()
    if isinstance(items, Mapping):
        return items
    return items.tolist() if hasattr(items, "tolist") else list(items)


def _is_indexed_by_item(series: Any) -> bool:
    """Returns True if a pandas Series maps items to scores, and False if its values are the items.

    Raises UsageError if both are possible.
    """
    if series.dtype.kind not in "fiu" or find_by_alias(ITEM_ID_ALIASES, [series.name]):
        return False
    has_id_index = series.index.dtype.kind not in "iu" or find_by_alias(ITEM_ID_ALIASES, series.index.names)
    if has_id_index or _has_fractions(series):
        return True
    if series.index.tolist() == list(range(len(series))):
        return False
    raise UsageError(
        "a user's Series has integers both as its values and as its index: pass series.tolist() if the values "
        "are the items, or series.to_dict() if they are their scores"
    )


def _has_fractions(numbers: Any) -> bool:
    return bool((numbers % 1 > 0).any())


def _pair_items_with_values(items: Any) -> Iterable[tuple[Any, Any]]:
    """Returns (item, value) pairs from a mapping, a list or a single item. An item without a value gets None."""
    if isinstance(items, Mapping):
        return items.items()
    return [
        (item[0], item[1]) if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
        for item in (items if isinstance(items, list) else [items])
    ]


def _convert_top_k_matrix(matrix: Any, users: Any) -> Any:
    """`matrix` has a row of item ids for each of `users`, or is the (ids, scores) pair that `implicit` returns."""
    is_dense = _is_collection(matrix) and not isinstance(matrix, Mapping) and not hasattr(matrix, "tocoo")
    if not is_dense or not _is_collection(users):
        raise UsageError("users= names the rows of a matrix of item ids, so both must be arrays or lists")
    if not hasattr(matrix, "__len__"):
        matrix = list(matrix)
    if isinstance(matrix, tuple | list) and len(matrix) == 2 and all(getattr(part, "ndim", 0) == 2 for part in matrix):
        matrix = next((part for part in matrix if "float" not in str(part.dtype)), matrix[0])  # Selects the ids.
    user_ids = users.tolist() if hasattr(users, "tolist") else list(users)
    if len(user_ids) != len(matrix):
        raise UsageError(f"recommendations has {len(matrix):,} rows, but users has {len(user_ids):,}")
    if not hasattr(matrix, "__array__"):
        return _convert_items_by_user(zip(user_ids, matrix, strict=True), RECOMMENDATIONS)

    is_masked = np.ma.getmask(matrix)
    item_ids = np.asarray(matrix)
    has_mixed_user_types = len(set(map(type, user_ids))) > 1
    if item_ids.ndim != 2 or item_ids.dtype == object or has_mixed_user_types:  # Arrow cannot represent these.
        item_lists = np.ma.array(item_ids, mask=is_masked).tolist()
        return _convert_items_by_user(zip(user_ids, item_lists, strict=True), RECOMMENDATIONS)
    if item_ids.dtype.kind == "f" and _has_fractions(item_ids):
        raise UsageError("recommendations has scores, not item ids: pass np.argsort(-scores, axis=1)[:, :k]")
    if item_ids.dtype in (np.uint32, np.uint64):  # In an unsigned type, the padding value -1 wraps to the maximum.
        is_masked = is_masked | (item_ids == np.iinfo(item_ids.dtype).max)
    pa, _ = import_arrow()
    flat_ids = pa.array(item_ids.ravel(), mask=np.ravel(is_masked) if np.any(is_masked) else None)
    offsets = np.arange(len(item_ids) + 1) * item_ids.shape[1]
    return pa.table({"user_id": user_ids, "items": pa.LargeListArray.from_arrays(offsets, flat_ids)})


def _convert_sparse_matrix(coo_matrix: Any, stream: str) -> Any:
    """The row index is the user id, and the column index is the item id. Explicitly stored zeros are omitted."""
    is_nonzero = coo_matrix.data != 0
    columns = {
        "user_id": coo_matrix.row,
        "item_id": coo_matrix.col,
        _get_weight_field(stream): coo_matrix.data.astype(float),
    }
    return import_arrow()[0].table({name: column[is_nonzero] for name, column in columns.items()})
