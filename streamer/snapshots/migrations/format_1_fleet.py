"""Merges the state of a fleet of format 1 into a standalone snapshot. The caller reads the files and the topic.

Such a fleet divided the recommendation partitions among its workers. It saved a *common state*, and a *partition
state* for each partition. A partition state may be ahead of the common state. The lists that it has scored since then
return to the reorder buffer, and are scored again. The partial sums that the common state does not yet include are in
the fleet's topic and in the partition states.

All trees have already been converted by `format_1.migrate_file`.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import orjson

from streamer.columnar.columns import RaggedArray, StringArray, make_empty_string_lists
from streamer.columnar.serialization import SerializedTree, deserialize, serialize
from streamer.engine.aggregate.partial import ExposureColumns, ItemExposure, PartialAggregate
from streamer.engine.engine import Engine
from streamer.engine.join.open_lists import OpenLists
from streamer.engine.memory.id_table import IdTable, IdTableCheckpoint
from streamer.model.events import MAX_TIMESTAMP, RecommendationBatch, TopicPartition
from streamer.settings import Settings
from streamer.settings.values import SECOND_MS

log = logging.getLogger(__name__)

_SLICE_MS = 30 * SECOND_MS  # No partial sum has lists from both sides of a multiple of this duration.
_FEEDBACK_COUNT_PREFIX = "feedback "


class PartialSums(NamedTuple):
    """The rows of `sums` count from `start_ms` up to the end time of their stage."""

    sums: SerializedTree
    start_ms: int
    served_end_ms: int
    settling_end_ms: int


class MergedFleet(NamedTuple):
    """Restore `snapshot` into an engine, and then pass that to `apply_pending_changes`."""

    snapshot: SerializedTree
    partial_sums: list[PartialSums]
    acceptances: list[SerializedTree]


class _MessageKey(NamedTuple):
    partition_number: int
    start_ms: int
    end_ms: int
    version: int
    chunk_count: int


type _Messages = dict[_MessageKey, dict[int, bytes]]  # each message's chunks by index


def merge_fleet(
    common_state: SerializedTree,
    partition_states: Sequence[SerializedTree],
    topic_records: Iterable[Any],
    settings: Settings,
    *,
    get_partition_number: Callable[[TopicPartition], int],
    decode_message: Callable[[bytes], SerializedTree],
) -> MergedFleet:
    """Modifies and reuses the trees. `topic_records` are the Kafka records of the fleet's topic."""
    board = common_state.pop("board")
    engine = common_state["engine"]
    reader = common_state["reader"]
    merged_until = engine["aggregator"]["watermark"]
    messages = _collect_messages(topic_records, board["era"], merged_until)
    outcome_counts = engine["state"]["join"]["outcomes"]
    feedback_counts = Counter[str](total=outcome_counts["total"])
    partial_sums = []
    open_lists_with_cutoffs = []
    for state in partition_states:
        # The partition state still has every list from this time on, so those can be scored again.
        complete_from = max(common_state["buffer"]["watermark"], state["watermark"] - settings.settle_delay_ms)
        cutoff = -(-complete_from // _SLICE_MS) * _SLICE_MS
        open_lists_with_cutoffs.append((state["open"], cutoff))
        topic, partition_index = state["position"]["partition"]
        partition_number = get_partition_number((topic, partition_index))
        for message, start, end in _select_messages(messages, partition_number, merged_until, state["published"]):
            partial_sums.append(PartialSums(decode_message(message), start, min(end, cutoff), end))
        if state["unpublished"]:
            partial_sums.append(PartialSums(state["unpublished"], merged_until, cutoff, MAX_TIMESTAMP))
        counts = state["position"]["counts"]
        for key in [key for key in counts if _FEEDBACK_COUNT_PREFIX in key]:
            feedback_counts[key.removeprefix(_FEEDBACK_COUNT_PREFIX)] += counts.pop(key)
        reader["positions"].append(state["position"])
        if topic not in settings.interactions_topic:
            reader["merger"]["latest"] += state["latest"]
    outcome_counts |= {name: min(feedback_counts[name], feedback_counts["total"]) for name in outcome_counts}
    lists_to_rescore = _merge_open_lists(engine, open_lists_with_cutoffs)
    waiting_lists = [deserialize(RecommendationBatch, state["waiting"]) for state in partition_states]
    common_state["buffer"]["lists"] = serialize(RecommendationBatch.concat([lists_to_rescore, *waiting_lists]))
    return MergedFleet(common_state, partial_sums, list(board["accepts"].values()))


def apply_pending_changes(engine: Engine, fleet: MergedFleet) -> None:
    """Adds the partial sums and the accepted drift levels that the common state did not include."""
    if fleet.partial_sums:
        served, settling = (_merge_partial_sums(engine, fleet.partial_sums, stage) for stage in ("served", "settling"))
        engine.aggregator.add_lists(served, settling, np.empty(0, np.int64), engine.watermark)
    for acceptance in fleet.acceptances:
        engine.accept_drift(acceptance["labels"], acceptance["metric"])


def _collect_messages(records: Iterable[Any], era: str, since_ms: int) -> _Messages:
    """Returns the messages with partial sums that end after `since_ms`."""
    key_prefix = b'["%s","slices",' % era.encode()
    messages: _Messages = defaultdict(dict)
    for record in records:
        if record.value is not None and (record.key or b"").startswith(key_prefix):
            *key_fields, chunk_index = orjson.loads(record.key)[2:]
            key = _MessageKey(*key_fields)
            if key.end_ms > since_ms:
                messages[key][chunk_index] = record.value
    return messages


def _select_messages(
    messages: _Messages, partition_number: int, start_ms: int, end_ms: int
) -> Iterator[tuple[bytes, int, int]]:
    """Yields complete messages with the time range in which each counts. Where they overlap, only one counts."""
    for key, chunks in sorted(messages.items()):
        is_needed = key.partition_number == partition_number and start_ms < min(key.end_ms, end_ms)
        if not is_needed or len(chunks) < key.chunk_count:
            continue
        if key.start_ms > start_ms > 0:
            log.error("gap in fleet_topic: some partial sums are missing, so the metric values omit their lists")
        if key.chunk_count:
            yield b"".join(chunks[index] for index in range(key.chunk_count)), start_ms, min(key.end_ms, end_ms)
        start_ms = key.end_ms


def _merge_open_lists(
    engine: SerializedTree, open_lists_with_cutoffs: Sequence[tuple[SerializedTree, int]]
) -> RecommendationBatch:
    """Adds the lists from before each cutoff time to `engine`. Returns the later ones, to be scored again."""
    saved_item_ids = deserialize(IdTableCheckpoint, engine["state"]["item_ids"])
    item_table = IdTable()
    item_table.load_ids(saved_item_ids.ids, saved_item_ids.codes)
    still_open = []
    to_rescore = [RecommendationBatch.empty()]
    for saved, cutoff in open_lists_with_cutoffs:
        for saved_lists in saved.get("open_lists", {}).values():
            lists = deserialize(OpenLists, saved_lists)
            item_ids = deserialize(StringArray, saved["names"])
            earlier = lists[lists.time < cutoff]
            items = replace(earlier.items.values, item=item_table.intern_ids(item_ids)[earlier.items.values.item])
            opened_at = earlier.opened_at.clip(max=engine["state"]["watermark"])
            still_open.append(replace(earlier, opened_at=opened_at, items=RaggedArray(earlier.items.offsets, items)))
            to_rescore.append(_convert_to_batch(lists[lists.time >= cutoff], item_ids))
            engine["scorer"]["served_columns"] = saved["served_columns"]
    if still_open:
        merged = OpenLists.concat(still_open)
        engine["scorer"]["open_lists"] = {"0": serialize(merged[np.argsort(merged.opened_at, kind="stable")])}
    engine["state"]["item_ids"] = serialize(
        item_table.create_checkpoint(np.flatnonzero(item_table.strings.entry_by_code))
    )
    return RecommendationBatch.concat(to_rescore)


def _convert_to_batch(lists: OpenLists, item_ids: StringArray) -> RecommendationBatch:
    items = RaggedArray(lists.items.offsets, item_ids[lists.items.values.item])
    no_ranks = np.full(len(lists), np.nan)
    no_item_labels = make_empty_string_lists(len(lists))
    return RecommendationBatch(
        lists.time, lists.user, lists.request, lists.labels, items, lists.margins, no_ranks, lists.source_tag,
        no_item_labels,
    )  # fmt: skip


def _merge_partial_sums(engine: Engine, partial_sums: Sequence[PartialSums], stage_name: str) -> PartialAggregate:
    """Returns one stage's rows in time order. A row from after the watermark is moved to just before it."""
    is_served = stage_name == "served"
    stage = engine.plan.served if is_served else engine.plan.settling
    no_exposure = RaggedArray[ExposureColumns](np.zeros(1, np.int64), ItemExposure.make_empty())
    aggregates = [replace(PartialAggregate.make_empty(len(stage.columns)), items=no_exposure)]
    for sums, start_ms, served_end_ms, settling_end_ms in partial_sums:
        exposure = deserialize(RaggedArray[ItemExposure], sums[stage_name]["shown"])
        items = engine.stores.item_ids.intern_ids(deserialize(StringArray, sums["names"]))[exposure.values.item]
        rows = deserialize(PartialAggregate, sums[stage_name] | {"shown": None})
        rows = replace(rows, items=RaggedArray(exposure.offsets, ItemExposure(items, exposure.values.sums)))
        rows = rows[(rows.time >= start_ms) & (rows.time < (served_end_ms if is_served else settling_end_ms))]
        saved_columns = sums["columns"][0 if is_served else 1]
        aggregates.append(replace(rows, sums=stage.align_columns(rows.sums, saved_columns, 0.0)))
    merged = PartialAggregate.concat(aggregates)
    merged = merged[np.argsort(merged.time, kind="stable")]
    max_time = engine.watermark - 1
    return replace(merged, time=merged.time.clip(max=max_time), served_at=merged.served_at.clip(max=max_time))
