"""Puts together the checkpoint of an engine from the shards that several engines had."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, NamedColumns, RaggedArray
from streamer.columnar.hashing import compute_fingerprints
from streamer.columnar.serialization import Chunks, Deferred, load_deferred
from streamer.engine.checkpoint.merge import build_code_map, build_id_table, load_shard
from streamer.engine.checkpoint.user_records import UserRecords, defer_shards, mark_latest_rows
from streamer.engine.drift.sampling import VisitSamplerCheckpoint
from streamer.engine.encoding import BY_USER
from streamer.engine.engine import EngineCheckpoint
from streamer.engine.join.feedback import JoinCheckpoint
from streamer.engine.join.open_lists import OpenItems, OpenLists
from streamer.engine.join.outcomes import OutcomesCheckpoint, PendingEvents
from streamer.engine.join.shadows import PairableLists
from streamer.engine.memory.id_table import IdTable
from streamer.engine.scorer import ScorerCheckpoint
from streamer.engine.shards import is_in_shards
from streamer.model.events import ITEM_LABEL_PREFIX


class _Part(NamedTuple):
    """One engine's checkpoint, with the new numbers of its items and groups."""

    had: frozenset[int]
    gives: frozenset[int]
    join: JoinCheckpoint
    scorer: ScorerCheckpoint
    items: Array
    groups: Array


def of_shards(checkpoints: Sequence[EngineCheckpoint], shards: frozenset[int]) -> EngineCheckpoint:
    """Takes the whole checkpoints of a fleet's engines after one step. Returns that of an engine with these shards.

    What all engines hold alike comes from the first one. The counters of all go to the engine that gets shard 0.
    """
    first = checkpoints[0]
    items, groups, parts = build_id_table(first.stores.item_ids), build_id_table(first.scorer.item_group_ids), []
    for each in checkpoints:
        ids, scorer, had = each.stores.item_ids, load_deferred(each.scorer), frozenset(each.shards)
        item_numbers = build_code_map(ids, items.intern_ids(ids.ids))
        group_numbers = build_code_map(scorer.item_group_ids, groups.intern_ids(scorer.item_group_ids.ids))
        parts.append(_Part(had, had & shards, load_deferred(each.stores.join), scorer, item_numbers, group_numbers))
    counting = parts if 0 in shards else []
    scorer = replace(
        parts[0].scorer,
        open_lists=_open_lists(parts),
        visits=_visits(parts),
        metric_errors=dict(sum((Counter(part.scorer.metric_errors) for part in counting), Counter())),
        item_group_ids=groups.create_checkpoint(np.flatnonzero(groups.strings.entry_by_code)),
        outcomes=_outcomes(parts, counting),
    )

    def take(shard: int) -> UserRecords | None:
        owners = (index for index, part in enumerate(parts) if shard in part.gives)
        return next((load_shard(checkpoints[index].users, shard, parts[index].items) for index in owners), None)

    item_ids = items.create_checkpoint(np.flatnonzero(items.strings.entry_by_code))
    stores = replace(first.stores, item_ids=item_ids, join=_join(parts, counting))
    return replace(first, stores=stores, scorer=scorer, users=defer_shards(take), shards=sorted(shards))


def _join(parts: Sequence[_Part], counting: Sequence[_Part]) -> JoinCheckpoint:
    interactions, settled, partners = [], [], []
    for part in parts:
        # Every engine has all interactions, but only the user's own engine knows the row that each one replaced.
        own = part.join.interactions
        own = own | {"item": part.items[own["item"]], "order": np.maximum.accumulate(own["time"])}
        interactions.append(NamedColumns(own)[is_in_shards(part.had, own["key"][:, BY_USER])])
        settled.append(NamedColumns(lists := part.join.settled_lists)[is_in_shards(part.gives, *lists["key"].T)])
        (recent,) = part.join.shadow_partners
        recent = recent[is_in_shards(part.gives, recent.user_key, recent.request_key)]
        partners.append(replace(recent, items=RaggedArray(recent.items.offsets, part.items[recent.items.values])))
    all_interactions, all_partners = _sorted(interactions, "order"), PairableLists.concat(partners)
    del all_interactions["order"]
    counts = {name: sum(part.join.match_counts[name] for part in counting) for name in parts[0].join.match_counts}
    return JoinCheckpoint(
        all_interactions,
        _sorted(settled, "opened_at"),
        Chunks([all_partners[np.argsort(all_partners.opened_at, kind="stable")]]),
        counts | {"total": parts[0].join.match_counts["total"]},
        sum(part.join.duplicate_count for part in counting),
    )


def _sorted(parts: Sequence[NamedColumns], column: str) -> dict[str, Array]:
    whole = NamedColumns.concat(parts)
    return whole[np.argsort(whole.arrays[column], kind="stable")].arrays


def _open_lists(parts: Sequence[_Part]) -> dict[int, Deferred[OpenLists]]:
    by_columns = defaultdict(list)
    for part in parts:
        for load_lists in part.scorer.open_lists.values():
            lists = load_lists()
            if part.gives != part.had:
                lists = lists[is_in_shards(part.gives, lists.user_key, compute_fingerprints(lists.request))]
            kept = lists.items.values.retained.arrays
            kept = kept | {name: part.groups[kept[name]] for name in kept if name.startswith(ITEM_LABEL_PREFIX)}
            items = OpenItems(part.items[lists.items.values.item], NamedColumns(kept))
            by_columns[lists.retained_column_names].append(
                replace(lists, items=RaggedArray(lists.items.offsets, items))
            )
    joined = (OpenLists.concat(chunks) for chunks in by_columns.values())
    ordered = [lists[np.argsort(lists.opened_at, kind="stable")] for lists in joined if len(lists)]
    ordered.sort(key=lambda lists: lists.opened_at[0])
    return {index: functools.partial(ordered.__getitem__, index) for index in range(len(ordered))}


def _visits(parts: Sequence[_Part]) -> VisitSamplerCheckpoint:
    """A visit does not show whose it is. So every engine gets all of them, each as it was last seen."""
    visits = [part.scorer.visits for part in parts]
    key, voted_at, lists = np.concatenate(
        [[each.visit_keys, each.start_timestamps, each.list_counts] for each in visits], axis=1
    )
    rows = np.lexsort([lists, voted_at])
    rows = rows[mark_latest_rows(key[rows], key[rows], 0)]
    return VisitSamplerCheckpoint(max(each.latest_timestamp for each in visits), key[rows], voted_at[rows], lists[rows])


def _outcomes(parts: Sequence[_Part], counting: Sequence[_Part]) -> OutcomesCheckpoint | None:
    saved = [(part, part.scorer.outcomes) for part in parts if part.scorer.outcomes]
    labels, waiting = IdTable(), []
    for part, outcomes in saved:
        (events,) = outcomes.pending_events
        events = events[is_in_shards(part.gives, events.user_key)]
        waiting.append(
            replace(events, item=part.items[events.item], labels=labels.intern_ids(outcomes.labels)[events.labels])
        )
    if not saved:
        return None
    return OutcomesCheckpoint(
        saved[0][1].outcome_names,
        labels.get_ids(np.arange(labels.code_limit)),
        Chunks([PendingEvents.concat(waiting)]),
        sum(outcomes.dropped_record_count for _, outcomes in saved) * bool(counting),
        min(outcomes.expiry_cutoff for _, outcomes in saved),
    )
