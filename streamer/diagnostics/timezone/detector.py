"""Detects that one stream is in local time, so that the two streams differ by a time zone offset.

A click comes soon after its list. So the detector joins a sample of the clicks with their lists, by request id or else
by user and item, and estimates the difference of their timestamps. It uses neither the wall clock nor the Kafka record
timestamps, so it works alike for live traffic, a backlog and files.

Until a timestamp without a zone is read, the detector samples nothing, and only keeps references to the latest batches.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.serialization import SnapshotKey
from streamer.diagnostics.timezone.decision import AcceptedOffset, find_offsets
from streamer.diagnostics.timezone.lag import QUARTER_HOUR_MS
from streamer.diagnostics.timezone.offset import ZoneOffset, map_leads_to_zones
from streamer.diagnostics.timezone.sample import (
    EventBatch,
    JoinSample,
    SampledRows,
    SourcedEvents,
    compute_request_keys,
    compute_user_item_keys,
)
from streamer.formats.decoding.results import DecodedBatch
from streamer.model.events import INTERACTIONS, MIN_TIMESTAMP, RECOMMENDATIONS, STREAMS, RecommendationBatch
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, SECOND_MS

_HORIZON_MS = 15 * HOUR_MS  # No zone is further from UTC.
_MAX_PENDING_WEIGHT = 50_000
_MAX_PENDING_BATCH_COUNT = 64
_LISTED_ITEMS_PER_WEIGHT = 16
_CHUNK_EVENT_COUNT = 8192  # The keys of this many events fit in the CPU cache.
# An offset counts as repaired if the repaired timestamps of this share of the clicks are within this tolerance.
_MIN_REPAIRED_SHARE = 0.95
_REPAIR_TOLERANCE_MS = 2 * SECOND_MS


@dataclass(frozen=True)
class ZoneOffsetCheckpoint:
    input_timezone: str
    offset: Annotated[ZoneOffset, SnapshotKey("found")]


class _PendingBatch(NamedTuple):
    """A batch that has not been added to the samples yet."""

    events: EventBatch
    local_timestamps: Array | None
    source_index: int

    @property
    def weight(self) -> int:
        """Only a long list counts as several events. Otherwise lists would be sampled long before their clicks."""
        listed_item_count = len(self.events.items.values) if isinstance(self.events, RecommendationBatch) else 0
        return max(len(self.events), listed_item_count // _LISTED_ITEMS_PER_WEIGHT)


class ZoneOffsetDetector:
    def __init__(self, settings: Settings, is_finished_log: bool) -> None:
        """Only the latest events decide, except that a finished log also has an offset if most of it does."""
        self.offset: ZoneOffset | None = None  # The last conclusive result.
        self.source_indices: dict[Hashable, int] = {}
        self.is_sampling = False  # It becomes true at the first timestamp without a zone.
        self._settings = settings
        self._is_finished_log = is_finished_log
        horizon_ms = None if is_finished_log else _HORIZON_MS
        self._samples = JoinSample(compute_request_keys, horizon_ms), JoinSample(compute_user_item_keys, horizon_ms)
        self._pending_batches = {stream: deque[_PendingBatch]() for stream in STREAMS}
        self._pending_weights = dict.fromkeys(STREAMS, 0)
        self._has_new_events = False

    def add(self, decoded: DecodedBatch, source: Hashable) -> None:
        """`source` identifies the partition or the file."""
        source_index = self.source_indices.setdefault(source, len(self.source_indices))
        self.is_sampling |= bool(decoded.local_timestamps)
        for stream, batches in self._pending_batches.items():
            if len(events := decoded.get_events(stream)):
                batch = _PendingBatch(events, decoded.local_timestamps.get(stream), source_index)
                batches.append(batch)
                self._pending_weights[stream] += batch.weight
                self._has_new_events = True
                self._limit_pending_batches(stream)

    def detect_offset(self) -> ZoneOffset | None:
        """Updates and returns `offset`. While the test is inconclusive, the previous result stays."""
        if not (self.is_sampling and self._has_new_events):
            return self.offset
        self._has_new_events = False
        for stream in STREAMS:
            self._sample_pending_batches(stream)
        for sample in self._samples:
            clicks, lists = sample.get_rows()
            accepted_offsets = find_offsets(clicks, lists, self._is_finished_log)
            if accepted_offsets is not None:
                zone_offsets = (self._attribute_to_zone(clicks, lists, accepted) for accepted in accepted_offsets)
                self.offset = next(filter(None, zone_offsets), self.offset) if accepted_offsets else None
                break
        return self.offset

    def create_checkpoint(self) -> ZoneOffsetCheckpoint | None:
        """Saves only the detected offset, so that wrong metric values do not look healthy after a restart."""
        return ZoneOffsetCheckpoint(str(self._settings.input_timezone), self.offset) if self.offset else None

    def restore(self, checkpoint: ZoneOffsetCheckpoint | None) -> None:
        """Ignores an offset that was detected under another `input_timezone`."""
        if checkpoint and checkpoint.input_timezone == str(self._settings.input_timezone):
            self.offset = checkpoint.offset
            self.is_sampling = True

    def _sample_pending_batches(self, stream: str) -> None:
        """Moves the pending batches into the samples. Small batches cost much less when concatenated."""
        batches = self._pending_batches[stream]
        if not batches:
            return
        sourced = SourcedEvents.concat(
            [
                SourcedEvents(
                    events,
                    np.full(len(events), MIN_TIMESTAMP) if local_timestamps is None else local_timestamps,
                    np.full(len(events), source_index, np.int32),
                )
                for events, local_timestamps, source_index in batches
            ]
        )
        batches.clear()
        self._pending_weights[stream] = 0
        for start in range(0, len(sourced), _CHUNK_EVENT_COUNT):
            chunk = sourced[start : start + _CHUNK_EVENT_COUNT]
            for sample in self._samples:
                sample.add(stream, chunk)

    def _limit_pending_batches(self, stream: str) -> None:
        """If too much is pending, samples it or, before sampling has begun, drops the oldest batches."""
        batches = self._pending_batches[stream]
        while len(batches) > _MAX_PENDING_BATCH_COUNT or (
            batches and self._pending_weights[stream] - batches[0].weight >= _MAX_PENDING_WEIGHT
        ):
            if self.is_sampling:
                self._sample_pending_batches(stream)
            else:
                self._pending_weights[stream] -= batches.popleft().weight

    def _attribute_to_zone(
        self, clicks: SampledRows, lists: SampledRows, accepted: AcceptedOffset
    ) -> ZoneOffset | None:
        """Returns None if no time zone can be the cause of the accepted lag."""
        clicks = clicks[accepted.evidence.click_index]
        lists = lists[accepted.evidence.list_index]
        lag_ms = accepted.quarter * QUARTER_HOUR_MS
        zones_by_lead = map_leads_to_zones(self._settings.input_timezone, int(np.median(clicks.timestamp)))
        repaired_lags_ms = lag_ms + clicks.repair_ms - lists.repair_ms
        is_repaired = bool(np.mean(abs(repaired_lags_ms) <= _REPAIR_TOLERANCE_MS) >= _MIN_REPAIRED_SHARE)
        are_clicks_local = clicks.is_local.mean() > 0.5
        are_lists_local = lists.is_local.mean() > 0.5
        if are_clicks_local and are_lists_local:
            is_zone_offset = lag_ms in zones_by_lead or -lag_ms in zones_by_lead
            is_normal_feedback = 0 < lag_ms <= self._settings.feedback_window
            if is_zone_offset and not is_normal_feedback:
                return ZoneOffset(RECOMMENDATIONS, -lag_ms, utc_offset="", example_zone="", is_repaired=is_repaired)
            return None
        stream, lead_ms = (INTERACTIONS, lag_ms) if are_clicks_local else (RECOMMENDATIONS, -lag_ms)
        if not (are_clicks_local or are_lists_local) or lead_ms not in zones_by_lead:
            return None
        utc_offset, example_zone = zones_by_lead[lead_ms]
        return ZoneOffset(stream, lead_ms, utc_offset, example_zone, is_repaired)


def detect_zone_offset(settings: Settings, *sources: DecodedBatch) -> ZoneOffset | None:
    """Runs the detector on a finished log that is in memory."""
    detector = ZoneOffsetDetector(settings, is_finished_log=True)
    for source_index, decoded in enumerate(sources):
        detector.add(decoded, source_index)
    return detector.detect_offset()
