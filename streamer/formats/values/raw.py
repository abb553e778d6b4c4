"""Operations on raw columns, whose values have been parsed but not yet converted to ids, timestamps or numbers.

A column is a list of Python values, a ScannedColumn or an Arrow array. Arrow is imported on first use.
"""

import functools
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from streamer.columnar.columns import Array, compute_offsets
from streamer.formats.scanning.tape import ANY_TEXT, ARRAY, EMPTY_TEXT, NULL, OBJECT, ScannedColumn

type Column = Any
# For `isinstance`, which accepts neither a `type` alias nor type arguments. Any other column is an Arrow array.
PythonColumn = list | ScannedColumn  # type: ignore[type-arg]
# Sentinels in place of an array's length.
MISSING_ARRAY = -1
NOT_AN_ARRAY = -2

_MIN_KEY_REUSE_ROW_COUNT = 101
# An id with a score or a label: `40:0.9`, `40=0.9`, `40 -> 0.9`, `40 (0.9)` or `N40-1`. It is valid in `re` and in RE2.
_ID_WITH_NUMBER = re.compile(
    r"^(?P<id>.+?)(?:\s*(?:[:=]|->|\s\()\s*|-)(?P<number>-?[\d.]+(?:[eE][-+]?\d+)?)\)?$", re.ASCII
)


@functools.cache
def import_arrow() -> tuple[Any, Any]:
    """Returns the modules `pyarrow` and `pyarrow.compute`."""
    import pyarrow
    import pyarrow.compute

    return pyarrow, pyarrow.compute


def normalize_arrow_type(column: Column) -> Column:
    """Decodes an Arrow dictionary array, and casts the other string types to `string`, which the converters expect."""
    pa, _ = import_arrow()
    if pa.types.is_dictionary(column.type):
        value_type = column.type.value_type
        if value_type == pa.string_view():
            return normalize_arrow_type(normalize_arrow_type(column.dictionary).take(column.indices))
        return normalize_arrow_type(column.cast(value_type))
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view()) else column


def is_arrow_string(column: Column) -> bool:
    if isinstance(column, PythonColumn):
        return False
    pa, _ = import_arrow()
    return bool(column.type == pa.string())


