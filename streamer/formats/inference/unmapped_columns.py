"""Rejects a table with one row per listed item if a column that is not mapped would change its lists.

Such a column may distinguish two lists, or give the order of the items. Only the user knows what it means.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.hashing import compute_fingerprints
from streamer.errors import AmbiguousInputError
from streamer.formats.decoding.fields import DecodeContext
from streamer.formats.decoding.reader import EventReader
from streamer.formats.errors import RowErrors
from streamer.formats.inference.column_names import get_mapped_columns
from streamer.formats.mapping.aliases import normalize_name
from streamer.formats.mapping.layout import Layout
from streamer.formats.mapping.paths import VALUE_ROOT, format_paths
from streamer.formats.mapping.rows import Rows
from streamer.formats.values import raw
from streamer.formats.values.numbers import read_numbers
from streamer.messages import Suggestion, join_messages
from streamer.model.events import MAX_FRAGMENT_GAP_MS, MAX_FRAGMENT_SPAN_MS, RECOMMENDATIONS, RecommendationBatch
from streamer.model.list_keys import ListKeys, assign_group_indices, compute_list_keys

INFERENCE_ROW_COUNT = 20_000  # The checks look at this many rows from the start of a table.

# These match normalized column names.
_LIST_ID_NAME = re.compile("(method|system|run|fold|query|list|slate|experiment|arm|widget|carousel)(id|name)?")
_SCORE_NAME = re.compile("score|rating|relevan|sim|prob|conf|pred|weight|affinity|strength|logit|ctr|lift|count")
_RANK_NAME = re.compile("rank|order|pos|slot|place|index|idx|dist|^k$")

_MOSTLY_DUPLICATED_RATIO = 1.5  # With this many rows per distinct rank of a list, most ranks count as duplicated.
_NEARLY_ALL_SHARE = 0.9
_SUSPICIOUS_GAP_MS = 20 * MAX_FRAGMENT_GAP_MS  # Too long a gap for one list, but too short for two requests.
_MAX_NAMED_COLUMN_COUNT = 5


@dataclass(frozen=True)
class _TableSample:
    """The first rows of a table that each hold one item of a list."""

    source: str  # The name of the file or frame, for messages.
    layout: Layout
    fragments: RecommendationBatch
    keys: ListKeys
    list_indices: Array  # The list of each fragment under the current mapping.
    has_ranks: bool
    unmapped_columns: dict[str, raw.Column]  # by path, as a user would write it


def check_unmapped_columns(
    reader: EventReader, rows: Rows, column_names: Sequence[str], context: DecodeContext, source: str
) -> None:
    """Raises AmbiguousInputError, which suggests the column to map. `rows` are the table's first, with all columns."""
    layout = reader.layouts[RECOMMENDATIONS]
    rows, fragments = reader.read_fragments(rows.filter_rows(np.arange(len(rows)) < INFERENCE_ROW_COUNT), context)
    if not len(fragments):
        return
    keys = compute_list_keys(fragments)
    request_or_timestamp = np.where(fragments.request.is_present, keys.request, fragments.time)
    sample = _TableSample(
        source,
        layout,
        fragments,
        keys,
        list_indices=assign_group_indices(request_or_timestamp, keys.user, keys.labels),
        has_ranks=bool(rows.compute_presence_mask(layout.fields["rank"]).any()),
        unmapped_columns=_read_unmapped_columns(reader, rows, column_names, context),
    )
    _check_no_lists_merged(sample)
    _check_no_list_split(sample)
    if sample.has_ranks:
        _check_ranks_are_not_scores(sample)
    elif layout.fields["rank"] and not rows.compute_presence_mask(layout.fields["score"]).any():
        _check_row_order(sample)


def _read_unmapped_columns(
    reader: EventReader, rows: Rows, column_names: Sequence[str], context: DecodeContext
) -> dict[str, raw.Column]:
    """Includes the column of `version`, because that field does not distinguish lists unless it is a label."""
    mapped_names = get_mapped_columns([layout.without_version for layout in reader.layouts.values()], column_names)
    columns = {}
    for name in column_names:
        is_pandas_index = normalize_name(name).rstrip("0") in ("", "unnamed")
        if name not in mapped_names and not is_pandas_index:
            column = rows.read_column([(VALUE_ROOT, name)], context.null_values)
            if column is not None:
                columns[format_paths((VALUE_ROOT, name))] = column
    return columns


