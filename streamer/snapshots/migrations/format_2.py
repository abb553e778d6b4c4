"""Converts a snapshot of format 2 to format 3. The layout is the same, but the fingerprints of some ids have changed.

The fingerprint of format 2 was seeded with a signed product that overflows, so its values depended on the compiler:

- Numba 0.68 folded the seed to a constant, so ids with the same words but different lengths collided. Format 3 has the
  same fingerprint for every id that cannot collide with a shorter one, and the same 32-bit hash for all ids.
- Numba 0.61 kept the length in the seed. Format 3 then has another fingerprint for every id of 8 bytes or more.

A fingerprint cannot be inverted, so a saved key is translated only if its id is saved somewhere in the snapshot. That
is why the input must be a full snapshot with all shards. Erasures are saved as BLAKE2 hashes, which have not changed.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, StringArray
from streamer.columnar.hashing import compute_fingerprints, hash_integers, mix_integers
from streamer.columnar.serialization import SerializedTree, deserialize, evaluate_tree, serialize
from streamer.engine.checkpoint.user_records import UserRecords

type _FingerprintFunction = Callable[[StringArray], Array]

# These constants describe format 2.
_CONSTANT_SEED = -(2**63)
_SEED_MULTIPLIER = -0x61C8864680B583EB
_BY_USER, _BY_REQUEST = range(2)
_LABEL_SEPARATOR = "\x1f"
_LABELS_NOT_SHARED_WITH_SHADOWS = ("model", "user_activity")
_VISIT_MS = 15 * 60_000


def migrate_snapshot(snapshot: SerializedTree) -> SerializedTree:
    """Translates the keys in `snapshot` in place, and returns it. It must contain no deferred subtrees."""
    engine = snapshot["engine"]
    has_length_seed = _detect_length_seed(snapshot)
    legacy_function = partial(compute_legacy_fingerprints, has_length_seed=has_length_seed)
    users = _KeyMap.from_ids(list(_iterate_user_ids(snapshot)), legacy_function)
    requests = _KeyMap.from_ids(list(_iterate_list_ids(snapshot, "request")), legacy_function)
    label_strings = _collect_labels(snapshot)
    labels = _KeyMap.from_ids([label_strings], legacy_function)
    shadow_labels = _KeyMap.from_ids([_get_shadow_labels(label_strings, snapshot["settings"])], legacy_function)

    visit_keys = []
    item_ids = _get_item_ids(engine)
    for lists in engine["scorer"]["open_lists"].values():
        list_users, list_requests, list_labels = (_read_strings(lists[key]) for key in ("user", "request", "labels"))
        old_keys = lists["user_key"]
        new_keys = np.where(list_users.is_present, compute_fingerprints(list_users), old_keys)
        lists["user_key"] = new_keys
        users.add_evidence(new_keys, lists["time"])
        requests.add_evidence(compute_fingerprints(list_requests), new_keys)
        visit_keys.append(
            _pair_visit_keys(old_keys, legacy_function(list_labels), new_keys, compute_fingerprints(list_labels))
        )
        _migrate_signatures(lists, item_ids, legacy_function)
    for records in _iterate_shards(engine):
        user_keys = compute_fingerprints(_read_strings(records["users"]["id"]))
        users.add_evidence(user_keys[records["rows"]["user"]], records["rows"]["time"])

    visits = engine["scorer"]["visits"]
    for records in _iterate_shards(engine):
        visit_keys.append(_migrate_last_lists(records, users, labels, has_length_seed, visits["now"] - _VISIT_MS))
        _migrate_shown_records(records, users, has_length_seed)
    visits["key"] = _KeyMap(visit_keys).translate(visits["key"]).keys
    _migrate_join(engine["state"]["join"], users, requests, shadow_labels)
    if outcomes := engine["scorer"]["outcomes"]:
        waiting = outcomes["waiting"]
        waiting["user"] = users.translate(waiting["user"], waiting["time"]).keys
    if has_length_seed:  # The shard follows from the 32-bit hash, which has changed too.
        all_records = UserRecords.concat([deserialize(UserRecords, records) for records in _iterate_shards(engine)])
        engine["users"] = evaluate_tree(serialize(all_records.split_into_shards()))
    return snapshot


def compute_legacy_fingerprints(ids: StringArray, has_length_seed: bool) -> Array:
    """Returns each id's fingerprint in format 2. Unlike a kernel's, NumPy's int64 arithmetic wraps around."""
    fingerprints = compute_fingerprints(ids)
    long_rows = np.flatnonzero(fingerprints < 0)
    if not len(long_rows):
        return fingerprints
    starts = ids.offsets[long_rows]
    lengths = ids.lengths[long_rows] - 1
    word_at_offset: Array = np.ndarray(len(ids.values) - 7, np.int64, ids.values, strides=1)
    states = lengths * _SEED_MULTIPLIER if has_length_seed else np.full(len(long_rows), _CONSTANT_SEED)
    rows = np.arange(len(long_rows))
    for offset in range(0, lengths.max(), 8):
        rows = rows[lengths[rows] > offset]
        words = word_at_offset[starts[rows] + np.minimum(offset, lengths[rows] - 8)]
        mixed = mix_integers(states[rows] ^ words).view(np.uint64)
        states[rows] = (mixed ^ mixed >> 29).view(np.int64)
    fingerprints[long_rows] = states | np.iinfo(np.int64).min
    return fingerprints