def get_string_buffers(strings: Column) -> tuple[Array, Array]:
    """Returns the offsets of an Arrow string array, and a read-only view of the bytes from the first to the last one.

    The first offset is not 0 if `strings` is a slice.
    """
    _, offset_buffer, content_buffer = strings.buffers()
    if len(strings):
        offsets = np.frombuffer(offset_buffer, np.int32, count=len(strings) + 1, offset=4 * strings.offset)
    else:
        offsets = np.zeros(1, np.int32)
    content = np.frombuffer(content_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    content.flags.writeable = False
    return offsets, content


def has_any_byte(strings: Column, byte_values: bytes) -> bool:
    """Returns whether an Arrow string array contains one of `byte_values`. Much faster than a regular expression."""
    _, content = get_string_buffers(strings)
    content_bytes = content.tobytes()
    return any(byte_value in content_bytes for byte_value in byte_values)


def to_list(column: Column) -> list[Any]:
    if isinstance(column, ScannedColumn):
        return column.values
    return column if isinstance(column, list) else column.to_pylist(maps_as_pydicts="lossy")


def is_arrow_temporal(column: Column) -> bool:
    if isinstance(column, PythonColumn):
        return False
    pa, _ = import_arrow()
    return bool(pa.types.is_temporal(column.type))


def to_display_values(column: Column) -> list[Any]:
    """Like `to_list`, but Arrow's dates and times become strings, because they may be out of Python's range."""
    return to_list(column.cast("string") if is_arrow_temporal(column) else column)


def take_rows(column: Column, row_indices: Array) -> Column:
    return [column[row] for row in row_indices.tolist()] if isinstance(column, list) else column.take(row_indices)


def compute_presence_mask(column: Column) -> Array:
    """Returns a mask of the rows that are neither null nor an empty string. In an Arrow array, NaN counts as null."""
    if isinstance(column, ScannedColumn):
        return ~column.match_kinds(NULL | EMPTY_TEXT)
    if isinstance(column, list):
        if all(column):
            return np.ones(len(column), bool)
        flags = [value is not None and (type(value) is not str or value != "") for value in column]
        return np.frombuffer(bytearray(flags), bool)
    _, compute = import_arrow()
    is_present = (
        compute.not_equal(column, "") if is_arrow_string(column) else compute.invert(column.is_null(nan_is_null=True))
    )
    return np.array(is_present.fill_null(False))


def get_child(column: Column, step: str | int) -> Column | None:
    """Returns the member `step` of each object, or the element `step` of each array. Returns None if no row has it.

    A string that contains JSON is parsed first. A string such as `40:0.9` counts as an array of an id and a number.
    """
    if isinstance(step, str) and _has_only_scalars(column):
        return None
    if isinstance(column, ScannedColumn):
        children = None if column.has_any_kind(ANY_TEXT) else column.get_child(step)  # A string may contain JSON.
        if children is None:
            return _get_python_children(column.values, step)
        return children if children.has_any_kind(~NULL) else None
    if isinstance(column, list):
        if len(column) >= _MIN_KEY_REUSE_ROW_COUNT and type(column[0]) is dict and column[0].get(step) is not None:
            # orjson reuses one string object for equal keys. A lookup with that object compares only identities.
            shared_key = next(key for key in column[0] if key == step)
            with suppress(KeyError, TypeError):
                return [value[shared_key] for value in column]
        return _get_python_children(column, step)
    return _get_arrow_children(column, step)


def _get_arrow_children(column: Column, step: str | int) -> Column | None:
    pa, compute = import_arrow()
    if isinstance(step, int) and _is_arrow_list(column):
        lengths, flattened = flatten_elements(column)
        starts = compute_offsets(lengths.clip(0))[:-1]
        return flattened.take(pa.array(starts + step, mask=lengths <= step))
    if step in (0, 1) and is_arrow_string(column) and not has_any_byte(column, b"[{\n"):
        parts = compute.struct_field(compute.extract_regex(column, _ID_WITH_NUMBER.pattern), [step])
        return parts if parts.null_count < len(parts) else None
    if not pa.types.is_struct(column.type):
        return get_child(to_list(column), step)
    if isinstance(step, int):
        return None
    field_indices = column.type.get_all_field_indices(step)
    return normalize_arrow_type(compute.struct_field(column, field_indices[:1])) if field_indices else None


def _is_arrow_list(column: Column) -> bool:
    """Returns whether the Arrow array `column` has one of the list types."""
    return hasattr(column.type, "value_field")


def _has_only_scalars(column: Column) -> bool:
    """A quick test that no value is an object or contains one as JSON. It may return False for a column of scalars."""
    if isinstance(column, ScannedColumn):
        strings = column.to_strings()
        return strings is not None and b"{" not in strings.values.tobytes()
    if isinstance(column, list):
        try:
            return "{" not in "".join(column)
        except TypeError:
            return False
    pa, _ = import_arrow()
    return not has_any_byte(column, b"{") if is_arrow_string(column) else bool(pa.types.is_primitive(column.type))


def _get_python_children(values: list[Any], step: str | int) -> list[Any] | None:
    try:
        children = [value.get(step) for value in values]
    except AttributeError:
        children = [value.get(step) if type(value) is dict else _get_value_child(value, step) for value in values]
    return None if _are_all_none(children) else children


def _are_all_none(values: list[Any]) -> bool:
    """Checks the first and last value before counting, which usually avoids a full pass."""
    return not values or (values[0] is None and values[-1] is None and values.count(None) == len(values))


def _get_value_child(value: Any, step: str | int) -> Any:
    if value is None:
        return None
    value = _parse_embedded_json(value)
    if not isinstance(step, int):
        return value.get(step) if isinstance(value, Mapping) else None
    if isinstance(value, str) and (match := _ID_WITH_NUMBER.fullmatch(value)):
        value = match.groups()
    return value[step] if isinstance(value, list | tuple | np.ndarray) and step < len(value) else None


def _parse_embedded_json(value: Any) -> Any:
    """Parses a string that contains a JSON object or array, as producers often send. Returns other values unchanged."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def flatten_elements(column: Column) -> tuple[Array, Column]:
    """Returns the length of each row's array, and all elements as one column.

    An object counts as an array of one. The length is MISSING_ARRAY for a null, and NOT_AN_ARRAY for another scalar.
    """
    if isinstance(column, ScannedColumn) and not column.has_any_kind(ANY_TEXT):
        lengths, flattened = column.flatten_elements()
        sentinels = np.where(column.match_kinds(NULL), MISSING_ARRAY, NOT_AN_ARRAY)
        return np.where(column.match_kinds(ARRAY | OBJECT), lengths, sentinels), flattened
    return _flatten_python_elements(column) if isinstance(column, PythonColumn) else _flatten_arrow_elements(column)


def _flatten_arrow_elements(column: Column) -> tuple[Array, Column]:
    pa, compute = import_arrow()
    if pa.types.is_struct(column.type):
        return np.where(compute_presence_mask(column), 1, MISSING_ARRAY), column.drop_null()
    if not _is_arrow_list(column):
        return _flatten_python_elements(to_list(column))
    lengths = compute.list_value_length(column).cast(pa.int64()).fill_null(MISSING_ARRAY)
    return np.array(lengths), normalize_arrow_type(compute.list_flatten(column))


def _flatten_python_elements(column: list[Any] | ScannedColumn) -> tuple[Array, list[Any]]:
    if set(map(type, column)) <= {list}:
        return np.fromiter(map(len, column), np.int64, len(column)), functools.reduce(operator.iadd, column, [])
    lengths = []
    flattened: list[Any] = []
    for value in column:
        if value is None:
            lengths.append(MISSING_ARRAY)
            continue
        parsed = _parse_embedded_json(value)
        if isinstance(parsed, list | tuple | np.ndarray):
            lengths.append(len(parsed))
            flattened.extend(parsed)
        elif isinstance(parsed, Mapping):
            lengths.append(1)
            flattened.append(parsed)
        else:
            lengths.append(NOT_AN_ARRAY)
    return np.array(lengths, np.int64), flattened


def encode_dictionary(column: Column) -> tuple[list[Any], Array]:
    """Returns a dictionary of values and each row's index into it, so that each value is converted only once.

    The dictionary has duplicates if the values cannot be deduplicated safely.
    """
    if isinstance(column, ScannedColumn):
        return column.encode_dictionary() or _encode_python_values(column.values)
    if isinstance(column, list):
        return _encode_python_values(column)
    pa, _ = import_arrow()
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType) or not len(column):
        return _encode_python_values(to_list(column))
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), np.array(encoded.indices, np.int64)


def _encode_python_values(values: list[Any]) -> tuple[list[Any], Array]:
    row_count = len(values)
    if values and type(values[0]) is str and values[0] == values[-1] and values.count(values[0]) == row_count:
        return values[:1], np.zeros(row_count, np.int64)
    try:
        dictionary = list(set(values))
    except TypeError:  # A value is not hashable.
        return values, np.arange(row_count)
    if any(value in (0, 1) for value in dictionary) and len(set(map(type, values)) - {str, type(None)}) > 1:
        return values, np.arange(row_count)  # A set treats True and 1 as the same value.
    codes_by_value = {value: code for code, value in enumerate(dictionary)}
    codes = map(codes_by_value.__getitem__, values)
    if len(dictionary) <= 256:  # Each code fits in a byte.
        return dictionary, np.frombuffer(bytes(codes), np.uint8).astype(np.int64)
    return dictionary, np.fromiter(codes, np.int64, row_count)
