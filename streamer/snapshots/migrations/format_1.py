"""Converts the files of format 1 to the current layout.

Format 1 saves no fingerprints, so they are computed here with the current function and need no further migration.
"""

import numpy as np

from streamer.columnar.columns import StringArray, make_empty_string_lists
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.serialization import SerializedTree, deserialize, serialize
from streamer.engine.checkpoint.user_records import UserRecords
from streamer.engine.shards import SHARD_COUNT
from streamer.model.events import MIN_TIMESTAMP
from streamer.snapshots.migrations.format_1_drift import migrate_drift

_NO_INTEGERS = np.empty(0, np.int64)
_STAGES = ("served", "settling")


def migrate_file(saved: SerializedTree) -> SerializedTree:
    """Converts a snapshot, or a fleet's partition state or partial sums. It modifies `saved` and reuses its arrays."""
    if "engine" in saved:
        _migrate_snapshot(saved)
    elif "bookmark" in saved:
        _migrate_partition_state(saved)
    elif "served" in saved:
        _migrate_partial_sums(saved)
    return saved


def _migrate_snapshot(snapshot: SerializedTree) -> None:
    merge = snapshot.pop("merge")
    snapshot["engine"] = _convert_engine(snapshot["engine"])
    snapshot["erasures"] = 0
    snapshot["buffer"] = merge["waiting"] | {key: merge[key] for key in ("start", "history_start", "forced")}
    snapshot["buffer"] |= {"watermark": merge["clock"], "too_long": 0}
    snapshot["buffer"]["interactions"]["extras"] = {"arrays": {}}
    _add_item_labels(snapshot["buffer"]["lists"])
    if reader := snapshot["reader"]:
        snapshot["reader"] = {
            "positions": [_convert_position(bookmark) for bookmark in reader["bookmarks"]],
            "merger": {
                "latest": merge["latest"],
                "idle_timeouts": merge["patience"],
                "since_last_event": merge["since_last_event"],
            },
            "memory": reader["memory"],
        }


def _migrate_partition_state(state: SerializedTree) -> None:
    if open_lists := state["open"]:
        state["open"] = _convert_open_lists(open_lists) | {"names": open_lists["names"]}
    _add_item_labels(state["waiting"])
    if state.get("unpublished"):
        _migrate_partial_sums(state["unpublished"])
    state["watermark"] = state.pop("clock")
    state["position"] = _convert_position(state.pop("bookmark"))


def _migrate_partial_sums(sums: SerializedTree) -> None:
    for stage in _STAGES:
        sums[stage]["vote"] = np.zeros_like(sums[stage]["bucket"])
        empty_row_offsets = np.zeros_like(sums[stage]["shown"]["offsets"])
        sums[stage]["groups"] = sums["settling"]["shown"] | {"offsets": empty_row_offsets}


def _add_item_labels(lists: SerializedTree) -> None:
    lists["item_labels"] = serialize(make_empty_string_lists(len(lists["time"])))


def _convert_engine(engine: SerializedTree) -> SerializedTree:
    scorer = engine["scorer"]
    history = scorer["history"]
    feedback = scorer["feedback"]
    no_shadow_partners = {
        **dict.fromkeys(("time", "opened_at", "user", "request", "labels"), _NO_INTEGERS),
        "is_shadow": np.empty(0, bool),
        "items": {"offsets": np.zeros(1, np.int64), "values": np.empty(0, np.int32)},
    }
    return {
        "state": {
            "watermark": history["now"],
            "item_ids": history["items"],
            "item_columns": {},
            "join": {
                "interactions": {"time": _NO_INTEGERS},
                "settled_lists": {"time": _NO_INTEGERS},
                "shadow_partners": no_shadow_partners,
                "outcomes": feedback["arrivals"],
                "repeats": 0,
            },
            "erasures": {"hashes": _NO_INTEGERS, "times": _NO_INTEGERS, "applied": 0},
            "first_interaction": scorer["first_interaction"],
            "history_start": MIN_TIMESTAMP,
            "pair_sample": engine["pair_sample"],
        },
        "scorer": {
            **_convert_open_lists(feedback["open"]),
            "stalls": feedback["stalls"],
            "visits": {"now": 0, **dict.fromkeys(("key", "voted_at", "lists"), _NO_INTEGERS)},
            "interactions": scorer["interactions"],
            "metric_errors": {},
            "groups": {"numbers": np.empty(0, np.int32), "names": serialize(StringArray.make_missing(0))},
            "outcomes": None,
        },
        "sampling_shifts": {},
        "shards": list(range(SHARD_COUNT)),
        "users": serialize(_convert_users(history).split_into_shards()),
        "is_whole": True,
        "erased": _NO_INTEGERS,
        "aggregator": _convert_aggregator(engine["monitor"]),
    }


