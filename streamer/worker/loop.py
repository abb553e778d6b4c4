"""The worker's main loop: decode records, advance the watermark, start steps, and periodically report and save."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from streamer.errors import StreamerError
from streamer.event_time.reorder_buffer import STEP_EVENTS
from streamer.formats.catalogue import read_records
from streamer.kafka.consumer import KafkaSource, PartitionLag, PollResult
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.model.events import Step, TopicPartition
from streamer.model.report import StepResult
from streamer.runtime.resources import release_free_memory
from streamer.runtime.runner import Runner
from streamer.snapshots.directory import SnapshotDirectory
from streamer.wall_time import get_wall_time_ms
from streamer.web.changes import ChangeRequest
from streamer.worker.context import WorkerContext
from streamer.worker.fleet_health import FleetHealth
from streamer.worker.health import InputHealth
from streamer.worker.ingest import Ingester
from streamer.worker.outputs import encode_score_messages
from streamer.worker.reporting import Reporter
from streamer.worker.state import WorkerState

log = logging.getLogger(__name__)
_MAX_CATALOGUE_POLL_RECORDS = 10_000
_MESSAGES_PER_READ = STEP_EVENTS // 4
_MAX_PENDING_MESSAGES = 2 * STEP_EVENTS  # Decoding pauses while this many decoded messages wait for a step.
# Without a backlog, steps are this far apart, so that their fixed cost stays small.
_STEP_INTERVAL_SECONDS = 0.15
_IDLE_STEP_INTERVAL_SECONDS = 0.4


class CatalogueReader:
    """Applies the records of `catalogue_topic` as they arrive. They are not events, and do not affect the watermark."""

    def __init__(self, source: KafkaSource, runner: Runner) -> None:
        self._source = source
        self._runner = runner
        self._topic = runner.settings.catalogue_topic
        self.is_loaded = not self._topic  # It becomes true once the topic has been read to its end.

    def read_partitions(self, partitions: Iterable[TopicPartition]) -> bool:
        """Polls each of `partitions` once. Returns whether more records may be ready."""
        runner = self._runner
        has_more = False
        for partition in partitions:
            polled = self._source.poll_records(partition, _MAX_CATALOGUE_POLL_RECORDS)
            has_more |= polled is not None
            if isinstance(polled, PollResult) and polled.records:
                runner.update_catalogue(read_records(polled.records, runner.settings, runner.plan.catalogue_columns))
        if not self.is_loaded:
            lags = self._source.get_lags()
            self.is_loaded = all(lag.is_drained for (topic, _), lag in lags.items() if topic == self._topic)
        self._source.resume_fetching()
        return has_more


class PollLoop:
    def __init__(
        self,
        context: WorkerContext,
        state: WorkerState,
        topics: Mapping[str, TopicMetadata],
        fleet_health: FleetHealth | None = None,
        writes_dead_letters: bool = True,
    ) -> None:
        self._context = context
        self._state = state
        self._status = context.status
        self._runner = state.runner
        self._runner.on_result = self._handle_step_result
        self._ingester = Ingester(context, state, writes_dead_letters)
        self._source = KafkaSource(context.kafka, topics, self._ingester.get_resume_positions())
        self._catalogue_reader = CatalogueReader(self._source, self._runner)
        self._input_health = InputHealth(context.kafka, self._source, self._ingester, state)
        self._reporter = Reporter(context, state, self._input_health, fleet_health)
        self._lags: dict[TopicPartition, PartitionLag] = {}  # of all input partitions, including the catalogue's
        self._pending_message_count = 0  # an estimate of the messages that are decoded but not yet in a step
        self._last_step_at = 0.0  # on the monotonic clock
        self._unsaved_changes: list[ChangeRequest] = []

    def run(self, snapshot_directory: SnapshotDirectory) -> None:
        """Polls until the worker stops. Saves a final checkpoint, even if Kafka has failed."""
        checkpoint_writer = self._context.checkpoint_writer
        sink = self._context.sink
        commit_offsets = self._context.group.commit
        self._status.needs_final_checkpoint = True
        with self._runner:
            try:
                with self._open_source():
                    while not self._status.is_stopping:
                        self._poll_once()
                        if checkpoint_writer.is_writing:
                            continue
                        self._confirm_changes()
                        self._apply_changes()
                        if checkpoint_writer.is_due or self._unsaved_changes:
                            checkpoint_writer.start_save(self._state, sink, snapshot_directory, commit_offsets)
            except StreamerError:
                with suppress(StreamerError):
                    checkpoint_writer.save_and_wait(self._state, sink, snapshot_directory, commit_offsets)
                raise
            checkpoint_writer.save_and_wait(self._state, sink, snapshot_directory, commit_offsets)
            self._confirm_changes()

    def _apply_changes(self) -> None:
        """Applies the queued acceptances and undos."""
        if self._status.change_requests:
            self._unsaved_changes += self._runner.call_with_engine(self._status.apply_changes)
            self._reporter.request_report()

    def _confirm_changes(self) -> None:
        """Tells the applied changes whether they were saved. The save that followed them must have ended."""
        checkpoint_writer = self._context.checkpoint_writer
        while self._unsaved_changes:
            is_saved = not (checkpoint_writer.latest_save.exception() or checkpoint_writer.has_failed)
            self._unsaved_changes.pop().saved.set_result(is_saved)

    @contextmanager
    def _open_source(self) -> Iterator[None]:
        release_free_memory()  # A restore leaves the heap fragmented.
        topic_summaries = (
            f"{topic} ({partition_count})" for topic, partition_count in self._source.partition_counts.items()
        )
        log.info("reading from %s", ", ".join(topic_summaries))
        with self._source, closing(self._ingester):
            self._refresh_lags()
            yield

    def _poll_once(self) -> None:
        context = self._context
        context.kafka.wakeup_event.clear()
        context.kafka.raise_if_failed()
        self._status.record_heartbeat()
        catalogue_partitions = self._lags.keys() - self._ingester.lags.keys()
        has_backlog = self._catalogue_reader.read_partitions(catalogue_partitions)
        if self._catalogue_reader.is_loaded and not context.sink.is_full:
            has_backlog |= self._decode_and_step()
        else:
            self._refresh_lags()
        self._run_periodic_tasks(has_backlog)
        if not has_backlog:
            self._wait_for_input()

    def _decode_and_step(self) -> bool:
        """Decodes some records, and starts a step if there are enough. Returns whether more work is ready now."""
        merger = self._state.merger
        read_count = 0
        if self._pending_message_count < _MAX_PENDING_MESSAGES:
            read_count = self._ingester.read_messages(self._source, _MESSAGES_PER_READ)
        self._pending_message_count += read_count
        self._refresh_lags()
        self._context.checkpoint_writer.has_changes |= read_count > 0

        # With a backlog, accumulate a full step, unless the engine has nothing to do meanwhile.
        has_more = read_count > 0 and self._ingester.has_unread_messages
        if has_more and self._pending_message_count < (_MESSAGES_PER_READ if self._runner.is_idle else STEP_EVENTS):
            return True

        paused_partitions = merger.find_partitions_to_pause()
        target_watermark = merger.compute_watermark(get_wall_time_ms())
        step = self._start_step(target_watermark)
        self._last_step_at = time.monotonic()
        event_count = step.event_count if step else 0
        is_step_full = event_count >= STEP_EVENTS // 2 or self._runner.buffer.watermark < target_watermark
        self._pending_message_count = max(self._pending_message_count - event_count, 0) if is_step_full else 0
        self._reporter.has_changes |= event_count > 0
        if is_step_full or has_more:
            return True
        if paused_partitions - merger.find_partitions_to_pause():  # The new watermark has resumed these partitions.
            return True
        if self._input_health.record_drained_partitions():
            self._reporter.request_report()
        return False

    def _start_step(self, target_watermark: int) -> Step | None:
        return self._runner.start_next_step(target_watermark)

    def _run_periodic_tasks(self, has_backlog: bool) -> None:
        if self._status.engine_requests:
            self._runner.call_with_engine(self._status.run_engine_requests)
            self._reporter.request_report()
        if self._reporter.is_due(has_backlog):
            self._reporter.update_status(self._lags, self._catalogue_reader.is_loaded, has_backlog)

    def _wait_for_input(self) -> None:
        """Waits for the next fetch. If all messages are read, also waits until the step interval has elapsed."""
        is_active = self._reporter.has_changes or self._status.pending_task
        self._context.kafka.wakeup_event.wait(_STEP_INTERVAL_SECONDS if is_active else _IDLE_STEP_INTERVAL_SECONDS)
        if not self._input_health.is_catching_up and not any(lag.unread_count for lag in self._lags.values()):
            time.sleep(max(self._last_step_at + _STEP_INTERVAL_SECONDS - time.monotonic(), 0))

    def _refresh_lags(self) -> None:
        self._lags = self._source.get_lags()
        self._ingester.update_lags(self._lags)

    def _handle_step_result(self, result: StepResult) -> None:
        """Sends the scores of a finished step to the output topics."""
        settings = self._runner.settings
        for scores in result.scores:
            self._reporter.has_changes = True
            self._context.checkpoint_writer.has_changes = True
            for topic, per_item in ((settings.scores_topic, False), (settings.item_scores_topic, True)):
                if topic:
                    for messages in encode_score_messages(scores, self._runner.plan, settings, per_item):
                        self._context.sink.send(topic, messages)