def _suggest_mapping(mapping: str) -> Suggestion:
    return Suggestion("list_fields", mapping)


def _count_distinct(*columns: Array) -> int:
    return int(assign_group_indices(*columns).max()) + 1


def _check_no_lists_merged(sample: _TableSample) -> None:
    """Detects lists that are read as one: a rank occurs twice in a list or, if there are no ranks, an item does."""
    fragments, list_indices, has_ranks = sample.fragments, sample.list_indices, sample.has_ranks
    row_count = len(fragments)
    items = compute_fingerprints(fragments.items.values)
    slots = fragments.rank if has_ranks else items  # Each of these occurs once in a real list.
    slot_count = _count_distinct(list_indices, slots)
    distinct_row_count = _count_distinct(list_indices, slots, items)
    # The same item at the same rank is only a duplicate delivery, unless most rows are like that.
    ignores_duplicates = has_ranks and row_count < _MOSTLY_DUPLICATED_RATIO * slot_count
    has_collisions = slot_count != (distinct_row_count if ignores_duplicates else row_count)

    for name, column in sample.unmapped_columns.items():
        has_list_id_name = bool(_LIST_ID_NAME.fullmatch(normalize_name(name)))
        if not has_collisions and (has_ranks or not has_list_id_name):
            continue
        _, codes = raw.encode_dictionary(column)
        sublist_count = _count_distinct(list_indices, codes)
        # A column that differs in almost every row, as a score does, distinguishes rows but not lists.
        if sublist_count == list_indices.max() + 1 or (sublist_count > row_count / 2 and not has_list_id_name):
            continue
        sublist_row_count = _count_distinct(list_indices, codes, slots, items) if has_ranks else row_count
        if _count_distinct(list_indices, codes, slots) == sublist_row_count and not _splits_one_ranking(sample, codes):
            raise _make_merged_lists_error(sample, name, has_collisions)

    is_mostly_duplicated = distinct_row_count >= _MOSTLY_DUPLICATED_RATIO * slot_count
    if has_ranks and is_mostly_duplicated and not _are_lists_consecutive(list_indices, fragments.rank):
        raise AmbiguousInputError(
            t"in {sample.source}, most ranks occur more than once in a list. If these are several lists, add a column "
            t"that distinguishes them, as request_id. If they are ties, give {_suggest_mapping('rank=none')} to use "
            t"the scores, or else the order of the rows"
        )


def _make_merged_lists_error(sample: _TableSample, column_name: str, has_collisions: bool) -> AmbiguousInputError:
    fields = [] if sample.fragments.user.is_present.any() else ["user_id"]
    fields += [*list(sample.layout.labels)[:1], "request_id"]
    suggestions = join_messages(" or ", (_suggest_mapping(f"{field}={column_name}") for field in fields))
    if has_collisions:
        return AmbiguousInputError(
            t"in {sample.source}, the same {'rank' if sample.has_ranks else 'item'} occurs twice in a list, so several "
            t"lists are read as one. The column {column_name} distinguishes them. Map it with {suggestions}"
        )
    return AmbiguousInputError(
        t"in {sample.source}, the column {column_name} changes within a list. If it distinguishes lists, map it with "
        t"{suggestions}. If it describes the items, give {Suggestion('item_labels', column_name)}"
    )


def _splits_one_ranking(sample: _TableSample, codes: Array) -> bool:
    """Returns whether many of the sublists that `codes` make lack the top rank, as the brands within one list do."""
    ranks = sample.fragments.rank
    sublist_indices = assign_group_indices(sample.list_indices, codes)
    sublist_count = sublist_indices.max() + 1
    return (
        sample.has_ranks and _count_distinct(sublist_indices[ranks == ranks.min()]) < sublist_count * _NEARLY_ALL_SHARE
    )


def _are_lists_consecutive(list_indices: Array, ranks: Array) -> bool:
    """Returns whether a list's ranks always rise or restart at the top rank. List assembly separates such lists."""
    order = np.argsort(list_indices, kind="stable")
    list_indices, ranks = list_indices[order], ranks[order]
    top_rank = ranks.min()
    restarts = (ranks[1:] == top_rank) & (ranks[1:] < ranks[:-1])
    starts_list = np.diff(list_indices, prepend=-1) > 0
    return bool((starts_list[1:] | (np.diff(ranks) > 0) | restarts).all() and (ranks[starts_list] == top_rank).all())


