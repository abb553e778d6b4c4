"""Reads the `item_labels` of each listed item, such as the candidate source that it came from."""

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, StringArray, make_empty_string_lists
from streamer.formats.decoding.fields import FieldReader
from streamer.formats.mapping.paths import FieldPath
from streamer.formats.mapping.rows import SplitFunction
from streamer.formats.values.labels import Categorical, join_categories
from streamer.formats.values.raw import MISSING_ARRAY
from streamer.model.events import LABEL_SEPARATOR


def read_item_labels(
    fields: FieldReader, items: RaggedArray[StringArray], is_fragment: Array, split_column: SplitFunction
) -> RaggedArray[StringArray]:
    """Returns a string of `name=value` pairs for each item, or empty rows if no item has a label.

    A label that an item lacks is omitted from its string.
    """
    if not fields.layout.item_labels:
        return make_empty_string_lists(len(items))
    label_columns = []
    for name, paths in fields.layout.item_labels.items():
        values, codes = _read_label_values(fields, paths, items.lengths, is_fragment, split_column)
        pairs = [f"{name}={value.replace(LABEL_SEPARATOR, ' ')}" if value else "" for value in values]
        label_columns.append((pairs, codes))
    # An assembled list keeps its labels only if each of its fragments has a string, even an empty one.
    if not is_fragment.any() and not any(any(pairs) for pairs, _ in label_columns):
        return make_empty_string_lists(len(items))
    return RaggedArray(items.offsets, join_categories(label_columns, len(items.values)))


def _read_label_values(
    fields: FieldReader,
    paths: tuple[FieldPath, ...],
    list_lengths: Array,
    is_fragment: Array,
    split_column: SplitFunction,
) -> tuple[list[str], Array]:
    """Returns the values of one label, and each item's index into them.

    A row has an array with one value for each item, or else one scalar for all of its items.
    """
    value_counts, elements = fields.rows.read_arrays(paths, split_column) or (
        np.full(len(list_lengths), MISSING_ARRAY),
        [],
    )
    has_array = (value_counts == list_lengths) & ~is_fragment
    item_values = Categorical.from_column(elements, len(elements))
    row_values = Categorical.from_column(None if has_array.all() else fields.rows.read_column(paths), len(list_lengths))
    codes = np.repeat(row_values.codes + len(item_values.categories), list_lengths)
    codes[np.repeat(has_array, list_lengths)] = item_values.codes[np.repeat(has_array, np.maximum(value_counts, 0))]
    return item_values.categories + row_values.categories, codes
