"""The records and kernels of the join's two logs, which hold about the last hour of interactions and of lists.

Both sides are retained, so it does not matter whether a list or its interactions arrive first. The field names of both
dtypes are keys in snapshots.
"""

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.columnar.hashing import compute_fingerprint, hash_integer, multiply_add
from streamer.columnar.jit import inline_helper, kernel
from streamer.engine.encoding import BY_REQUEST, BY_USER, EncodedInteractions
from streamer.engine.memory.chained_log import (
    Chains,
    get_chain_head,
    get_older_index,
    link_range,
    link_record,
    make_record_dtype,
    prefetch_bucket,
)
from streamer.model.events import ERASURE, MAX_LATENESS_MS, MIN_TIMESTAMP, RELEVANT, RecommendationBatch
from streamer.settings.values import MINUTE_MS

INTERACTION_DTYPE = make_record_dtype(
    # The timestamp of the user's row for the item just before this interaction, or MIN_TIMESTAMP. The user store sets
    # it, and reads it to undo the interaction for a late list.
    ("previous", "i8"),
    ("item", "i4"),
    ("delay", "i4"),  # arrival time minus event time, in minutes, rounded up; 0 if it arrived in order
    ("relevant", "?"),
)
LIST_DTYPE = make_record_dtype(
    ("opened_at", "i8"),  # the list's timestamp, or for a late list the watermark at its arrival
    ("signature", "i8"),  # a hash of its user, labels and items
)
# The most records that a traversal of a request id's chain reads. This bounds the cost of a constant request id.
MAX_CHAIN_LENGTH = 2048
_PREFETCH_DISTANCE = 16


@inline_helper
def _get_arrival_time(interaction: Record) -> int:
    return int(interaction["time"] + interaction["delay"] * MINUTE_MS)


@inline_helper
def references_list(interaction: Record, request_key: int, list_time: int) -> bool:
    """Returns whether the interaction *references* the list with `request_key` and `list_time`.

    It does if it has the list's request id, and arrived at most MAX_LATENESS_MS before the list's timestamp. It then
    counts as having happened after the list, whatever its own timestamp says.
    """
    return bool(
        interaction["key"][BY_REQUEST] == request_key and list_time <= _get_arrival_time(interaction) + MAX_LATENESS_MS
    )


@kernel
def append_interactions(
    chains: Chains, end_index: int, interactions: EncodedInteractions, delays_ms: Array, watermark: int
) -> None:
    """Appends a record for each row. An erasure's record has no keys, and so is in no chain.

    `delays_ms` is empty if the arrival times are unknown. A late interaction arrives no earlier than `watermark`.
    """
    for row in range(len(interactions.time)):
        record = chains.records[end_index + row]
        time = interactions.time[row]
        kind = interactions.kind[row]
        delay_ms = max(delays_ms[row] if len(delays_ms) else 0, watermark - time, 0)
        record["time"] = time
        record["item"] = interactions.item[row]
        record["previous"] = MIN_TIMESTAMP
        record["delay"] = (delay_ms + MINUTE_MS - 1) // MINUTE_MS
        record["relevant"] = kind == RELEVANT
        for chain in (BY_USER, BY_REQUEST):
            record["key"][chain] = 0 if kind == ERASURE else interactions.keys[chain, row]
    link_range(chains, end_index, end_index + len(interactions.time))


def compute_signatures(lists: RecommendationBatch) -> Array:
    """Returns a hash of each list's user, labels and items."""
    signatures = np.zeros(len(lists), np.int64)
    item_ids = lists.items.values
    _mix_into_signatures(lists.user.offsets, lists.user.values, signatures)
    _mix_into_signatures(lists.labels.offsets, lists.labels.values, signatures)
    _mix_into_signatures(item_ids.offsets[lists.items.offsets], item_ids.values, signatures)
    return signatures


@kernel
def _mix_into_signatures(offsets: Array, data: Array, signatures: Array) -> None:
    for row in range(len(signatures)):
        mixed = multiply_add(signatures[row], 31, compute_fingerprint(data, offsets[row], offsets[row + 1]))
        signatures[row] = hash_integer(mixed) << 32 | hash_integer(~mixed)


