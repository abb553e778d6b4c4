"""The lifecycle of `streamer run`: serve HTTP, connect to Kafka, compile, restore, join the group, and poll.

A worker runs standalone or as a member of a fleet, and can move its state from one mode to the other.
"""

import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from streamer.diagnostics.problem_log import ProblemLog
from streamer.engine.shards import SHARD_COUNT
from streamer.engine.timeline import Timeline
from streamer.errors import ServiceError, SettingsError
from streamer.fleet.home import Home
from streamer.formats.decoding.decoder import Decoder
from streamer.formats.errors import RetriableDecodeError
from streamer.kafka.client import KafkaLoop
from streamer.kafka.group import GroupMember
from streamer.kafka.producer import KafkaSink
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.model.events import MIN_TIMESTAMP
from streamer.runtime.engines import build_engine
from streamer.runtime.plugins import load_custom_formulas
from streamer.runtime.runner import Runner
from streamer.runtime.warmup import tune_interpreter, warm_up
from streamer.settings import Settings
from streamer.settings.values import SECOND_MS
from streamer.snapshots.directory import SnapshotDirectory
from streamer.wall_time import format_timestamp
from streamer.web.permission import Permission, read_token
from streamer.web.server import run_server
from streamer.worker.checkpoint_writer import CheckpointWriter
from streamer.worker.context import WorkerContext
from streamer.worker.fleet_life import FleetLife
from streamer.worker.loop import PollLoop
from streamer.worker.outputs import warm_up_score_encoding
from streamer.worker.reporting import REPORT_WORK_BUDGET
from streamer.worker.state import WorkerState, set_initial_positions
from streamer.worker.status import WorkerStatus

log = logging.getLogger(__name__)
_INPUT_TOPIC_SETTINGS = ("interactions_topic", "recommendations_topic", "catalogue_topic", "fleet_topic")
_OUTPUT_TOPIC_SETTINGS = ("scores_topic", "item_scores_topic", "dead_letter_topic")
_DECODE_RETRY_SECONDS = 1
_ASSIGNMENT_POLL_SECONDS = 0.25
_SLOW_JOIN_SESSION_TIMEOUTS = 3  # Joining the group counts as a health problem after this many session timeouts.

type PrepareState = Callable[[Runner, Timeline], None]


class _StopRequested(BaseException):
    """Raised by the signal handler to interrupt a worker that has nothing to save."""


def run_worker(
    settings: Settings, *, prepare: PrepareState | None = None, on_listening: Callable[[str], None] | None = None
) -> None:
    """Runs until SIGTERM or SIGINT. Call it on the main thread.

    `prepare` may add events to a standalone worker's state before the worker reads from Kafka. `on_listening` is called
    with the HTTP server's address, which is otherwise logged.
    """
    status = WorkerStatus(Timeline(settings.windows))
    permission = Permission(settings.listen, read_token(settings.accept_token, settings.accept_token_file))
    with (
        suppress(_StopRequested),
        _handle_stop_signals(status),
        SnapshotDirectory(settings.state_dir) as snapshot_directory,
        run_server(settings.listen, status, permission) as address,
    ):
        if on_listening:
            on_listening(address)
        else:
            log.info("serving http://%s/", address)
        if permission.mode == "off":
            log.warning(
                "accepting drift as the new baseline is disabled: set STREAMER_ACCEPT_TOKEN or accept_token_file"
            )
        with closing(Decoder(settings)) as decoder:
            home = Home(settings, snapshot_directory)
            with KafkaLoop(settings) as kafka:
                status.wake_main_loop = kafka.wakeup_event.set
                _Lifecycle(settings, kafka, decoder, home, status).run(prepare)


@contextmanager
def _handle_stop_signals(status: WorkerStatus) -> Iterator[None]:
    def request_stop(signal_number: int, frame: object) -> None:
        is_first_signal = not status.is_stopping
        status.is_stopping = True
        if is_first_signal and not status.needs_final_checkpoint:  # Do not wait for compiling or restoring to end.
            raise _StopRequested

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop) for signal_number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


