"""Produces simulated events in time order, as batches for the engine or as messages for Kafka."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import orjson

from streamer.errors import SettingsError
from streamer.model.events import LABEL_SEPARATOR, InteractionBatch, RecommendationBatch
from streamer.settings.values import HOUR_MS, MINUTE_MS, SECOND_MS
from streamer.simulator.incidents import Incident
from streamer.simulator.sessions import BlockGenerator
from streamer.simulator.traffic_profile import TrafficProfile

EVENT_TYPES = "view", "click"  # An interaction is a click if it has a request id.
_LISTS_PER_BLOCK = 8000
_BLOCK_RETENTION_MS = 5 * MINUTE_MS  # For this long, a new incident could add a click to a block's last list.

type _Block = tuple[InteractionBatch, RecommendationBatch]


class Simulator:
    """The same seed, start, shape and incidents give the same events, in steps of any length."""

    def __init__(
        self, seed: int, start_ms: int, shape: TrafficProfile | None = None, incidents: Iterable[Incident] = ()
    ) -> None:
        self.shape = shape or TrafficProfile()
        self.now_ms = start_ms
        self._generator = BlockGenerator(seed, start_ms, self.shape)
        block_duration_ms = _LISTS_PER_BLOCK / self.shape.lists_per_minute * MINUTE_MS
        self._block_duration_ms = int(np.clip(block_duration_ms, SECOND_MS, 6 * HOUR_MS))
        self._next_block_start_ms = start_ms
        self._pending_blocks: dict[int, _Block] = {}  # by start time; each may still have events in the future
        self._incidents: list[Incident] = []
        self.add_incidents(*incidents)

    def add_incidents(self, *incidents: Incident) -> None:
        """Adds incidents. They affect only the events that `advance` has not returned yet."""
        names = [model.name for model in self.shape.models]
        for incident in incidents:
            if incident.model not in (None, *names):
                raise SettingsError(f"no simulated model is called {incident.model}: choose from {', '.join(names)}")
        self._incidents += incidents
        self._pending_blocks = {start_ms: self._generate_block(start_ms) for start_ms in self._pending_blocks}

    def advance(self, until_ms: int) -> tuple[InteractionBatch, RecommendationBatch]:
        """Returns the events from the previous call's time to just before `until_ms`, each stream in time order."""
        since_ms = self.now_ms
        self.now_ms = max(self.now_ms, until_ms)
        while self._next_block_start_ms < self.now_ms:
            self._pending_blocks[self._next_block_start_ms] = self._generate_block(self._next_block_start_ms)
            self._next_block_start_ms += self._block_duration_ms

        interaction_batches = [InteractionBatch.empty()]
        list_batches = [RecommendationBatch.empty()]
        for start_ms, (interactions, lists) in list(self._pending_blocks.items()):
            interaction_batches.append(interactions[slice(*interactions.time.searchsorted([since_ms, self.now_ms]))])
            list_batches.append(lists[slice(*lists.time.searchsorted([since_ms, self.now_ms]))])
            end_ms = max([*interactions.time[-1:], *lists.time[-1:], start_ms + self._block_duration_ms])
            if end_ms + _BLOCK_RETENTION_MS < self.now_ms:
                del self._pending_blocks[start_ms]
        return (
            _sort_by_time(InteractionBatch.concat(interaction_batches)),
            _sort_by_time(RecommendationBatch.concat(list_batches)),
        )

    def _generate_block(self, start_ms: int) -> _Block:
        interactions, lists = self._generator.generate(start_ms, self._block_duration_ms, self._incidents)
        return _sort_by_time(interactions), _sort_by_time(lists)


def _sort_by_time[Batch: (InteractionBatch, RecommendationBatch)](batch: Batch) -> Batch:
    return batch[np.argsort(batch.time, kind="stable")]


def encode_messages(batch: InteractionBatch | RecommendationBatch) -> list[bytes]:
    """Returns simulated events as messages in the native JSON layout."""
    rows: list[dict[str, Any]] = [
        {"user_id": user, "timestamp": time} | ({"request_id": request} if request else {})
        for user, time, request in zip(batch.user.tolist(), batch.time.tolist(), batch.request.tolist(), strict=True)
    ]
    if isinstance(batch, InteractionBatch):
        for row, item in zip(rows, batch.item.tolist(), strict=True):
            row.update(item_id=item, event=EVENT_TYPES["request_id" in row])
    else:
        items = batch.items.values.tolist()
        item_ranges = pairwise(batch.items.offsets.tolist())
        for row, labels, (start, end) in zip(rows, batch.labels.tolist(), item_ranges, strict=True):
            model, surface = labels.split(LABEL_SEPARATOR)
            row.update(items=items[start:end], model=model, surface=surface)
    return [orjson.dumps(row) for row in rows]