def _convert_users(history: SerializedTree) -> UserRecords:
    user_ids = history["users"]
    user_rows = user_ids["numbers"].searchsorted(history["rows"]["user"]).astype(np.int32)
    records = serialize(UserRecords.empty())
    records["users"]["id"] = user_ids["names"]
    records["rows"] = history["rows"] | {"user": user_rows}
    return deserialize(UserRecords, records)


def _convert_position(bookmark: SerializedTree) -> SerializedTree:
    return {
        "stream": bookmark["stream"],
        "partition": bookmark["source"],
        "position": bookmark["place"],
        "counts": bookmark["counts"],
    }


def _convert_open_lists(saved: SerializedTree) -> SerializedTree:
    """Returns the scorer's `open_lists` and `served_columns`.

    Format 1 saves no recent interactions, so each list retains the relevance of its items up to the snapshot.
    """
    if not saved:
        return {"open_lists": {}, "served_columns": []}
    lists = saved["lists"]
    known_item_counts = lists.pop("known")
    list_lengths = np.diff(lists["items"]["offsets"])
    items = lists["items"]["values"]
    is_cold = items["ahead"] < 0
    retained_columns = {
        "ahead": np.where(is_cold, np.repeat(known_item_counts, list_lengths), items["ahead"]),
        "cold": is_cold,
        "relevant": saved["relevant"],
        "seen": ~items["unseen"],
        "unexpectedness": items["unexpectedness"],
    }
    lists["items"]["values"] = {"item": items["item"], "kept": {"arrays": retained_columns}}
    lists["kept"] = {"arrays": {"known_items": known_item_counts}}
    lists["vote"] = np.zeros_like(lists["bucket"])
    lists["opened_at"] = lists["time"]
    lists["signature"] = np.zeros_like(lists["time"])
    lists["user_key"] = compute_fingerprints(deserialize(StringArray, lists["user"]))
    return {"open_lists": {"0": lists}, "served_columns": saved["columns"]}


def _convert_aggregator(monitor: SerializedTree) -> SerializedTree:
    comparison = monitor["comparison"]
    for account in comparison["accounts"].values():
        account["sums"] = account.pop("ledger")
        account["sums"]["stratum"] = account["sums"].pop("stretch")
    for stage in _STAGES:
        monitor[stage]["panes"] = monitor[stage].pop("slices")
    return {
        "watermark": monitor["clock"],
        "segments": monitor["segments"] | {"texts": dict(monitor["segments"]["texts"])},
        "served": monitor["served"],
        "settling": monitor["settling"],
        "exposure": monitor["exposure"],
        "drift": migrate_drift(monitor["drift"]),
        "ab_test": {
            "segments": comparison["segments"],
            "control": comparison["control"],
            "stages": comparison["accounts"],
            "waiting_outcomes": {},
        },
        "outcomes": {"columns": [], "totals": np.zeros((1, 2, 0)), "panes": {}},
        "uptake": {"panes": {}},
        "groups": {"windows": {}},
    }
