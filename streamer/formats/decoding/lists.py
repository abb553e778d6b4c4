"""Reads rows as recommendation lists. A row is a complete list, or a fragment with one item, to be assembled later.

`array_lengths` is the length of each row's `items` array, or MISSING_ARRAY or NOT_AN_ARRAY. An item's *margin* is its
score minus its baseline score.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, NamedColumns, RaggedArray, StringArray, compute_offsets
from streamer.formats import limits
from streamer.formats.decoding.fields import FieldReader
from streamer.formats.decoding.item_labels import read_item_labels
from streamer.formats.decoding.list_order import compute_item_order
from streamer.formats.decoding.listed_ids import ItemRules, clear_padding, read_items
from streamer.formats.errors import MISSING_FIELD, WRONG_TYPE, RowErrors
from streamer.formats.mapping.paths import ALL_ELEMENTS
from streamer.formats.mapping.rows import SplitFunction
from streamer.formats.values.labels import Categorical, join_labels
from streamer.formats.values.numbers import read_numbers
from streamer.formats.values.raw import MISSING_ARRAY, NOT_AN_ARRAY
from streamer.model.events import VERSION, RecommendationBatch


class _ItemColumns(NamedTuple):
    """The parallel per-item values of all lists."""

    items: RaggedArray[StringArray]
    margins: RaggedArray[Array]  # A list has a margin for every item, or none.
    labels: RaggedArray[StringArray]  # Every item of the batch has a label string, or none has.


def read_lists(
    fields: FieldReader, splitters: Mapping[str, SplitFunction], rules: ItemRules, first_row_number: int
) -> RecommendationBatch:
    """Returns a list for every row, including the invalid ones, which are added to `fields.errors`.

    A fragment with neither a rank nor a score is ranked by its row number, counted from `first_row_number`.
    """
    layout = fields.layout
    row_count = len(fields.rows)
    array_lengths, items = read_items(fields, splitters["items"], rules)
    margins = _read_margins(fields, array_lengths, splitters)
    is_fragment = array_lengths == MISSING_ARRAY
    ranks = np.full(row_count, np.nan)
    if array_lengths.min() < 0:
        cause = f"{layout.describe_field('items')} is not an array: see item_separator, or map item_id"
        fields.errors.add(array_lengths == NOT_AN_ARRAY, WRONG_TYPE, cause)
        items, margins, ranks = _fill_fragments(fields, is_fragment, items, margins, first_row_number)
    if layout.has_ranks:  # A row with one item is a fragment, even though that item is in `items`.
        ranks = np.where(array_lengths == 1, fields.read_numbers("rank", RowErrors()), ranks)
    columns = _ItemColumns(items, margins, read_item_labels(fields, items, is_fragment, splitters["items"]))
    order = compute_item_order(fields, items.lengths, splitters, rules.infers_ids)
    if order is not None:
        columns = _reorder_items(columns, order)
    _reject_lists_without_ids(fields, columns.items)
    items = clear_padding(columns.items, rules.padding)
    columns = _ItemColumns(items, columns.margins, columns.labels)
    if len(items.values) and items.values.lengths.min() == 1:  # A missing id consists of its NUL terminator.
        columns = _remove_missing_items(fields, columns)
    label_columns = {name: fields.rows.read_categorical(paths) for name, paths in layout.labels.items()}
    labels = join_labels(label_columns, row_count, fields.errors)
    user_ids = fields.read_ids("user_id")
    request_ids = fields.read_ids("request_id")
    timestamps = fields.read_timestamps()
    partitions = np.full(row_count, fields.context.partition, np.int32)
    return RecommendationBatch(
        time=timestamps,
        user=user_ids,
        request=request_ids,
        labels=labels,
        items=columns.items,
        margins=columns.margins,
        rank=ranks,
        source_tag=partitions,
        item_labels=columns.labels,
        extras=_read_version(fields),
    )


def _read_version(fields: FieldReader) -> NamedColumns:
    """Returns the column VERSION, or no column if no row has a version. An invalid version counts as missing."""
    column = fields.read_column(VERSION) if VERSION in fields.layout.fields else None
    if column is None:
        return NamedColumns({})
    try:
        versions = Categorical.from_column(column, len(fields.rows))
    except OverflowError, ValueError:  # Arrow cannot convert some dates and durations, which are invalid anyway.
        return NamedColumns({})
    if not any(versions.categories):
        return NamedColumns({})
    return NamedColumns({VERSION: np.array(list(map(str.encode, versions.categories)))[versions.codes]})


def _read_margins(
    fields: FieldReader, array_lengths: Array, splitters: Mapping[str, SplitFunction]
) -> RaggedArray[Array]:
    """Returns the margin of each item. A list with invalid scores gets no margins, and counts as repaired."""
    score_arrays = [
        arrays
        for field in ("scores", "baseline_scores")
        if (arrays := fields.rows.read_arrays(fields.layout.fields[field], splitters[field]))
    ]
    no_margins = RaggedArray(np.zeros(len(array_lengths) + 1, np.int64), np.empty(0))
    if not score_arrays:
        return no_margins
    empty_means_missing = fields.context.null_values is not None
    is_invalid = np.zeros(len(array_lengths), bool)
    for score_counts, _ in score_arrays:
        is_missing = (score_counts == MISSING_ARRAY) | ((score_counts == 0) & empty_means_missing)
        is_invalid |= (score_counts != array_lengths) & ~is_missing
    fields.repair_masks["scores_ignored"] = is_invalid
    if len(score_arrays) < 2:
        return no_margins
    has_margins = (array_lengths > 0) & (array_lengths <= limits.MAX_LIST_LENGTH)
    for score_counts, _ in score_arrays:
        has_margins &= score_counts == array_lengths
    scores, baseline_scores = (
        read_numbers(elements, len(elements), "a score", RowErrors())[np.repeat(has_margins, np.maximum(counts, 0))]
        for counts, elements in score_arrays
    )
    with np.errstate(all="ignore"):
        margins = RaggedArray(compute_offsets(array_lengths * has_margins), scores - baseline_scores)
    is_finite = np.isfinite(margins.values)
    if is_finite.all():
        return margins
    row_indices = np.repeat(np.arange(len(margins)), margins.lengths)
    is_invalid[row_indices[~is_finite]] = True  # This also updates the repair mask.
    return _filter_elements(margins, ~np.repeat(is_invalid, margins.lengths))


def _fill_fragments(
    fields: FieldReader,
    is_fragment: Array,
    items: RaggedArray[StringArray],
    margins: RaggedArray[Array],
    first_row_number: int,
) -> tuple[RaggedArray[StringArray], RaggedArray[Array], Array]:
    """Returns `items` and `margins` with the fragment rows filled in, and each row's rank, which is NaN for a list."""
    layout = fields.layout
    row_count = len(is_fragment)
    errors = RowErrors()  # These count only for fragment rows.
    score_errors = RowErrors()
    item_ids = fields.convert_to_ids(fields.read_column("item_id"), row_count, "item_id", errors)
    ranks = fields.read_numbers("rank", errors)
    scores = fields.read_numbers("score", score_errors)
    if not layout.needs_rank:  # An invalid score is an error only where the score determines the order.
        errors.update({row: error for row, error in score_errors.items() if np.isnan(ranks[row]) and row not in errors})
    fields.errors.update({row: error for row, error in errors.items() if is_fragment[row]})
    fields.errors.add(is_fragment & ~item_ids.is_present, MISSING_FIELD, f"{layout.describe_field('items')} is missing")
    if layout.needs_rank:
        cause = f"{layout.describe_field('items')} is missing; a list that is logged item by item needs a rank"
        fields.errors.add(is_fragment & np.isnan(ranks), MISSING_FIELD, cause)
    else:
        fallback_ranks = np.where(np.isnan(scores), first_row_number + np.arange(row_count), -scores)
        ranks = np.where(np.isnan(ranks), fallback_ranks, ranks)
    with np.errstate(all="ignore"):
        row_margins = scores - fields.read_numbers("baseline_score", RowErrors())
    fragment_items = RaggedArray(np.arange(row_count + 1), item_ids)
    fragment_margins = _filter_elements(RaggedArray(np.arange(row_count + 1), row_margins), np.isfinite(row_margins))
    if is_fragment.all():
        return fragment_items, fragment_margins, ranks
    source_rows = np.arange(row_count) + row_count * is_fragment
    items = RaggedArray.concat([items, fragment_items])[source_rows]
    margins = RaggedArray.concat([margins, fragment_margins])[source_rows]
    return items, margins, np.where(is_fragment, ranks, np.nan)