def _check_no_list_split(sample: _TableSample) -> None:
    """Detects a list that is read as many, because each of its rows has a different request id or timestamp."""
    fragments = sample.fragments
    row_count = len(fragments)
    list_count = sample.list_indices.max() + 1
    if list_count < row_count * _NEARLY_ALL_SHARE or row_count < 2 or "request_id" in sample.layout.user_mapped:
        return
    user_indices = assign_group_indices(sample.keys.user, sample.keys.labels)
    order = np.lexsort([fragments.time, user_indices])
    gaps_ms = np.diff(fragments.time[order])
    may_continue_list = (np.diff(user_indices[order]) == 0) & (gaps_ms <= MAX_FRAGMENT_SPAN_MS)
    if sample.has_ranks:
        may_continue_list &= np.diff(fragments.rank[order]) != 0
    if may_continue_list.sum() < row_count / 2 or not fragments.user.is_present.any():
        return
    if fragments.request.is_present.any():
        raise AmbiguousInputError(
            t"in {sample.source}, each row has a different request id, so each would be a list of one item. If that is "
            t"only a row id, give {_suggest_mapping('request_id=none')}. If not, map request_id explicitly"
        )
    splitting_gaps_ms = gaps_ms[may_continue_list & (gaps_ms > MAX_FRAGMENT_GAP_MS)]
    is_split = len(splitting_gaps_ms) > may_continue_list.sum() / 2 or (splitting_gaps_ms < _SUSPICIOUS_GAP_MS).any()
    if is_split and not sample.has_ranks:
        by_user = _suggest_mapping(f"request_id={sample.layout.format_field_paths('user_id')}")
        by_timestamp = _suggest_mapping(f"request_id={sample.layout.format_field_paths('timestamp')}")
        raise AmbiguousInputError(
            t"in {sample.source}, a user's rows have no rank and slightly different timestamps. If those within "
            t"{MAX_FRAGMENT_SPAN_MS // 1000} s are one list, give {by_user}. If each row is a list, give {by_timestamp}"
        )


def _check_ranks_are_not_scores(sample: _TableSample) -> None:
    ranks = sample.fragments.rank
    if 0 < ranks.min() < ranks.max() <= 1 and "rank" not in sample.layout.user_mapped:
        name = sample.layout.format_field_paths("rank")
        raise AmbiguousInputError(
            t"in {sample.source}, {name} has numbers from 0 to 1. Choose which item comes first: "
            t"{_suggest_mapping(f'rank=none,score={name}')} for the highest, or {_suggest_mapping(f'rank={name}')} for "
            t"the lowest"
        )


def _check_row_order(sample: _TableSample) -> None:
    """With neither ranks nor scores, the items are in row order. Detects a column that contradicts that order."""
    if names := list(_find_reordering_columns(sample)):
        raise AmbiguousInputError(
            t"{sample.source} has no rank or score, and its rows may not be in the order of "
            t"{' or '.join(names[:_MAX_NAMED_COLUMN_COUNT])}. Choose which item comes first: "
            t"{_suggest_mapping(f'score={names[0]}')} for the highest, {_suggest_mapping(f'rank={names[0]}')} for the "
            t"lowest, or {_suggest_mapping('rank=none')} for the first row"
        )


def _find_reordering_columns(sample: _TableSample) -> Iterator[str]:
    """Yields the names of the numeric columns that would sort a list's items differently from its rows."""
    order = np.argsort(sample.list_indices, kind="stable")
    list_indices = sample.list_indices[order]
    for name, column in sample.unmapped_columns.items():
        if not isinstance(column, raw.PythonColumn) and raw.import_arrow()[0].types.is_temporal(column.type):
            continue
        row_errors = RowErrors()
        numbers = read_numbers(column, len(order), name, row_errors)[order]
        if row_errors:
            continue
        is_present = ~np.isnan(numbers)
        differences = np.diff(numbers[is_present])[np.diff(list_indices[is_present]) == 0]
        rises, falls = (differences > 0).any(), (differences < 0).any()
        is_unsorted = rises and falls and not np.isin(numbers[is_present], (0, 1)).all()  # A boolean gives no order.
        normalized_name = normalize_name(name)
        is_reversed = falls if _RANK_NAME.search(normalized_name) else rises and _SCORE_NAME.search(normalized_name)
        if is_unsorted or is_reversed:
            yield name
