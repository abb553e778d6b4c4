"""Orders the items of each list by the ranks that were logged with them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.formats.decoding.elements import find_rank_members
from streamer.formats.decoding.fields import FieldReader
from streamer.formats.errors import WRONG_TYPE, RowErrors
from streamer.formats.mapping import steps
from streamer.formats.mapping.paths import ALL_ELEMENTS, get_array_prefix
from streamer.formats.mapping.rows import SplitFunction
from streamer.formats.values import raw
from streamer.formats.values.numbers import read_numbers
from streamer.formats.values.raw import Column


class _RankCandidate(NamedTuple):
    """An array for each row, which may contain the ranks of the row's items."""

    name: str
    lengths: Array
    elements: Column


def compute_item_order(
    fields: FieldReader, list_lengths: Array, splitters: Mapping[str, SplitFunction], infers_ids: bool
) -> Array | None:
    """Returns the indices that sort the items of all lists by rank, or None if they are already sorted.

    The sort is stable, and an item without a rank keeps its index.
    """
    if list_lengths.max() < 2:
        return None
    ranks = _read_ranks(fields, list_lengths, splitters, infers_ids)
    if ranks is None:
        return None
    ranked_indices = np.flatnonzero(np.isfinite(ranks))
    finite_ranks = ranks[ranked_indices]
    row_indices = np.repeat(np.arange(len(list_lengths)), list_lengths)[ranked_indices]
    is_inversion = (np.diff(finite_ranks) < 0) & (np.diff(row_indices) == 0)
    if not is_inversion.any():
        return None
    order = np.arange(len(ranks))
    order[ranked_indices] = ranked_indices[np.lexsort([finite_ranks, row_indices])]
    return order


def _read_ranks(
    fields: FieldReader, list_lengths: Array, splitters: Mapping[str, SplitFunction], infers_ids: bool
) -> Array | None:
    """Returns each item's rank or NaN, or None if no list has ranks. Each list uses its first valid candidate."""
    ranks = None
    needs_ranks = list_lengths > 1
    for name, rank_counts, elements in _iterate_rank_candidates(fields, splitters, infers_ids):
        if "ranks" in fields.layout.user_mapped:
            cause = f"{fields.layout.describe_field('ranks')} and the list differ in length"
            fields.errors.add(needs_ranks & (rank_counts > 0) & (rank_counts != list_lengths), WRONG_TYPE, cause)
        is_matched = needs_ranks & (rank_counts == list_lengths)
        if not is_matched.any():
            continue
        distinct_values, codes = raw.encode_dictionary(elements)
        numbers = read_numbers(distinct_values, len(distinct_values), name, RowErrors())[codes]
        numbers = numbers[np.repeat(is_matched, rank_counts.clip(0))]
        matched_lengths = list_lengths[is_matched]
        is_valid = _compute_valid_rank_mask(numbers, matched_lengths, name if fields.layout.infers_ranks else None)
        if ranks is None:
            ranks = np.full(list_lengths.sum(), np.nan)
        ranks[np.repeat(is_matched, list_lengths)] = np.where(np.repeat(is_valid, matched_lengths), numbers, np.nan)
        needs_ranks[np.flatnonzero(is_matched)[is_valid]] = False
        if not needs_ranks.any():
            break
    return ranks


def _iterate_rank_candidates(
    fields: FieldReader, splitters: Mapping[str, SplitFunction], infers_ids: bool
) -> Iterator[_RankCandidate]:
    """Yields the candidates in order of preference: the mapped paths, the default paths, and inferred members."""
    layout = fields.layout
    for path in (*layout.fields["ranks"], *layout.candidate_rank_paths):
        is_element_member = ALL_ELEMENTS in path[:-1] and path[-1] is not ALL_ELEMENTS
        if not is_element_member:
            if rank_arrays := fields.rows.read_arrays([path], splitters["ranks"]):
                yield _RankCandidate("ranks", *rank_arrays)
        elif item_arrays := fields.rows.read_arrays([path[:-1]], splitters["items"]):
            lengths, item_objects = item_arrays
            members = steps.apply_step(item_objects, path[-1]) if len(item_objects) else None
            if members is not None:
                yield _RankCandidate(str(path[-1]), lengths, members)
    if infers_ids and layout.infers_ranks:
        array_paths = [get_array_prefix(path) or path for path in layout.fields["items"]]
        if item_arrays := fields.rows.read_arrays(array_paths, splitters["items"]):
            lengths, item_objects = item_arrays
            for name, members in find_rank_members(item_objects):
                yield _RankCandidate(name, lengths, members)


def _compute_valid_rank_mask(numbers: Array, list_lengths: Array, inferred_name: str | None) -> Array:
    """Returns a mask of the lists whose `numbers` define an order.

    `inferred_name` is the name of the numbers' field if it is not mapped. Such a field may mean something else.
    """
    starts = list_lengths.cumsum() - list_lengths
    minima = np.fmin.reduceat(numbers, starts)
    maxima = np.fmax.reduceat(numbers, starts)
    has_distinct_values = np.asarray(minima < maxima)
    if inferred_name is None:
        return has_distinct_values
    if inferred_name.lower() == "index":  # With gaps, an index is probably the item's row in a model's matrix.
        return np.asarray(has_distinct_values & (maxima < minima + list_lengths))
    is_score = (maxima <= 1) & np.logical_or.reduceat(np.floor(numbers) < numbers, starts)
    return np.asarray(has_distinct_values & ~is_score)
