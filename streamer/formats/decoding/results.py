"""The types that a decoder returns."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from streamer.columnar.columns import Array
from streamer.messages import Suggestion, UserMessage
from streamer.model.events import INTERACTIONS, InteractionBatch, RecommendationBatch


class Rejection(NamedTuple):
    """A rejected message, with the first error that was found in it."""

    index_in_batch: int
    stream: str
    reason: str  # One of the constants in formats/errors.py, which are Prometheus label values.
    cause: str  # The explanation for the user. Never contains a user id.
    field: str | None = None  # See `RowError.field`.

    @property
    def suggestions(self) -> tuple[Suggestion, ...]:
        return UserMessage(self.cause).suggestions


class DecodedBatch(NamedTuple):
    """The result of decoding a batch of messages. Events keep the order of their messages."""

    interactions: InteractionBatch
    lists: RecommendationBatch
    rejections: list[Rejection]
    skipped_counts: Counter[str]  # The messages with neither an event nor a rejection, by stream.
    repair_counts: Counter[tuple[str, str]]  # The repaired events, by stream and reason.
    # For each stream that has timestamps without a zone: those timestamps before any repair, and MIN_TIMESTAMP for the
    # stream's other events.
    local_timestamps: Mapping[str, Array]

    def get_events(self, stream: str) -> InteractionBatch | RecommendationBatch:
        return self.interactions if stream == INTERACTIONS else self.lists
