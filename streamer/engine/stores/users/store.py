"""The user store: the items that each user has seen.

It applies a step's interactions and lists in event-time order, emits the change log, and computes each list's user
facts.

Invariants:

- At equal timestamps, lists are applied before interactions.
- User code 0 is an anonymous user, or one in another worker's shards. It never has a row.
- The kernel never allocates an array. It stops when the log is full or an expiry queue needs a refill, and resumes from
  its cursor.
- A yielded chunk of the change log is valid only until the next one is requested.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, compute_offsets, ensure_capacity
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.intrinsics import prefetch, prefetch_record, to_unsigned
from streamer.columnar.jit import inline_helper, kernel
from streamer.engine.encoding import EncodedInteractions, EncodedLists
from streamer.engine.join.feedback import JoinView
from streamer.engine.join.recent_events import INTERACTION_DTYPE
from streamer.engine.memory import hash_table
from streamer.engine.memory.arena import create_arena, get_allocated_bytes, get_high_water_bytes, prefault_pages
from streamer.engine.memory.hash_table import HashTables, ensure_owner_capacity
from streamer.engine.memory.id_table import IdStrings, IdTable
from streamer.engine.shards import is_in_shards
from streamer.engine.stores.changelog import (
    LIST_ENTRY,
    ChangeLog,
    LogWriter,
    append_entry,
    attach_profile,
    create_log_writer,
    drain_log,
    has_log_capacity,
)
from streamer.engine.stores.users.expiry_queues import UserItemRows, copy_all_rows, create_queues, refill_queue
from streamer.engine.stores.users.profiles import USER_DTYPE, Profiles, get_profile, get_row_time, prefetch_profile
from streamer.engine.stores.users.rewind import (
    RewindBuffers,
    create_rewind_buffers,
    find_undone_items,
    get_rewound_time,
    log_redo_entries,
    log_undo_entries,
)
from streamer.engine.stores.users.seen import (
    NO_QUEUE,
    SEEN_HEADER_DTYPE,
    SeenSets,
    apply_interaction,
    erase_user,
    expire_rows,
)
from streamer.model.events import ERASURE, IRRELEVANT, MIN_TIMESTAMP, UNLIMITED

# The initial capacity of one chunk of the change log.
LOG_ENTRY_CAPACITY = 2**16
LOG_PROFILE_ITEM_CAPACITY = 2**20
NO_LISTS = EncodedLists(
    np.empty(0, np.int64),
    np.empty(0, np.int32),
    np.zeros(1, np.int64),
    np.empty(0, np.int32),
    np.empty((2, 0), np.int64),
)
_RESTORED_ROWS_PER_STEP = 2**18
_PREFAULT_BYTES = 2**22
_INTERACTION_PREFETCH_DISTANCE = 8
_LIST_PREFETCH_DISTANCE = 3
# The elements of the kernel's cursor.
_NEXT_INTERACTION, _NEXT_LIST = range(2)


class UserStep(NamedTuple):
    interactions: EncodedInteractions
    lists: EncodedLists
    join: JoinView
    watermark: int
    attach_profiles: bool  # whether to attach the user's profile to each list entry of the change log


class UserFacts(NamedTuple):
    """The field names are the column names that metrics read."""

    age: Array  # for each listed item: the milliseconds since the user last interacted with it, or NaN
    profile_size: Array  # for each list
    seen_items: Array  # for each list: the size of the user's seen set

    @classmethod
    def allocate_columns(cls, lists: EncodedLists) -> UserFacts:
        return cls(np.empty(len(lists.items)), *np.empty((2, len(lists.time)), np.int32))


class UserStore:
    def __init__(
        self,
        item_ids: IdTable,
        history_ms: int | None,
        recent_ms: int | None,
        max_profile_size: int | None,
        address_space_bytes: int,
    ) -> None:
        """None means no limit for `history_ms` and `max_profile_size`. If `recent_ms` is None, no row is recent."""
        self.ids = IdTable()
        self._item_ids = item_ids
        history_ms = history_ms or UNLIMITED
        header = np.zeros(1, SEEN_HEADER_DTYPE)
        header["now"] = MIN_TIMESTAMP
        header["history_ms"] = history_ms
        header["recent_ms"] = min(recent_ms, history_ms) if recent_ms else -UNLIMITED
        header["max_profile_size"] = max_profile_size or UNLIMITED
        header["exhausted_queue"] = NO_QUEUE
        overflow = HashTables(np.zeros(1, hash_table.TABLE_HEADER_DTYPE), create_arena(address_space_bytes))
        self._seen = SeenSets(header, create_queues(), Profiles(np.zeros(1, USER_DTYPE), overflow))
        self._writer = create_log_writer(LOG_ENTRY_CAPACITY, LOG_PROFILE_ITEM_CAPACITY)
        self._rewind_buffers = create_rewind_buffers(0, 0)

    def __len__(self) -> int:
        """Returns the number of users who have a row."""
        return int(self._seen.header[0]["user_count"])

    @property
    def watermark(self) -> int:
        return int(self._seen.header[0]["now"])

    @property
    def row_count(self) -> int:
        return int(self._seen.header[0]["row_count"])

    @property
    def nbytes(self) -> int:
        _, queues, (users, overflow) = self._seen
        arrays = queues.rings, queues.heaps, users, overflow.headers
        return get_allocated_bytes(overflow.arena) + sum(array.nbytes for array in arrays) + self.ids.nbytes

    def apply_step(self, step: UserStep, facts: UserFacts) -> Iterator[ChangeLog]:
        """Applies `step`, fills in `facts`, and yields the change log in chunks."""
        self._ensure_capacity()
        cursor = np.zeros(2, np.int64)
        is_done = False
        while not is_done:
            is_done = _apply_events(
                self._seen,
                self._writer,
                self.ids.strings,
                self._item_ids.strings,
                step,
                self._rewind_buffers,
                facts,
                cursor,
            )
            header, queues, profiles = self._seen
            exhausted_queue = int(header[0]["exhausted_queue"])
            if exhausted_queue == NO_QUEUE:
                yield self._drain_log(is_done)
            else:
                header["exhausted_queue"] = NO_QUEUE
                self._seen = SeenSets(header, refill_queue(queues, exhausted_queue, profiles, self.row_count), profiles)

    def resample(self, sample_rate: float) -> RaggedArray[Array]:
        """Selects the fraction `sample_rate` of users as the pair sample, and returns their profiles."""
        threshold = self._seen.header["sample_threshold"] = np.ceil(sample_rate * 2**32)
        records = self._seen.profiles.users
        users = np.flatnonzero((records["profile_size"] > 0) & (records["sample_hash"] < threshold))
        offsets = compute_offsets(records["profile_size"][users])
        items = np.empty(offsets[-1], np.int32)
        _copy_profiles(self._seen.profiles, users, items)
        return RaggedArray(offsets, items)

    def prefault(self) -> None:
        arena = self._seen.profiles.overflow.arena
        prefault_pages(arena.words, get_high_water_bytes(arena), _PREFAULT_BYTES)

    def free_ids(self) -> None:
        """Frees the ids of the users who have no row."""
        self.ids.retain_codes(self._seen.profiles.users["seen_count"][: self.ids.code_limit] > 0)

    def copy_rows(self) -> UserItemRows:
        return copy_all_rows(self._seen.profiles, self.row_count)

    def find_rows(self, users: Array, items: Array) -> UserItemRows:
        """Returns the row of each pair of `users` and `items`, and omits the pairs that have none."""
        times = np.empty(len(users), np.int64)
        _find_row_times(self._seen.profiles, users, items, times)
        return UserItemRows(times, users, items)[times != MIN_TIMESTAMP]

    def restore(self, now: int, rows: UserItemRows, users: Array, in_time_order: bool) -> Iterator[ChangeLog]:
        """Adds `users`, who must have no row yet. Yields a change log with one interaction for each of `rows`.

        `rows.user` indexes `users`. The history and the profile size may differ from those at the time of saving.
        This store accepts any order, and is fastest with `rows` grouped by user; `in_time_order` sorts them for the
        consumers of the log. Call `resample` afterwards.
        """
        self._seen.header["now"] = now
        if in_time_order:
            rows = rows[np.argsort(rows.time, kind="stable")]
        return self._apply_rows(rows, users, IRRELEVANT)

    def retain_shards(self, shards: frozenset[int]) -> Iterator[ChangeLog]:
        """Removes the users outside `shards`. Yields a change log that erases them. Call `resample` afterwards."""
        users = np.flatnonzero(self._seen.profiles.users["seen_count"]).astype(np.int32)
        users = users[~is_in_shards(shards, compute_fingerprints(self.ids.get_ids(users)))]
        rows = UserItemRows(np.full(len(users), self.watermark - 1), np.arange(len(users)), np.zeros_like(users))
        yield from self._apply_rows(rows, users, ERASURE)
        self.free_ids()

    def _apply_rows(self, rows: UserItemRows, users: Array, kind: int) -> Iterator[ChangeLog]:
        """Applies each of `rows` as an interaction of `kind`, with an empty pair sample."""
        self._seen.header["sample_threshold"] = 0
        for start in range(0, len(rows), _RESTORED_ROWS_PER_STEP):
            chunk = rows[start : start + _RESTORED_ROWS_PER_STEP]
            records = np.zeros(len(chunk), INTERACTION_DTYPE)
            records["time"], records["item"] = chunk.time, chunk.item
            kinds = np.full(len(chunk), kind, np.uint8)
            interactions = EncodedInteractions(
                chunk.time.copy(), users[chunk.user], chunk.item.copy(), kinds, NO_LISTS.keys
            )
            step = UserStep(interactions, NO_LISTS, JoinView.make_unjoined(records, 0), self.watermark, False)
            yield from self.apply_step(step, UserFacts.allocate_columns(NO_LISTS))

    def _drain_log(self, is_done: bool) -> ChangeLog:
        log = drain_log(self._writer)
        if not is_done and not len(log.entries):  # A single event exceeds the writer's capacity.
            self._writer = create_log_writer(2 * len(self._writer.entries), 2 * len(self._writer.profiles))
        return log

    def _ensure_capacity(self) -> None:
        header, queues, profiles = self._seen
        user_limit, item_limit = self.ids.code_limit, self._item_ids.code_limit
        if len(self._rewind_buffers.slot_by_item) < item_limit:
            self._rewind_buffers = create_rewind_buffers(2 * item_limit, header[0]["max_profile_size"])
        profiles = Profiles(
            ensure_capacity(profiles.users, user_limit), ensure_owner_capacity(profiles.overflow, user_limit)
        )
        self._seen = SeenSets(header, queues, profiles)


@kernel
def _apply_events(
    seen: SeenSets, log: LogWriter, user_ids: IdStrings, item_ids: IdStrings, step: UserStep, buffers: RewindBuffers,
    facts: UserFacts, cursor: Array,
) -> bool:  # fmt: skip
    """Merges the step's interactions and lists by event time, and applies them from the rows in `cursor` on.

    Returns False if it stopped early, because `log` is full or an expiry queue needs a refill.
    """
    interactions, lists = step.interactions, step.lists
    while True:
        interaction_row, list_row = cursor[_NEXT_INTERACTION], cursor[_NEXT_LIST]
        list_time = lists.time[list_row] if list_row < len(lists.time) else step.watermark
        is_interaction = interaction_row < len(interactions.time) and interactions.time[interaction_row] < list_time
        time = interactions.time[interaction_row] if is_interaction else list_time
        if not expire_rows(seen, log, time):
            return False
        if is_interaction:
            _prefetch_users(
                seen.profiles, interactions.user, interactions.time, interaction_row, _INTERACTION_PREFETCH_DISTANCE
            )
            user, kind = interactions.user[interaction_row], interactions.kind[interaction_row]
            is_applied = True
            if user and kind == ERASURE:
                is_applied = erase_user(seen, log, user, time)
            elif user:
                record_index = step.join.start_index + interaction_row
                prefetch(step.join.interactions.records, record_index + 2 * _INTERACTION_PREFETCH_DISTANCE)
                record = step.join.interactions.records[to_unsigned(record_index)]
                is_applied = apply_interaction(seen, log, user_ids, item_ids, user, kind, record)
        elif list_row < len(lists.time):
            _prefetch_users(seen.profiles, lists.user, lists.time, list_row, _LIST_PREFETCH_DISTANCE)
            is_applied = _apply_list(seen, log, item_ids, step, list_row, interaction_row, buffers, facts)
        else:
            return True
        if not is_applied:
            return False
        cursor[_NEXT_INTERACTION if is_interaction else _NEXT_LIST] += 1


@inline_helper
def _prefetch_users(profiles: Profiles, users: Array, times: Array, row: int, distance: int) -> None:
    """Prefetches in three stages, since each address depends on the previous load: columns, user record, profile."""
    if row + 2 * distance < len(users):
        prefetch(users, row + 8 * distance)
        prefetch(times, row + 8 * distance)
        prefetch_record(profiles.users, users[to_unsigned(row + 2 * distance)])
        prefetch_profile(profiles, users[to_unsigned(row + distance)])


@inline_helper
def _apply_list(
    seen: SeenSets, log: LogWriter, item_ids: IdStrings, step: UserStep, row: int, applied_count: int,
    buffers: RewindBuffers, facts: UserFacts,
) -> bool:  # fmt: skip
    """Logs the list in `row` and fills in its `facts`, after `applied_count` of the step's interactions.

    Returns False if `log` is full.
    """
    lists, join = step.lists, step.join
    user, time = lists.user[row], lists.time[row]
    undo_start = log.lengths[0]["entries"]
    prefetch(lists.items, lists.offsets[row + 1] + 32)
    profile = get_profile(seen.profiles, user)
    undone_count = 0
    if len(profile) and (time < seen.header[0]["now"] or join.first_skewed_indices[row]):
        undone_count = find_undone_items(
            seen,
            join.interactions,
            join.start_index + applied_count,
            join.list_records[row],
            join.first_skewed_indices[row],
            user,
            buffers,
        )
    # An undone item has one entry. It may also leave the profile and let an evicted item back in. Redoing doubles that.
    max_profile_changes = 4 * min(undone_count, len(profile))
    if not has_log_capacity(
        log, 2 * undone_count + max_profile_changes + 1, (max_profile_changes + 1) * (len(profile) + 1)
    ):
        return False
    if undone_count:
        profile = buffers.profile[: log_undo_entries(seen, log, item_ids, user, undone_count, buffers)]
    undo_end = log.lengths[0]["entries"]
    append_entry(log, LIST_ENTRY, time, user, row)
    if step.attach_profiles:
        attach_profile(log, profile)
    if undone_count:
        log_redo_entries(log, undo_start, undo_end)

    facts.profile_size[row] = len(profile)
    facts.seen_items[row] = seen.profiles.users[user]["seen_count"]
    for slot in range(undone_count):
        facts.seen_items[row] -= buffers.items[slot]["time"] == MIN_TIMESTAMP
    for index in range(to_unsigned(lists.offsets[row]), to_unsigned(lists.offsets[row + 1])):
        seen_at = get_row_time(seen.profiles, user, lists.items[index])
        seen_at = get_rewound_time(buffers, undone_count, lists.items[index], seen_at) if undone_count else seen_at
        facts.age[index] = time - seen_at if MIN_TIMESTAMP < seen_at < time else np.nan
    return True


@kernel
def _copy_profiles(profiles: Profiles, users: Array, items: Array) -> None:
    """Concatenates the profiles of `users` into `items`."""
    item_count = 0
    for user in users:
        for item in get_profile(profiles, user):
            items[item_count] = item
            item_count += 1


@kernel
def _find_row_times(profiles: Profiles, users: Array, items: Array, times: Array) -> None:
    for index, user in enumerate(users):
        times[index] = get_row_time(profiles, user, items[index]) if items[index] else MIN_TIMESTAMP
