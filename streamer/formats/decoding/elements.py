"""Infers where the id is in array elements that have more than an id, such as (id, score) pairs and objects."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np

from streamer.columnar.columns import Array, compute_offsets
from streamer.formats.errors import WRONG_TYPE, RowErrors
from streamer.formats.mapping.aliases import FIELD_ALIASES, find_by_alias
from streamer.formats.mapping.paths import ALL_ELEMENTS, FieldPath, format_paths
from streamer.formats.values import raw
from streamer.formats.values.raw import Column
from streamer.messages import MessageSource, Suggestion, UserMessage

ITEM_ID_ALIASES = f"{FIELD_ALIASES['item_id']} id objectid"
_RANK_ALIAS_GROUPS = (FIELD_ALIASES["rank"], "itemlistindex", "index")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*([eE]-\d+)?")
_SAMPLE_ARRAY_COUNT = 100  # The structure of a column is inferred from its first arrays.
_MAX_REPORTED_MEMBER_COUNT = 8
_ARRAY_TYPES = (list, tuple, np.ndarray)
_NO_MAPPING_HINT = "write an array of ids"


class _AmbiguousElementsError(Exception):
    """The ids cannot be located in an array."""

    def __init__(self, description: str, *id_steps: Any) -> None:
        """`description` says what the array has. `id_steps` is the likely path from an element to its id, if any."""
        self.description = description
        self.id_steps = id_steps


def suggest_element_mapping(field: str, array_path: FieldPath, *id_steps: Any) -> Suggestion:
    """Returns the setting that maps `field` to `id_steps` within each element of the array at `array_path`."""
    element_path = array_path if array_path[-1] is ALL_ELEMENTS else (*array_path, ALL_ELEMENTS)
    setting = "catalogue_fields" if field == "tags" else "list_fields"
    return Suggestion(setting, f"{field}={format_paths((*element_path, *id_steps))}")


def find_rank_members(elements: Column) -> Iterator[tuple[str, Column]]:
    """Yields the name and the values of each member of `elements` whose name is an alias of rank."""
    if isinstance(elements, raw.PythonColumn):
        first_element = _convert_record(_find_first_present(elements))
        member_names = list(first_element) if isinstance(first_element, Mapping) else []
    else:
        pa, _ = raw.import_arrow()
        member_names = [member.name for member in elements.type] if pa.types.is_struct(elements.type) else []
    for aliases in _RANK_ALIAS_GROUPS:
        if name := find_by_alias(aliases, member_names):
            objects = list(map(_convert_record, elements)) if isinstance(elements, raw.PythonColumn) else elements
            ranks = raw.get_child(objects, name)
            if ranks is not None:
                yield name, ranks


def extract_ids(
    lengths: Array, elements: Column, id_aliases: str, field: str, array_path: FieldPath, errors: RowErrors
) -> tuple[Array, Column]:
    """Returns the lengths and the flattened ids of the arrays that `lengths` and `elements` describe.

    An array may have (id, score) pairs, objects whose id member is named in `id_aliases`, or one object that maps ids
    to scores. Ambiguous arrays are added to `errors`, with a suggested mapping for `field`, which is `items` or `tags`.
    """
    if not isinstance(elements, raw.PythonColumn):
        pa, _ = raw.import_arrow()
        if not pa.types.is_nested(elements.type):
            return lengths, elements
        if pa.types.is_struct(elements.type):
            id_member = find_by_alias(id_aliases, [member.name for member in elements.type])
            if id_member:
                return lengths, raw.get_child(elements, id_member)
    values = raw.to_list(elements)
    if not any(map(_is_container_type, set(map(type, values)))):
        return lengths, values
    arrays = [values[start:end] for start, end in pairwise(compute_offsets(lengths.clip(0)).tolist())]
    if _has_batch_dimension(arrays[:_SAMPLE_ARRAY_COUNT]):
        arrays = [
            list(array[0]) if len(array) == 1 and isinstance(array[0], _ARRAY_TYPES) else array for array in arrays
        ]
    hint: MessageSource
    if _has_ambiguous_integer_pairs(arrays[:_SAMPLE_ARRAY_COUNT]):
        first_is_id, second_is_id = (suggest_element_mapping(field, array_path, index) for index in (0, 1))
        hint = _NO_MAPPING_HINT if isinstance(values[0], Mapping) else t"give {first_is_id} or {second_is_id}"
        cause = UserMessage(t"{field} has pairs of integers, and either may be the id: {hint}")
        errors.add(lengths > 0, WRONG_TYPE, cause)
    for row, array in enumerate(arrays):
        try:
            arrays[row] = _extract_array_ids(array, id_aliases)
        except _AmbiguousElementsError as error:
            suggestion = suggest_element_mapping(field, array_path, *error.id_steps)
            hint = t"map the path of the ids, as in {suggestion}" if error.id_steps else _NO_MAPPING_HINT
            errors.add([row], WRONG_TYPE, UserMessage(t"{field} has {error.description}: {hint}"))
            arrays[row] = []
    id_counts, ids = raw.flatten_elements(arrays)
    return np.where(lengths < 0, lengths, id_counts), ids


def _find_first_present(elements: Column) -> Any:
    return next((element for element in elements if element is not None), None)


def _is_container_type(value_type: type) -> bool:
    return issubclass(value_type, (*_ARRAY_TYPES, Mapping)) or _is_dataclass_or_model(value_type)


def _is_dataclass_or_model(value_type: type) -> bool:
    return hasattr(value_type, "__dataclass_fields__") or hasattr(value_type, "model_fields")


def _convert_record(element: Any) -> Any:
    """Returns a named tuple, Spark row, dataclass or Pydantic model as a dict, and any other `element` unchanged."""
    element_type = type(element)
    if element_type in (dict, list, tuple):
        return element
    if to_dict := getattr(element, "_asdict", None) or getattr(element, "asDict", None):
        return to_dict()
    if _is_dataclass_or_model(element_type):
        field_names = getattr(element_type, "__dataclass_fields__", ()) or element_type.model_fields
        return {name: getattr(element, name) for name in field_names}
    return element


def _has_batch_dimension(arrays: list[list[Any]]) -> bool:
    """Returns whether each array wraps one array of ids, like the [[40, 30, 20]] that a model returns for one user."""
    inner_arrays = [_convert_record(element) for array in arrays for element in array]
    if any(len(array) > 1 for array in arrays) or not all(isinstance(ids, _ARRAY_TYPES) for ids in inner_arrays):
        return False
    is_longer_than_pair = any(len(ids) > 2 for ids in inner_arrays)
    return is_longer_than_pair and not any(_is_fraction(value) for ids in inner_arrays for value in ids)


def _has_ambiguous_integer_pairs(arrays: list[list[Any]]) -> bool:
    """Returns whether `arrays` seem to have (rank, id) or (score, id) pairs of integers, or dicts from id to rank."""
    unzipped_arrays = list(_unzip_integer_pairs(arrays))
    if not unzipped_arrays or len(unzipped_arrays) < sum(map(bool, arrays)):
        return False
    first_columns = [first_values for first_values, _ in unzipped_arrays]
    second_columns = [second_values for _, second_values in unzipped_arrays]
    if _are_consecutive_ranks(first_columns):
        return True
    if any(isinstance(element, Mapping) for array in arrays for element in array):
        return _are_consecutive_ranks(second_columns)
    return _are_monotonic(first_columns) and not _are_monotonic(second_columns)


def _are_monotonic(columns: list[list[float]]) -> bool:
    return all(column in (sorted(column), sorted(column)[::-1]) for column in columns)


def _are_consecutive_ranks(columns: list[list[float]]) -> bool:
    """Returns whether every column counts up from 0 or 1, and one is long enough to rule out coincidence."""
    counts_up = all(column in (list(range(len(column))), list(range(1, len(column) + 1))) for column in columns)
    return counts_up and max(map(len, columns)) > 2


def _unzip_integer_pairs(arrays: list[list[Any]]) -> Iterator[tuple[list[float], list[float]]]:
    """Yields the first values and the second values of each array that consists of pairs of integers."""
    for array in filter(None, arrays):
        pairs = list(array[0].items()) if len(array) == 1 and isinstance(array[0], Mapping) else array
        if pairs and all(map(_is_integer_pair, pairs)):
            yield [float(pair[0]) for pair in pairs], [float(pair[1]) for pair in pairs]


def _is_integer_pair(pair: Any) -> bool:
    if not isinstance(_convert_record(pair), _ARRAY_TYPES) or len(pair) != 2:
        return False
    has_float_score = isinstance(pair[1], float | np.floating) and not isinstance(pair[0], float | np.floating)
    return not has_float_score and all(_is_number(value) and not _is_fraction(value) for value in pair)


def _extract_array_ids(elements: list[Any], id_aliases: str) -> list[Any]:
    """Returns the ids in one array, or raises _AmbiguousElementsError."""
    first_element = _find_first_present(elements)
    if _convert_record(first_element) is not first_element:
        return _extract_array_ids(list(map(_convert_record, elements)), id_aliases)
    if _is_ids_and_scores(elements):
        return list(elements[0])
    if not isinstance(first_element, Mapping):
        return list(map(_extract_pair_id, elements))
    member_names = tuple(first_element)
    if id_member := find_by_alias(id_aliases, member_names):
        return [element.get(id_member) if isinstance(element, Mapping) else element for element in elements]
    # Arrow gives all objects of a column the same keys, and fills the missing ones with None.
    scores_by_id = {key: score for key, score in first_element.items() if score is not None}
    is_score_map = len(elements) == 1 and all(map(_is_number, scores_by_id.values()))
    if is_score_map and not find_by_alias(FIELD_ALIASES["score"], member_names):
        return sorted(scores_by_id, key=lambda item_id: -float(scores_by_id[item_id]))
    description = f"objects with the fields {', '.join(map(str, member_names[:_MAX_REPORTED_MEMBER_COUNT]))}"
    if all(map(_is_number, member_names)):
        raise _AmbiguousElementsError(description)
    if all(isinstance(value, _ARRAY_TYPES) for value in first_element.values()):
        raise _AmbiguousElementsError(description, "FIELD", ALL_ELEMENTS)
    raise _AmbiguousElementsError(description, "FIELD")


def _is_ids_and_scores(elements: list[Any]) -> bool:
    """Returns whether `elements` is an array of ids and an array of scores, as the `implicit` library returns."""
    if len(elements) != 2 or not all(isinstance(element, _ARRAY_TYPES) for element in elements):
        return False
    ids, scores = elements
    if len(ids) != len(scores) or any(map(_is_fraction, ids)) or not all(map(_is_number, scores)):
        return False
    # Two (id, score) pairs have the same shape as two ids and two scores. Only `scores[0]` tells them apart.
    if any(map(_is_fraction, scores[:1] if len(ids) == 2 else scores)):
        return True
    return isinstance(scores, np.ndarray) and scores.dtype.kind == "f" and np.asarray(ids).dtype.kind != "f"


def _extract_pair_id(element: Any) -> Any:
    """Returns the id of an (id, score) pair or an (id,) tuple, and a scalar unchanged. Raises for any other array."""
    if not isinstance(element, _ARRAY_TYPES):
        return element
    is_score_first = len(element) == 2 and isinstance(element[0], float) and isinstance(element[1], int)
    is_pair = len(element) in (1, 2) and all(map(_is_number, element[1:]))
    if is_pair and not is_score_first and not _is_fraction(element[0]):
        return element[0]
    description = "arrays that are not (id, score) pairs"
    if not len(element) or ": " in str(element[0]):
        raise _AmbiguousElementsError(description)
    if not any(map(_is_number, element)):  # Amazon's categories are arrays of arrays.
        raise _AmbiguousElementsError(description, ALL_ELEMENTS)
    is_id_second = _is_fraction(element[0]) or (len(element) == 2 and _is_number(element[0]))
    raise _AmbiguousElementsError(description, 1 if is_id_second else 0)


def _is_fraction(value: Any) -> bool:
    """Returns whether `value` is a number, or a numeric string, with a nonzero fractional part."""
    return not isinstance(value, int) and bool(_FRACTION.fullmatch(str(value)))


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_NUMBER.fullmatch(value))
    return isinstance(value, int | float | Decimal | np.number)