class _Translation(NamedTuple):
    keys: Array  # A key that could not be translated is unchanged.
    is_unknown: Array  # The key is the hash of an id that is not saved.
    is_ambiguous: Array  # Several saved ids have the key, and nothing shows which one is meant.


class _KeyMap:
    """Maps the keys of format 2 to those of format 3, for one kind of id.

    If several ids share an old key, a record's *context*, such as its timestamp, may identify its id.
    """

    def __init__(self, key_pairs: Sequence[tuple[Array, Array]]) -> None:
        """Takes arrays of old keys, each with the array of the corresponding new keys."""
        no_keys = np.empty(0, np.int64)
        old_keys, new_keys = map(np.concatenate, zip((no_keys, no_keys), *key_pairs, strict=True))
        new_keys, first_rows = np.unique(new_keys, return_index=True)
        order = np.argsort(old_keys[first_rows])
        self._old_keys = old_keys[first_rows][order]
        self._new_keys = new_keys[order]
        duplicate_keys = self._old_keys[1:][self._old_keys[1:] == self._old_keys[:-1]]
        self._colliding_new_keys = self._new_keys[np.isin(self._old_keys, duplicate_keys)]
        self._evidence: set[tuple[int, int]] = set()

    @classmethod
    def from_ids(cls, id_columns: Sequence[StringArray], legacy_function: _FingerprintFunction) -> _KeyMap:
        return cls([(legacy_function(ids), compute_fingerprints(ids)) for ids in id_columns])

    def add_evidence(self, new_keys: Array, contexts: Array) -> None:
        """Records that the id with each of `new_keys` has a record with the corresponding context."""
        rows = np.isin(new_keys, self._colliding_new_keys)
        self._evidence.update(zip(new_keys[rows].tolist(), contexts[rows].tolist(), strict=True))

    def translate(self, old_keys: Array, contexts: Array | None = None) -> _Translation:
        starts = self._old_keys.searchsorted(old_keys, "left")
        ends = self._old_keys.searchsorted(old_keys, "right")
        keys = old_keys.copy()
        is_unique = ends - starts == 1
        keys[is_unique] = self._new_keys[starts[is_unique]]
        is_ambiguous = ends - starts > 1
        if contexts is not None:
            for row in np.flatnonzero(is_ambiguous).tolist():
                candidates = self._new_keys[starts[row] : ends[row]].tolist()
                matches = [key for key in candidates if (key, int(contexts[row])) in self._evidence]
                if len(matches) == 1:
                    keys[row] = matches[0]
                    is_ambiguous[row] = False
        return _Translation(keys, (starts == ends) & (old_keys < 0), is_ambiguous)