@kernel
def append_new_lists(
    chains: Chains, end_index: int, order: Array, times: Array, keys: Array, signatures: Array, watermark: int
) -> int:
    """Appends the rows in `order`, except duplicates. Moves them to the front of `order`, and returns their count.

    A duplicate has the same request id, timestamp and signature as an earlier list. It must have a request id.
    """
    appended_count = 0
    for position in range(len(order)):
        if position + _PREFETCH_DISTANCE < len(order):
            for chain in (BY_USER, BY_REQUEST):
                prefetch_bucket(chains, chain, keys[chain, order[position + _PREFETCH_DISTANCE]])
        row = order[position]
        index = get_chain_head(chains, BY_REQUEST, keys[BY_REQUEST, row])
        is_duplicate = False
        for _ in range(MAX_CHAIN_LENGTH):
            if index < chains.first_index or chains.records[index]["opened_at"] < times[row] or is_duplicate:
                break
            earlier = chains.records[index]
            is_same_request = earlier["key"][BY_REQUEST] == keys[BY_REQUEST, row] and earlier["time"] == times[row]
            is_duplicate = is_same_request and earlier["signature"] == signatures[row]
            index = get_older_index(chains, BY_REQUEST, index)
        if not is_duplicate:
            record = chains.records[end_index + appended_count]
            record["time"] = times[row]
            record["opened_at"] = max(times[row], watermark)
            record["key"][BY_USER] = keys[BY_USER, row]
            record["key"][BY_REQUEST] = keys[BY_REQUEST, row]
            record["signature"] = signatures[row]
            link_record(chains, end_index + appended_count)
            order[appended_count] = row
            appended_count += 1
    return appended_count


@kernel
def find_skewed_interactions(interactions: Chains, lists: Array, first_indices: Array) -> None:
    """Writes the index of each list's first *skewed* interaction to `first_indices`, or 0 if it has none.

    A skewed interaction is by the list's user and references the list, but has an earlier timestamp than the list.
    """
    for row in range(len(lists)):
        if row + _PREFETCH_DISTANCE < len(lists):
            prefetch_bucket(interactions, BY_REQUEST, lists[row + _PREFETCH_DISTANCE]["key"][BY_REQUEST])
        time = lists[row]["time"]
        user_key = lists[row]["key"][BY_USER]
        request_key = lists[row]["key"][BY_REQUEST]
        index = get_chain_head(interactions, BY_REQUEST, request_key)
        first_indices[row] = 0
        for _ in range(MAX_CHAIN_LENGTH if user_key else 0):
            if index < interactions.first_index:
                break
            record = interactions.records[index]
            if (
                record["time"] < time
                and record["key"][BY_USER] == user_key
                and references_list(record, request_key, time)
            ):
                first_indices[row] = index
            index = get_older_index(interactions, BY_REQUEST, index)


@kernel
def match_open_lists(
    lists: Chains, interactions: Array, window_ms: int, settle_delay_ms: int, is_matched: Array
) -> None:
    """Sets `is_matched` for each relevant interaction that has an open list's request id and is in its window."""
    for row in range(len(interactions)):
        if row + _PREFETCH_DISTANCE < len(interactions):
            prefetch_bucket(lists, BY_REQUEST, interactions[row + _PREFETCH_DISTANCE]["key"][BY_REQUEST])
        time = interactions[row]["time"]
        request_key = interactions[row]["key"][BY_REQUEST]
        index = get_chain_head(lists, BY_REQUEST, request_key * interactions[row]["relevant"])
        is_matched[row] = False
        for _ in range(MAX_CHAIN_LENGTH):
            if (
                index < lists.first_index
                or is_matched[row]
                or lists.records[index]["opened_at"] + settle_delay_ms < time
            ):
                break
            record = lists.records[index]
            is_matched[row] = record["key"][BY_REQUEST] == request_key and 0 <= time - record["time"] <= window_ms
            index = get_older_index(lists, BY_REQUEST, index)


@kernel
def pseudonymize_user(chains: Chains, user_key: int, max_time: int, pseudonym_key: int) -> None:
    """Replaces `user_key` with `pseudonym_key` in the records up to `max_time`."""
    index = get_chain_head(chains, BY_USER, user_key)
    while index >= chains.first_index:
        record = chains.records[index]
        if record["key"][BY_USER] == user_key and record["time"] <= max_time:
            record["key"][BY_USER] = pseudonym_key
        index = get_older_index(chains, BY_USER, index)


@kernel
def count_expired(interactions: Array, cutoff: int) -> int:
    """Returns the number of leading records that arrived before `cutoff`."""
    for index in range(len(interactions)):
        if _get_arrival_time(interactions[index]) >= cutoff:
            return index
    return len(interactions)