def _reorder_items(columns: _ItemColumns, order: Array) -> _ItemColumns:
    """Applies `order`, a permutation of all items that moves each only within its list."""
    items, margins, labels = columns
    has_margin = np.repeat(margins.lengths > 0, items.lengths)
    displacements = (order - np.arange(len(order)))[has_margin]
    return _ItemColumns(
        RaggedArray(items.offsets, items.values[order]),
        RaggedArray(margins.offsets, margins.values[np.arange(len(displacements)) + displacements]),
        RaggedArray(labels.offsets, labels.values[order]) if len(labels.values) else labels,
    )


def _reject_lists_without_ids(fields: FieldReader, items: RaggedArray[StringArray]) -> None:
    """Rejects the lists of objects in which no object has an id. Padding counts as an id, and leaves an empty list."""
    if not any(ALL_ELEMENTS in path[:-1] for path in fields.layout.fields["items"]):
        return
    is_present = items.values.is_present
    if not is_present.all():
        id_counts = np.diff(compute_offsets(is_present)[items.offsets])
        cause = f"{fields.layout.describe_field('items')} is missing in every element"
        fields.errors.add((id_counts == 0) & (items.lengths > 0), MISSING_FIELD, cause)


def _remove_missing_items(fields: FieldReader, columns: _ItemColumns) -> _ItemColumns:
    """Removes the items with a null or empty id, and marks their lists as repaired."""
    items, margins, labels = columns
    is_present = items.values.is_present
    present_items = _filter_elements(items, is_present)
    fields.repair_masks["absent_item"] = present_items.lengths < items.lengths
    has_margin = np.repeat(margins.lengths > 0, items.lengths)
    return _ItemColumns(
        present_items,
        _filter_elements(margins, is_present[has_margin]),
        _filter_elements(labels, is_present) if len(labels.values) else labels,
    )


def _filter_elements(ragged: RaggedArray[Any], is_kept: Array) -> RaggedArray[Any]:
    return RaggedArray(compute_offsets(is_kept)[ragged.offsets], ragged.values[is_kept])
