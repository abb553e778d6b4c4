"""One shard of the co-occurrence counts. Every shard reads the full change log.

Notation: N is the number of sampled profiles, n(i) the number that contain item i, and n(i,j) the number that contain
both i and j. pmi(i,j) is their normalized pointwise mutual information.

Invariants:

- A pair is stored once. The item with the greater code is its *owner*, and the other is its *key* in the owner's count
  table. n(i,i) is stored as a pair too.
- The low `shard_bits` of the owner's code select the shard. Every shard stores all of n(i).
- A shard sums what it reads for each listed item. The sums are fixed-point integers, so the total over the shards is
  exactly the same for any shard count.

Batching: each pair costs a cache miss, which takes 200 ns alone but 3 ns when overlapped with a hundred others.

- A *run* pairs one item with a range of *partners*, either to update their counts or to read them.
- The runs' pairs are queued. `_flush_queue` executes them in order while it prefetches for the later ones.
- The queue stores each pair's home line. Those are computed 16 pairs at a time, and updated if a table is reallocated.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record, ensure_capacity
from streamer.columnar.intrinsics import (
    LANE_COUNT,
    Lanes,
    compute_bit_length,
    compute_lane_bitmask,
    count_trailing_zeros,
    disable_inlining,
    is_unlikely,
    load_lanes,
    load_lanes_masked,
    prefetch,
    prefetch_to_outer_cache,
    select_lanes,
    store_lanes,
    to_signed,
    to_unsigned,
)
from streamer.columnar.jit import inline_helper, kernel, kernel_helper
from streamer.engine.encoding import EncodedLists
from streamer.engine.memory.arena import WORDS_PER_LINE
from streamer.engine.memory.count_table import (
    CountTables,
    add_count,
    compute_home_line,
    compute_key_masks,
    create_count_tables,
    decode_counts,
    ensure_count_table_capacity,
    get_count,
    peek_word,
)
from streamer.engine.stores.changelog import LIST_ENTRY, ChangeLog, get_entry_profile

# A listed item's fixed-point sums and maxima over the profile. The cosine is n(i,j) / √(n(i)·n(j)), and the affinity
# is 1 + pmi(i,j). `inner_cosine_sum` is over the list's other items, with each pair counted once.
SUMS_DTYPE = np.dtype(
    [(name, "i8") for name in ("cosine_sum", "max_cosine", "affinity_sum", "max_affinity", "inner_cosine_sum")]
)
# A lookup table of 1/√c and ln c, indexed by the count c.
WEIGHTS_DTYPE = np.dtype([("inverse_sqrt", "f8"), ("log", "f8")])

_MAX_QUEUED_PAIRS = 4096
_MAX_QUEUED_RUNS = 512
_PREFETCH_DISTANCE = 128
# The kinds of run that read counts. The kind of a run that updates counts is its delta, 1 or −1.
_READ_PROFILE_PAIRS = 2
_READ_LIST_PAIRS = 3
# The rows of `PairShard.queue`.
_OWNER, _KEY, _KEY_MASK, _HOME_LINE, _PARTNER_COUNT, _PAIR_COUNT = range(6)
# The rows of `PairShard.partners`: the item, its n(i), and the block and order of its count table.
_ITEM, _ITEM_COUNT, _BLOCK, _ORDER = range(4)
_RUN_DTYPE = np.dtype(
    [
        ("scale", "f8"),  # the fixed-point scale of its sums
        ("kind", "i4"),
        ("item_count", "u4"),  # n(i) when the run was queued
        ("profile_count", "u4"),  # N when the run was queued
        ("start", "u4"),  # Its pairs are queue[:, start:end].
        ("end", "u4"),
        ("sums_index", "u4"),
    ]
)
_HEADER_DTYPE = np.dtype([("shard_index", "i8"), ("shard_bits", "i8"), ("profile_count", "i8")])


class PairShard(NamedTuple):
    header: Array  # one record
    tables: CountTables  # indexed by owner >> shard_bits
    item_counts: Array  # n(i)
    runs: Array
    queue: Array  # [_OWNER etc., position]
    partners: Array  # [_ITEM etc., position]: the current entry's profile, then its list sorted by item code
    partitioned_profile: Array  # the output buffer of `_partition_profile`


def create_shard(shard_index: int, shard_bits: int, address_space_bytes: int) -> PairShard:
    """Returns one of 2**shard_bits shards. Call `ensure_shard_capacity` before using it."""
    return PairShard(
        header=np.array([(shard_index, shard_bits, 0)], _HEADER_DTYPE),
        tables=create_count_tables(address_space_bytes),
        item_counts=np.zeros(1, np.uint32),
        runs=np.zeros(_MAX_QUEUED_RUNS, _RUN_DTYPE),
        queue=np.zeros((0, 0), np.uint32),
        partners=np.zeros((0, 0), np.uint32),
        partitioned_profile=np.zeros(0, np.int32),
    )


def ensure_shard_capacity(shard: PairShard, item_limit: int, max_run_length: int) -> PairShard:
    """Returns `shard` with capacity for item codes below `item_limit`, and for runs of `max_run_length` pairs."""
    header, tables, item_counts, runs, queue, partners, partitioned_profile = shard
    if partners.shape[1] < 2 * max_run_length + LANE_COUNT:
        queue = np.zeros((6, _MAX_QUEUED_PAIRS + _PREFETCH_DISTANCE + 2 * max_run_length), np.uint32)
        partners = np.zeros((4, 4 * max_run_length + LANE_COUNT), np.uint32)
    tables = ensure_count_table_capacity(tables, (item_limit >> header[0]["shard_bits"]) + 1, item_limit)
    item_counts = ensure_capacity(item_counts, item_limit)
    partitioned_profile = ensure_capacity(partitioned_profile, max_run_length)
    return PairShard(header, tables, item_counts, runs, queue, partners, partitioned_profile)


@inline_helper
def compute_fixed_point_scale(partner_count: int) -> float:
    """Returns the fixed-point value of 1, such that a sum over `partner_count` partners cannot overflow."""
    return float(1 << 61 - compute_bit_length(partner_count))


@inline_helper
def _is_local(item: Lanes, shard_index: int, shard_bits: int) -> Lanes:
    """Returns whether the count table of `item`, an integer or a vector, is in the shard `shard_index`."""
    return item & (1 << shard_bits) - 1 == shard_index


@inline_helper
def _truncate_lane_mask(lane_count: int, lane_mask: int) -> int:
    """Clears the bits of `lane_mask` from `lane_count` on."""
    return lane_mask & (1 << min(lane_count, LANE_COUNT)) - 1


@inline_helper
def _partition_profile(
    profile: Array, shard_index: int, shard_bits: int, include_remote: bool, output: Array
) -> tuple[int, int]:
    """Copies the local items to `output`, then the remote ones if `include_remote`. Returns (local, total) counts.

    A remote item's pairs are in this shard only if the other item is local.
    """
    local_count = count = 0
    for is_remote_pass in range(1 + include_remote):
        local_count = count
        for start in range(0, len(profile), LANE_COUNT):
            local_lanes = compute_lane_bitmask(_is_local(load_lanes_masked(profile, start), shard_index, shard_bits))
            selected = _truncate_lane_mask(len(profile) - start, local_lanes ^ -is_remote_pass)
            while selected:
                output[to_unsigned(count)] = profile[to_unsigned(start + count_trailing_zeros(selected))]
                count += 1
                selected &= selected - 1
    return local_count if include_remote else count, count


@inline_helper
def _prefetch_item(shard: PairShard, shard_bits: int, items: Array, index: int) -> None:
    item = items[to_unsigned(min(index, len(items) - 1))]
    prefetch(shard.tables.headers, item >> shard_bits)
    prefetch(shard.item_counts, item)


@inline_helper
def _set_partner(shard: PairShard, shard_bits: int, position: int, item: int) -> None:
    partners = shard.partners
    column = to_unsigned(position)
    table = shard.tables.headers[to_unsigned(item >> shard_bits)]
    partners[_BLOCK, column], partners[_ORDER, column] = table["block"], table["order"]
    partners[_ITEM, column], partners[_ITEM_COUNT, column] = item, shard.item_counts[to_unsigned(item)]


@inline_helper
def _enqueue_pairs(
    shard: PairShard, shard_index: int, shard_bits: int, item: int, start: int, end: int, queue_length: int
) -> int:
    """Queues the local pairs of `item` with the partners from `start` to `end`. Returns the new queue length."""
    queue = shard.queue
    partners = shard.partners
    table = shard.tables.headers[to_unsigned(item >> shard_bits)]
    partner_index = start
    while partner_index < end:
        partner_items = load_lanes(partners[_ITEM], partner_index)
        position = queue_length + partner_index - start
        owners, keys = max(partner_items, item), min(partner_items, item)
        blocks = select_lanes(owners == item, table["block"], load_lanes(partners[_BLOCK], partner_index))
        orders = select_lanes(owners == item, table["order"], load_lanes(partners[_ORDER], partner_index))
        store_lanes(queue[_OWNER], position, owners)
        store_lanes(queue[_KEY], position, keys)
        store_lanes(queue[_KEY_MASK], position, compute_key_masks(owners))
        store_lanes(queue[_HOME_LINE], position, compute_home_line(blocks, orders, keys))
        store_lanes(queue[_PARTNER_COUNT], position, load_lanes(partners[_ITEM_COUNT], partner_index))
        partner_index += LANE_COUNT
    queue_end = queue_length + end - start
    return _drop_remote_pairs(queue, shard_index, shard_bits, queue_length, queue_end) if shard_bits else queue_end


@inline_helper
def _drop_remote_pairs(queue: Array, shard_index: int, shard_bits: int, start: int, end: int) -> int:
    """Compacts queue[:, start:end] to the pairs whose owner is local. Returns the new end."""
    output_index = start
    for vector_start in range(start, end, LANE_COUNT):
        local_lanes = compute_lane_bitmask(_is_local(load_lanes(queue[_OWNER], vector_start), shard_index, shard_bits))
        selected = _truncate_lane_mask(end - vector_start, local_lanes)
        while selected:
            for row in range(_PAIR_COUNT):
                queue[row, to_unsigned(output_index)] = queue[
                    row, to_unsigned(vector_start + count_trailing_zeros(selected))
                ]
            output_index += 1
            selected &= selected - 1
    return output_index


@kernel
def apply_log(shard: PairShard, weights: Array, log: ChangeLog, start: int, lists: EncodedLists, sums: Array) -> int:
    """Applies the entries from `start` on, until a list's items do not fit in `sums`. Returns the next entry's index.

    An entry that changes a profile becomes one run. A list becomes two runs for each of its items: one against the
    profile, and one against the list's items with smaller codes.
    """
    header = shard.header[0]
    item_counts = shard.item_counts
    shard_index, shard_bits = header["shard_index"], header["shard_bits"]
    entry_index = start
    run_count = queue_length = sums_start = 0
    while entry_index < len(log.entries):
        entry = log.entries[entry_index]
        profile = get_entry_profile(log, entry_index)
        profile_size = len(profile)
        item = to_signed(entry["item"])  # for a list, its row, until the runs are queued
        run_kind = to_signed(entry["in_profile"])
        items = profile[:0]
        if entry["kind"] == LIST_ENTRY:
            items = lists.items[lists.offsets[item] : lists.offsets[item + 1]]
            prefetch(lists.items, lists.offsets[item] + _PREFETCH_DISTANCE)
            if sums_start + len(items) > len(sums):
                break
        elif run_kind:
            item_counts[item] += run_kind
            header["profile_count"] += run_kind * (profile_size == 1)

        # A flush in the middle of a list must not reallocate a table, so the pending updates are executed first.
        list_pair_count = len(items) * (profile_size + len(items) // 2)
        if queue_length + list_pair_count >= _MAX_QUEUED_PAIRS or run_count + 2 * len(items) >= _MAX_QUEUED_RUNS:
            _flush_queue(shard, run_count, queue_length, weights, sums)
            run_count = queue_length = 0
        prefetch(log.entries, entry_index + 16)
        for line in range(4):
            prefetch(log.profiles, entry["profile_end"] + 4 * _PREFETCH_DISTANCE + line * WORDS_PER_LINE)

        # Load the partners: the profile, with its local items first, and then the sorted list.
        local_count = profile_size
        if shard_bits:
            include_remote = len(items) > 0 or _is_local(item, shard_index, shard_bits)
            local_count, partner_count = _partition_profile(
                profile, shard_index, shard_bits, include_remote, shard.partitioned_profile
            )
            profile = shard.partitioned_profile[:partner_count]
        for position in range(len(profile)):
            _prefetch_item(shard, shard_bits, log.profiles, entry["profile_end"] + _PREFETCH_DISTANCE - position)
            _set_partner(shard, shard_bits, position, profile[to_unsigned(position)])
        for rank, listed_item in enumerate(items):
            _prefetch_item(shard, shard_bits, lists.items, lists.offsets[item + 1] + rank)
            _set_partner(shard, shard_bits, profile_size + _count_smaller_items(items, listed_item), listed_item)

        # Queue the runs.
        scale = compute_fixed_point_scale(profile_size + len(items))
        for entry_run_index in range(2 * len(items) + (run_kind != 0)):
            rank = entry_run_index >> 1
            run_start = queue_length
            if entry_run_index & 1:  # The list is sorted, so `item` owns all pairs of this run.
                item = to_signed(shard.partners[_ITEM, to_unsigned(profile_size + rank)])
                run_kind = _READ_LIST_PAIRS
                partner_start = profile_size
                partner_end = profile_size + rank * _is_local(item, shard_index, shard_bits)
            else:
                if len(items):
                    item = to_signed(items[to_unsigned(rank)])
                    run_kind = _READ_PROFILE_PAIRS
                partner_start = 0
                partner_end = profile_size if _is_local(item, shard_index, shard_bits) else local_count
            queue_length = _enqueue_pairs(
                shard, shard_index, shard_bits, item, partner_start, partner_end, queue_length
            )
            run = shard.runs[to_unsigned(run_count)]
            run["kind"] = run_kind
            run["start"], run["end"] = run_start, queue_length
            run["sums_index"] = sums_start + rank
            run["scale"] = scale
            run["item_count"], run["profile_count"] = item_counts[to_unsigned(item)], header["profile_count"]
            run_count += queue_length > run_start
            if queue_length >= _MAX_QUEUED_PAIRS or run_count == _MAX_QUEUED_RUNS:
                _flush_queue(shard, run_count, queue_length, weights, sums)
                run_count = queue_length = 0
        sums_start += len(items)
        entry_index += 1
    _flush_queue(shard, run_count, queue_length, weights, sums)
    return entry_index


@inline_helper
def _count_smaller_items(items: Array, item: int) -> int:
    """Returns the sorted position of `item`. This rank sort is branchless, and far cheaper than the pair lookups."""
    count = np.int32(0)
    for index in range(to_unsigned(len(items))):
        count = np.int32(count + (items[index] < np.int32(item)))
    return int(count)


@kernel_helper
def _flush_queue(shard: PairShard, run_count: int, queue_length: int, weights: Array, sums: Array) -> None:
    """Executes the queued runs in order. Consecutive read runs are executed as one batch."""
    disable_inlining()
    for line in shard.queue[_HOME_LINE, : min(_PREFETCH_DISTANCE, queue_length)]:
        prefetch_to_outer_cache(shard.tables.excess.arena.words, line * WORDS_PER_LINE)
    executed_end = 0
    for run_index in range(run_count):
        run = shard.runs[run_index]
        if run["kind"] == 1:  # A constant delta lets the compiler eliminate half of `add_count`.
            _update_counts(shard, run["start"], run["end"], queue_length, 1)
        elif run["kind"] == -1:
            _update_counts(shard, run["start"], run["end"], queue_length, -1)
        elif run_index + 1 < run_count and shard.runs[run_index + 1]["kind"] >= _READ_PROFILE_PAIRS:
            continue
        else:
            _read_counts(shard, executed_end, run["end"])
        executed_end = run["end"]
    _compute_sums(shard, run_count, weights, sums)


@inline_helper
def _update_counts(shard: PairShard, start: int, end: int, queue_length: int, delta: int) -> None:
    """Adds `delta` to the counts of the pairs in queue[:, start:end]."""
    tables = shard.tables
    queue = shard.queue
    shard_bits = shard.header[0]["shard_bits"]
    owners, keys, masks, lines = queue[_OWNER], queue[_KEY], queue[_KEY_MASK], queue[_HOME_LINE]
    upcoming_lines = queue[_HOME_LINE, _PREFETCH_DISTANCE:]
    for index in range(to_unsigned(start), to_unsigned(end)):
        prefetch_to_outer_cache(tables.excess.arena.words, upcoming_lines[index] * WORDS_PER_LINE)
        was_reallocated = add_count(tables, owners[index] >> shard_bits, lines[index], masks[index], keys[index], delta)
        if is_unlikely(was_reallocated):
            _update_home_lines(queue, tables.headers[owners[index] >> shard_bits], owners[index], index, queue_length)


@kernel_helper
def _update_home_lines(queue: Array, table: Record, owner: int, start: int, end: int) -> None:
    """Recomputes the home lines of the pairs of `owner` in queue[:, start:end], after `table` was reallocated."""
    disable_inlining()
    owners, keys, lines = queue[_OWNER], queue[_KEY], queue[_HOME_LINE]
    block, order = table["block"], table["order"]
    for index in range(start, end, LANE_COUNT):
        new_lines = compute_home_line(block, order, load_lanes(keys, index))
        store_lanes(lines, index, select_lanes(load_lanes(owners, index) == owner, new_lines, load_lanes(lines, index)))


@inline_helper
def _read_counts(shard: PairShard, start: int, end: int) -> None:
    """Fills in queue[_PAIR_COUNT, start:end]."""
    tables = shard.tables
    queue = shard.queue
    words = shard.tables.excess.arena.words
    shard_bits = shard.header[0]["shard_bits"]
    keys, masks, counts, lines = queue[_KEY], queue[_KEY_MASK], queue[_PAIR_COUNT], queue[_HOME_LINE]
    upcoming_lines = queue[_HOME_LINE, _PREFETCH_DISTANCE:]
    for index in range(to_unsigned(start), to_unsigned(end)):
        prefetch_to_outer_cache(words, upcoming_lines[index] * WORDS_PER_LINE)
        counts[index] = peek_word(words, lines[index], masks[index], keys[index])
    for vector_start in range(start, end, LANE_COUNT):
        decoded_counts, slow_lanes = decode_counts(
            load_lanes(counts, vector_start), load_lanes(masks, vector_start), load_lanes(keys, vector_start)
        )
        store_lanes(counts, vector_start, decoded_counts)
        slow_lanes = _truncate_lane_mask(end - vector_start, slow_lanes)
        while is_unlikely(slow_lanes != 0):
            pair = vector_start + count_trailing_zeros(slow_lanes)
            slow_lanes &= slow_lanes - 1
            counts[pair] = get_count(tables, queue[_OWNER, pair] >> shard_bits, lines[pair], masks[pair], keys[pair])


@kernel_helper
def _compute_sums(shard: PairShard, run_count: int, weights: Array, sums: Array) -> None:
    """Reduces the pair counts of each read run to its listed item's record in `sums`."""
    disable_inlining()
    pair_counts, partner_counts = shard.queue[_PAIR_COUNT], shard.queue[_PARTNER_COUNT]
    for run in shard.runs[:run_count]:
        item_weights = weights[run["item_count"]]
        scale = run["scale"]
        start, end = to_unsigned(run["start"]), to_unsigned(run["end"])
        if run["kind"] == _READ_LIST_PAIRS:
            total = 0.0
            for index in range(start, end):
                total += pair_counts[index] * weights[partner_counts[index]]["inverse_sqrt"]
            sums[run["sums_index"]]["inner_cosine_sum"] = total * item_weights["inverse_sqrt"] * scale
        elif run["kind"] == _READ_PROFILE_PAIRS:
            item_sums = sums[run["sums_index"]]
            log_profile_count = weights[run["profile_count"]]["log"]
            cosine_sum = max_cosine = affinity_sum = max_affinity = 0
            for index in range(start, end):
                pair_count = pair_counts[index]
                partner_weights = weights[partner_counts[index]]
                # 1 − pmi(i,j) = (ln n(i) + ln n(j) − 2 ln n(i,j)) / (ln N − ln n(i,j)), or 0 for 0/0.
                log_pair_count = weights[pair_count]["log"]
                numerator = item_weights["log"] + partner_weights["log"] - 2 * log_pair_count
                pmi_distance = numerator / (log_profile_count - log_pair_count + 1e-300)
                cosine = int(pair_count * partner_weights["inverse_sqrt"] * (item_weights["inverse_sqrt"] * scale))
                affinity = int((2 - pmi_distance) * scale) & -to_signed(pair_count != 0)  # 0 if n(i,j) is 0
                cosine_sum += cosine
                max_cosine = max(max_cosine, cosine)
                affinity_sum += affinity
                max_affinity = max(max_affinity, affinity)
            item_sums["cosine_sum"], item_sums["max_cosine"] = cosine_sum, max_cosine
            item_sums["affinity_sum"], item_sums["max_affinity"] = affinity_sum, max_affinity
