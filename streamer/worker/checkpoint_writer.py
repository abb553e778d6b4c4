"""The checkpoint protocol, and when it runs. `CheckpointWriter._save_checkpoint` has its four steps.

A restart restores the newest snapshot, and resumes reading at the read positions in that snapshot. So every event is
applied to the state exactly once, and every output message is delivered at least once.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from streamer.errors import StateError
from streamer.fleet.store import StoreError
from streamer.kafka.producer import KafkaSink
from streamer.model.events import TopicPartition
from streamer.model.metric_samples import MetricSamples
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.settings.values import SECOND_MS
from streamer.snapshots.archive import CorruptSnapshotError
from streamer.worker.state import WorkerState

log = logging.getLogger(__name__)
# The interval between snapshots is at least this multiple of the duration of the last write.
_INTERVAL_FACTOR = 10
# While only the watermark changes, this larger multiple applies, up to the maximum below.
_IDLE_INTERVAL_FACTOR = 200
_MAX_IDLE_INTERVAL_SECONDS = 600
_FINAL_DELIVERY_TIMEOUT_SECONDS = 15
_DELIVERY_POLL_SECONDS = 0.1

type CommitOffsets = Callable[[Mapping[TopicPartition, int]], object]


class SnapshotStore(Protocol):
    @property
    def accepts_incremental(self) -> bool:
        """Whether the next checkpoint may be incremental."""

    def write_checkpoint(self, checkpoint: RunnerCheckpoint) -> int | None:
        """Writes a snapshot atomically. Returns its size in bytes, or None if a fleet has cancelled the save."""


class CheckpointWriter:
    """Saves one checkpoint at a time on a background thread. Call its methods from the thread that owns the runner."""

    def __init__(self, interval_ms: int) -> None:
        self.has_changes = False  # The caller sets it when more than the watermark has changed.
        self._min_interval_seconds = interval_ms / SECOND_MS
        self._executor = ThreadPoolExecutor(1, "snapshots")
        self.latest_save: Future[None] = self._executor.submit(lambda: None)
        self._write_seconds = 0.0
        self._snapshot_bytes: int | None = None
        self._failure_message: str | None = None
        # These three are times of the monotonic clock.
        self._last_attempt_at = self._last_success_at = time.monotonic()
        self._delivery_deadline = math.inf

    @property
    def is_writing(self) -> bool:
        return not self.latest_save.done()

    @property
    def has_failed(self) -> bool:
        """Whether the latest finished save has failed."""
        return self._failure_message is not None

    @property
    def is_due(self) -> bool:
        if self.is_writing:
            return False
        self.latest_save.result()  # This raises any unexpected exception of the background thread.
        interval_seconds = max(self._min_interval_seconds, _INTERVAL_FACTOR * self._write_seconds)
        if not (self.has_changes or self.has_failed):
            idle_interval_seconds = min(_IDLE_INTERVAL_FACTOR * self._write_seconds, _MAX_IDLE_INTERVAL_SECONDS)
            interval_seconds = max(interval_seconds, idle_interval_seconds)
        return time.monotonic() >= self._last_attempt_at + interval_seconds

    def start_save(self, state: WorkerState, sink: KafkaSink, store: SnapshotStore, commit: CommitOffsets) -> None:
        """Starts a periodic save. No other save may be in progress."""
        # Capturing resets the engine's record of changes. So after a failed save, only a full checkpoint is complete.
        allow_incremental = store.accepts_incremental and not self.has_failed
        self.latest_save = self._save_checkpoint(state, sink, store, commit, allow_incremental)
        self.has_changes = False
        self._last_attempt_at = time.monotonic()

    def save_and_wait(self, state: WorkerState, sink: KafkaSink, store: SnapshotStore, commit: CommitOffsets) -> None:
        """Saves a full checkpoint at shutdown. Raises StateError if that fails, or if the deliveries time out."""
        final_save = self._save_checkpoint(state, sink, store, commit, allow_incremental=False)
        self._delivery_deadline = time.monotonic() + _FINAL_DELIVERY_TIMEOUT_SECONDS
        try:
            final_save.result()
        finally:
            self._delivery_deadline = math.inf
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Waits for the latest save, and raises StateError if it has failed."""
        self.latest_save.result()
        if self.has_failed:
            raise StateError(f"{self._failure_message}. The next start resumes from the previous snapshot.")

    def close(self) -> None:
        """Waits for a write in progress, but not for deliveries."""
        self._delivery_deadline = 0
        self._executor.shutdown()

    def build_metric_samples(self) -> MetricSamples:
        samples: MetricSamples = {
            "snapshot_age_seconds": {(): time.monotonic() - self._last_success_at},
            "snapshot_failing": {(): float(self.has_failed)},
        }
        if self._snapshot_bytes is not None:
            samples["snapshot_bytes"] = {(): self._snapshot_bytes}
        return samples

    def _save_checkpoint(
        self, state: WorkerState, sink: KafkaSink, store: SnapshotStore, commit: CommitOffsets, allow_incremental: bool
    ) -> Future[None]:
        # 1. Capture, on the calling thread. This first finishes the steps in flight, which may send more output.
        checkpoint = state.create_checkpoint(allow_incremental)
        offsets = state.read_progress.get_offsets()
        deliveries = sink.pending_deliveries
        captured_at = time.monotonic()

        def persist_checkpoint() -> None:
            # 2. Await the deliveries. A restart from this snapshot would not send the output before it again.
            if not self._wait_for_deliveries(deliveries):
                self._record_failure("the state was not saved, because Kafka has not acknowledged all output")
                return
            write_started_at = time.monotonic()
            try:
                # 3. Write atomically. The deferred serialization runs here, while the engine goes on.
                size_bytes = store.write_checkpoint(checkpoint)
            except (OSError, MemoryError, StoreError, CorruptSnapshotError) as error:
                self._record_failure(f"cannot write a snapshot: {str(error) or 'out of memory'}")
            else:
                if size_bytes is None:
                    return
                # 4. Commit the offsets. They only show the consumer lag: a restart uses the snapshot's read positions.
                commit(offsets)
                self._record_success(captured_at, size_bytes)
            self._write_seconds = time.monotonic() - write_started_at

        return self._executor.submit(persist_checkpoint)

    def _wait_for_deliveries(self, deliveries: Sequence[Future[None]]) -> bool:
        """Returns whether all `deliveries` have succeeded by the deadline, which another thread may set meanwhile."""
        while wait(deliveries, _DELIVERY_POLL_SECONDS).not_done and time.monotonic() < self._delivery_deadline:
            pass
        return all(delivery.done() and not delivery.cancelled() and not delivery.exception() for delivery in deliveries)

    def _record_failure(self, message: str) -> None:
        if message != self._failure_message:
            log.error("%s. The older snapshots are intact.", message)
        self._failure_message = message

    def _record_success(self, captured_at: float, size_bytes: int) -> None:
        if self.has_failed:
            log.info("snapshots are written again")
        self._failure_message = None
        self._last_success_at = captured_at
        self._snapshot_bytes = size_bytes