def _read_strings(tree: SerializedTree) -> StringArray:
    return StringArray(tree["offsets"], tree["values"])


def _iterate_shards(engine: SerializedTree) -> Iterator[SerializedTree]:
    return filter(None, engine["users"].values())


def _iterate_list_ids(snapshot: SerializedTree, key: str) -> Iterator[StringArray]:
    """Yields the column `key` of the open lists and of the events in the reorder buffer."""
    buffer = snapshot["buffer"]
    for batch in (*snapshot["engine"]["scorer"]["open_lists"].values(), buffer["interactions"], buffer["lists"]):
        if key in batch:
            yield _read_strings(batch[key])


def _iterate_user_ids(snapshot: SerializedTree) -> Iterator[StringArray]:
    yield from _iterate_list_ids(snapshot, "user")
    for records in _iterate_shards(snapshot["engine"]):
        yield _read_strings(records["users"]["id"])


def _collect_labels(snapshot: SerializedTree) -> StringArray:
    """Returns the joined label values of every segment and open list."""
    labels = set(snapshot["engine"]["aggregator"]["segments"]["texts"].values())
    for column in _iterate_list_ids(snapshot, "labels"):
        labels.update(column.tolist())
    return StringArray.from_strings(sorted(labels))


def _get_shadow_labels(labels: StringArray, settings: SerializedTree) -> StringArray:
    """Returns `labels` with only the values that a shadow list shares with its partner."""
    shadow_labels = []
    for joined_values in labels.tolist():
        named_values = zip(settings["labels"], joined_values.split(_LABEL_SEPARATOR), strict=False)
        shared_values = [value for name, value in named_values if name not in _LABELS_NOT_SHARED_WITH_SHADOWS]
        shadow_labels.append(_LABEL_SEPARATOR.join(shared_values))
    return StringArray.from_strings(shadow_labels)


def _get_item_ids(engine: SerializedTree) -> StringArray:
    """Returns the item ids by item code."""
    saved_ids = engine["state"]["item_ids"]
    rows = np.zeros(saved_ids["numbers"].max(initial=0) + 1, np.int64)
    rows[saved_ids["numbers"]] = np.arange(1, len(saved_ids["numbers"]) + 1)
    return StringArray.concat([StringArray.make_missing(1), _read_strings(saved_ids["names"])])[rows]


def _detect_length_seed(snapshot: SerializedTree) -> bool:
    """Returns whether more of the saved ids match a saved key with the length in the seed than without it."""
    engine = snapshot["engine"]
    join = engine["state"]["join"]
    key_columns = [np.empty(0, np.int64)]
    key_columns += [join[log]["key"].ravel() for log in ("interactions", "settled_lists") if "key" in join[log]]
    key_columns += [lists["user_key"] for lists in engine["scorer"]["open_lists"].values()]
    for records in _iterate_shards(engine):
        key_columns += [records["last_lists"]["user"], records["last_lists"]["key"]]
        key_columns.append(records["shown"]["arrays"].get("user", key_columns[0]))
    saved_keys = np.concatenate(key_columns)
    ids = StringArray.concat(
        [*_iterate_user_ids(snapshot), *_iterate_list_ids(snapshot, "request"), _collect_labels(snapshot)]
    )
    constant_seed_count, length_seed_count = (
        np.isin(compute_legacy_fingerprints(ids, has_length_seed), saved_keys).sum()
        for has_length_seed in (False, True)
    )
    return bool(length_seed_count > constant_seed_count)


def _select_usable_rows(users: _Translation, has_length_seed: bool) -> Array:
    """Returns the rows of long-lived records to keep.

    An ambiguous record could credit the wrong user. With the length seed, a record of an unknown user would never be
    found again, not even by an erasure.
    """
    return np.flatnonzero(~users.is_ambiguous & ~(users.is_unknown & has_length_seed))