class _Lifecycle:
    """The phases of a worker whose HTTP server is already listening. `run` has them in order."""

    def __init__(
        self, settings: Settings, kafka: KafkaLoop, decoder: Decoder, home: Home, status: WorkerStatus
    ) -> None:
        self._settings = settings
        self._kafka = kafka
        self._decoder = decoder
        self._home = home
        self._status = status

    def run(self, prepare: PrepareState | None) -> None:
        settings = self._settings
        status = self._status
        # There is a fleet if the worker is to join one, or if it must first take its state back from one.
        fleet = FleetLife(settings, self._kafka, self._home, status) if self._home.checkpoints else None
        if fleet:
            fleet.check_own_state()
        load_custom_formulas(settings)  # An error in `metric_modules` should be reported before the slow phases.

        status.begin_task("connecting to Kafka")
        self._resolve_input_topics()

        status.begin_task("compiling")
        warm_up(settings)
        if settings.scores_topic or settings.item_scores_topic:
            warm_up_score_encoding()

        state = None if fleet else self._restore_state()
        if state:
            if prepare:
                prepare(state.runner, status.timeline)
            status.report = state.runner.build_report(REPORT_WORK_BUDGET)
        gc.collect()  # An engine has reference cycles, which would keep a discarded one in memory.
        tune_interpreter(is_in_fleet=bool(settings.fleet_dir))

        with self._join_group() as context:
            if fleet and settings.fleet_dir:
                fleet.work(context, self._resolve_input_topics, self._restore_state)
            elif not status.is_stopping:
                if fleet:
                    fleet.leave()
                state = state or self._restore_state()
                PollLoop(context, state, self._resolve_input_topics()).run(self._home.snapshot_directory)
        log.info("stopped")

    def _resolve_input_topics(self) -> dict[str, TopicMetadata]:
        """Checks that all configured topics exist, and returns the metadata of the input topics by name."""
        setting_by_topic: dict[str, str] = {}
        for setting in (*_INPUT_TOPIC_SETTINGS, *_OUTPUT_TOPIC_SETTINGS):
            value = getattr(self._settings, setting) or ()
            for topic in [value] if isinstance(value, str) else value:
                first_setting = setting_by_topic.setdefault(topic, setting)
                # Only the two event streams may share a topic.
                if first_setting != setting and setting != "recommendations_topic":
                    raise SettingsError(
                        f"{first_setting} and {setting} both name the topic {topic}. Change one of them."
                    )
        output_topics = [topic for topic, setting in setting_by_topic.items() if setting in _OUTPUT_TOPIC_SETTINGS]
        metadata_by_topic = self._kafka.wait_for_topics(setting_by_topic, creatable=output_topics)
        return {topic: metadata for topic, metadata in metadata_by_topic.items() if topic not in output_topics}

    def _restore_state(self) -> WorkerState:
        """Returns the state saved in `state_dir`, or else an empty one, with its read positions initialized."""
        status = self._status
        status.begin_task("restoring the state")
        state = WorkerState(build_engine(self._settings), self._home.snapshot_directory.read_checkpoint())
        if state.runner.buffer.watermark > MIN_TIMESTAMP:
            log.info("resuming from the snapshot with watermark %s", format_timestamp(state.runner.buffer.watermark))
        problem_log = ProblemLog(log, logging.ERROR)
        while not state.has_positions:
            try:
                set_initial_positions(state, self._kafka, self._resolve_input_topics(), self._decoder)
                break
            except RetriableDecodeError as error:
                status.problem = f"messages cannot be decoded, retrying: {error}"
                problem_log.update(status.problem)
                time.sleep(_DECODE_RETRY_SECONDS)
        return state

    @contextmanager
    def _join_group(self) -> Iterator[WorkerContext]:
        kafka = self._kafka
        self._status.begin_task(f"joining the consumer group {self._settings.group}")
        with (
            GroupMember(kafka, self._home.instance, self._home.fleet, SHARD_COUNT) as group,
            KafkaSink(kafka) as sink,
            closing(CheckpointWriter(self._settings.snapshot_interval)) as checkpoint_writer,
        ):
            self._wait_for_assignment(group)
            yield WorkerContext(kafka, group, sink, self._decoder, checkpoint_writer, self._status)

    def _wait_for_assignment(self, group: GroupMember) -> None:
        """Returns once `group` has an assignment or the worker stops. Raises ServiceError after `outage_timeout`."""
        kafka = self._kafka
        status = self._status
        problem_log = ProblemLog(log, logging.WARNING)
        started_at = time.monotonic()
        while group.assignment is None and not status.is_stopping:
            kafka.raise_if_failed()
            elapsed_ms = (time.monotonic() - started_at) * SECOND_MS
            if elapsed_ms > self._settings.outage_timeout:
                raise ServiceError(f"outage_timeout expired while {status.pending_task}{kafka.last_error_suffix}")
            if elapsed_ms > _SLOW_JOIN_SESSION_TIMEOUTS * self._settings.session_timeout:
                status.problem = f"still {status.pending_task}{kafka.last_error_suffix}"
                problem_log.update(status.problem)
            kafka.wakeup_event.wait(_ASSIGNMENT_POLL_SECONDS)
            kafka.wakeup_event.clear()
        status.problem = None
