"""Reads the item ids of each recommendation list."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, StringArray, compute_offsets
from streamer.columnar.hashing import compute_fingerprints
from streamer.formats import limits
from streamer.formats.decoding.elements import ITEM_ID_ALIASES, extract_ids, suggest_element_mapping
from streamer.formats.decoding.fields import FieldReader
from streamer.formats.decoding.unparsed_syntax import (
    check_ids_have_no_scores,
    compute_unparsed_syntax_mask,
    has_integer_suffixes,
)
from streamer.formats.errors import TOO_LARGE, WRONG_TYPE, RowErrors
from streamer.formats.mapping.aliases import find_by_alias
from streamer.formats.mapping.layout import get_preset_padding
from streamer.formats.mapping.paths import ALL_ELEMENTS, COMBINED_ROOT, FieldPath
from streamer.formats.mapping.rows import SplitFunction
from streamer.formats.values import raw
from streamer.formats.values.cells import replace_null_strings
from streamer.formats.values.raw import MISSING_ARRAY, Column
from streamer.messages import MessageSource, UserMessage
from streamer.settings import Settings


class ItemRules(NamedTuple):
    # Whether the id is inferred in an element that has more than an id. For Kafka messages, it must be mapped.
    infers_ids: bool
    padding: tuple[str, ...]  # The placeholder ids that fill a short list up to a fixed length.

    @classmethod
    def from_settings(cls, settings: Settings, infers_ids: bool) -> Self:
        integer_nulls = [value for value in settings.null_values if re.fullmatch(r"-?\d+", value)]
        return cls(infers_ids, (*(settings.padding or ()), *integer_nulls, *get_preset_padding(settings)))


def read_items(
    fields: FieldReader, split_column: SplitFunction, rules: ItemRules
) -> tuple[Array, RaggedArray[StringArray]]:
    """Returns each row's array length, as `raw.flatten_elements` does, and its ids. An oversized list has no ids."""
    paths = fields.layout.fields["items"]
    row_count = len(fields.rows)
    array_lengths, elements = fields.rows.read_arrays(paths, split_column) or (np.full(row_count, MISSING_ARRAY), [])
    if fields.layout.is_missing_list_empty:
        has_item_id = fields.rows.compute_presence_mask(fields.layout.fields["item_id"])
        array_lengths = np.where((array_lengths == MISSING_ARRAY) & ~has_item_id, 0, array_lengths)
    if rules.infers_ids and len(elements):
        items_path = _find_items_path(fields)
        array_lengths, elements = extract_ids(
            array_lengths, elements, ITEM_ID_ALIASES, "items", items_path, fields.errors
        )
    if fields.context.null_values:
        elements = replace_null_strings(elements, fields.context.null_values)
    if rules.infers_ids and len(elements) and not any(ALL_ELEMENTS in path for path in paths):
        items_path = _find_items_path(fields)
        check_ids_have_no_scores(array_lengths, elements, "items", items_path)
        _reject_unparsed_syntax(fields, array_lengths, elements, items_path)
    item_counts = np.maximum(array_lengths, 0)
    if len(elements) > limits.MAX_LIST_LENGTH and (is_oversized := item_counts > limits.MAX_LIST_LENGTH).any():
        fields.errors.add(is_oversized, TOO_LARGE, f"the list has more than {limits.MAX_LIST_LENGTH} items")
        elements = raw.take_rows(elements, np.flatnonzero(~np.repeat(is_oversized, item_counts)))
        item_counts[is_oversized] = 0
    element_errors = RowErrors()
    ids = fields.convert_to_ids(elements, len(elements), "an item", element_errors)
    if element_errors:
        row_indices = np.repeat(np.arange(row_count), item_counts)
        fields.errors.add_element_errors(_add_mapping_suggestion(element_errors, fields, elements), row_indices)
    return array_lengths, RaggedArray(compute_offsets(item_counts), ids)


def clear_padding(items: RaggedArray[StringArray], padding: tuple[str, ...]) -> RaggedArray[StringArray]:
    """Returns `items` with each id that is in `padding` replaced by a missing value."""
    # The cheapest test comes first. Searching UUIDs for "-1" is slow, and their length already rules it out.
    encoded_ids = items.values.values.tobytes()
    if not any(
        placeholder.encode()[:1] in encoded_ids
        and len(placeholder.encode()) + 1 in items.values.lengths
        and f"{placeholder}\0".encode() in encoded_ids
        for placeholder in padding
    ):
        return items
    is_padding = np.isin(compute_fingerprints(items.values), compute_fingerprints(StringArray.from_strings(padding)))
    return RaggedArray(items.offsets, items.values.clear_rows(is_padding)) if is_padding.any() else items


def _find_items_path(fields: FieldReader) -> FieldPath:
    """Returns the first alternative path of `items` at which a row has a value, or else the last one."""
    paths = fields.layout.fields["items"]
    return next((path for path in paths[:-1] if fields.rows.compute_presence_mask([path]).any()), paths[-1])


def _reject_unparsed_syntax(fields: FieldReader, array_lengths: Array, elements: Column, items_path: FieldPath) -> None:
    """Rejects the lists whose `elements` seem to be ids with a suffix, or parts of a printed value."""
    cause: str
    if has_integer_suffixes(array_lengths, elements):
        without_suffix = suggest_element_mapping("items", items_path, 0)
        with_suffix = suggest_element_mapping("items", items_path)
        cause = UserMessage(
            t"every item ends in -0 or -1, or in a colon and a number. If that is a click or a score, give "
            t"{without_suffix}. If it is part of the id, give {with_suffix}"
        )
        fields.errors.add(array_lengths > 0, WRONG_TYPE, cause)
    is_unparsed = compute_unparsed_syntax_mask(elements)
    if not is_unparsed.any():
        return
    cause = "items is in a syntax that cannot be parsed: save the ids as JSON, or separated by |"
    if items_path[0] != COMBINED_ROOT:
        column_type = getattr(fields.rows.read_column([items_path]), "type", None)
        if hasattr(column_type, "value_field"):
            return  # The elements of an Arrow list were not split from a string.
        verbatim_mapping = suggest_element_mapping("items", items_path)
        cause = UserMessage(t"{cause}. If the ids do contain these characters, give {verbatim_mapping}")
    row_indices = np.repeat(np.arange(len(array_lengths)), array_lengths.clip(0))
    fields.errors.add(row_indices[is_unparsed], WRONG_TYPE, cause)


def _add_mapping_suggestion(element_errors: RowErrors, fields: FieldReader, elements: Column) -> RowErrors:
    """If the first invalid element is an object or a pair, adds the mapping of its id to all errors equal to its."""
    if not isinstance(elements, raw.PythonColumn):
        return element_errors
    first_index, first_error = next(iter(element_errors.items()))
    element = elements[first_index]
    if not isinstance(element, Mapping | list):
        return element_errors
    id_step = 0 if isinstance(element, list) else find_by_alias(ITEM_ID_ALIASES, tuple(element)) or "FIELD"
    hint: MessageSource = t"give {suggest_element_mapping('items', _find_items_path(fields), id_step)}"
    if id_step == "FIELD" and all(str(key).isdigit() for key in element):
        hint = "write an array of ids, best first"
    with_suggestion = first_error._replace(cause=UserMessage(t"{first_error.cause}: {hint}"))
    return RowErrors(
        {index: with_suggestion if error == first_error else error for index, error in element_errors.items()}
    )
