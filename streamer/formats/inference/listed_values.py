"""Rejects lists whose item ids look like padding or like scores, which would all be counted as new items."""

import re

import numpy as np

from streamer.columnar.hashing import compute_fingerprints
from streamer.errors import AmbiguousInputError
from streamer.messages import Suggestion
from streamer.model.events import RecommendationBatch
from streamer.settings import Settings

_SAMPLE_ROW_COUNT = 1000
_SAMPLE_ID_COUNT = 20
_DEFAULT_PADDING = Settings().padding
_PADDING_ID = re.compile(
    r"0|-\d+|9{4,}|65535|2147483647|4294967295|\d{19,20}|[\[<_]*(pad|unk|none|null)\w*[\]>]?|-", re.IGNORECASE
)
_SCORE = re.compile(r"-?\d\.\d+(e-\d+)?")


def check_listed_ids(lists: RecommendationBatch, settings: Settings, source: str) -> None:
    """Raises AmbiguousInputError if the first lists seem to hold scores or padding. `source` names the input."""
    if not len(lists.items.values):
        return
    lists = lists[:_SAMPLE_ROW_COUNT]
    item_ids = lists.items.values[:_SAMPLE_ID_COUNT].tolist()
    is_user_mapped = {"items", "item_id"} & (settings.fields | settings.list_fields).keys()
    if not is_user_mapped and sum(bool(_SCORE.fullmatch(item_id)) for item_id in item_ids) > len(item_ids) / 2:
        raise AmbiguousInputError(
            t"the lists in {source} seem to have scores such as {item_ids[0]} instead of items. Map the column of the "
            t"item ids, as in {Suggestion('list_fields', 'items=COLUMN')}"
        )
    if settings.padding == _DEFAULT_PADDING and (padding_id := _find_padding_id(lists)):
        raise AmbiguousInputError(
            t"lists in {source} end in the item {padding_id} several times. If that only pads short lists, give "
            t"{Suggestion('padding', padding_id)}. If it is an item, give {Suggestion('padding', 'none')}"
        )


def _find_padding_id(lists: RecommendationBatch) -> str | None:
    """Returns the only id that follows itself in a list, if no other id ever follows it and it looks like padding."""
    items = compute_fingerprints(lists.items.values)
    equals_next = items[1:] == items[:-1]
    if not equals_next.any():
        return None
    row_indices = np.repeat(np.arange(len(lists)), lists.items.lengths)
    rows, next_rows = row_indices[:-1], row_indices[1:]
    users = compute_fingerprints(lists.user)
    is_next_fragment = (lists.rank[next_rows] == lists.rank[rows] + 1) & (users[next_rows] == users[rows])
    is_next_in_same_list = (rows == next_rows) | is_next_fragment
    duplicate_indices = np.flatnonzero(is_next_in_same_list & equals_next)
    duplicated_items = np.unique(items[duplicate_indices])
    if len(duplicated_items) != 1 or (is_next_in_same_list & ~equals_next & (items[:-1] == duplicated_items)).any():
        return None
    [item_id] = lists.items.values[duplicate_indices[:1]].tolist()
    return item_id if _PADDING_ID.fullmatch(item_id) else None