def _migrate_last_lists(
    records: SerializedTree, users: _KeyMap, labels: _KeyMap, has_length_seed: bool, visits_start: int
) -> tuple[Array, Array]:
    """Returns the old and the new visit keys of the lists from `visits_start` on."""
    lists = records["last_lists"]
    translated_users = users.translate(lists["user"], lists["time"])
    segment_keys = labels.translate(lists["key"]).keys
    rows = _select_usable_rows(translated_users, has_length_seed)
    items = RaggedArray(lists["items"]["offsets"], lists["items"]["values"])[rows]
    records["last_lists"] = {
        "user": translated_users.keys[rows],
        "key": segment_keys[rows],
        "time": lists["time"][rows],
        "items": {"offsets": items.offsets, "values": items.values},
    }
    recent_rows = rows[lists["time"][rows] >= visits_start]
    key_columns = lists["user"], lists["key"], translated_users.keys, segment_keys
    return _pair_visit_keys(*(keys[recent_rows] for keys in key_columns))


def _migrate_shown_records(records: SerializedTree, users: _KeyMap, has_length_seed: bool) -> None:
    if columns := records["shown"]["arrays"]:
        translated_users = users.translate(columns["user"], columns["time"])
        rows = _select_usable_rows(translated_users, has_length_seed)
        columns["user"] = translated_users.keys
        records["shown"]["arrays"] = {name: column[rows] for name, column in columns.items()}


def _migrate_join(join: SerializedTree, users: _KeyMap, requests: _KeyMap, shadow_labels: _KeyMap) -> None:
    for records in (join["interactions"], join["settled_lists"]):
        if "key" in records:
            user_keys = users.translate(records["key"][:, _BY_USER], records["time"]).keys
            request_keys = requests.translate(records["key"][:, _BY_REQUEST], user_keys).keys
            records["key"] = np.stack([user_keys, request_keys], axis=1)
    partners = join["shadow_partners"]
    partners["user"] = users.translate(partners["user"], partners["time"]).keys
    partners["request"] = requests.translate(partners["request"], partners["user"]).keys
    partners["labels"] = shadow_labels.translate(partners["labels"]).keys


def _pair_visit_keys(old_users: Array, old_labels: Array, new_users: Array, new_labels: Array) -> tuple[Array, Array]:
    def compute_visit_keys(users: Array, labels: Array) -> Array:
        return np.asarray(hash_integers(users + hash_integers(labels)) << 24 ^ hash_integers(users ^ labels) | 1)

    return compute_visit_keys(old_users, old_labels), compute_visit_keys(new_users, new_labels)


def _migrate_signatures(lists: SerializedTree, item_ids: StringArray, legacy_function: _FingerprintFunction) -> None:
    """Recomputes each open list's signature, unless scoring has trimmed its items or changed its labels."""
    items = item_ids[lists["items"]["values"]["item"]]
    joined_items = StringArray(items.offsets[lists["items"]["offsets"]], items.values)
    columns = [_read_strings(lists["user"]), _read_strings(lists["labels"]), joined_items]
    is_unmodified = _compute_signatures(columns, legacy_function) == lists["signature"]
    lists["signature"] = np.where(is_unmodified, _compute_signatures(columns, compute_fingerprints), lists["signature"])


def _compute_signatures(columns: Sequence[StringArray], fingerprint_function: _FingerprintFunction) -> Array:
    signatures = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        # A signature also hashes each string's terminator, so the strings get a second one.
        offsets = column.offsets + np.arange(len(column.offsets))
        mixed = 31 * signatures + fingerprint_function(
            StringArray(offsets, np.insert(column.values, column.offsets[1:], 0))
        )
        signatures = hash_integers(mixed) << 32 | hash_integers(~mixed)
    return signatures
