"""A worker's life in a fleet: it waits for a run, loads its shards, and works until the run ends."""

import gc
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from streamer.columnar.serialization import SerializedTree
from streamer.engine.fleet.sharded_engine import ShardedEngine
from streamer.engine.shards import ALL_SHARDS, SHARD_COUNT
from streamer.errors import StreamerError
from streamer.fleet import format_1
from streamer.fleet.exchange import Exchange
from streamer.fleet.executor import FleetExecutor
from streamer.fleet.home import Home
from streamer.fleet.member import Member
from streamer.fleet.member_run import Run, RunEndedError
from streamer.fleet.run_checkpoints import RunCheckpoints
from streamer.fleet.store import StoreError
from streamer.kafka.client import KafkaLoop
from streamer.kafka.consumer import read_all_records
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.runtime.engines import build_engine
from streamer.settings import Settings
from streamer.snapshots.archive import CorruptSnapshotError
from streamer.worker.context import WorkerContext
from streamer.worker.fleet_health import FleetHealth
from streamer.worker.fleet_loop import FleetLoop
from streamer.worker.state import WorkerState
from streamer.worker.status import WorkerStatus

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_RETRY_SECONDS = 2


class FleetLife:
    def __init__(self, settings: Settings, kafka: KafkaLoop, home: Home, status: WorkerStatus) -> None:
        assert home.checkpoints
        self._settings = replace(settings, state_dir=home.store.name)
        self._kafka, self._home, self._checkpoints, self._status = kafka, home, home.checkpoints, status
        self._member: Member | None = None
        self._has_run = False
        self._kept: dict[str, ShardedEngine] = {}  # the last run's engine, by the checkpoint that it equals

    def check_own_state(self) -> None:
        """Raises StreamerError if both this worker and the fleet have state.

        Call it first of all. Workers that start at the same moment have then not yet saved a state of their own.
        """
        home, checkpoints = self._home, self._checkpoints

        def check() -> None:
            if checkpoints.names(files := checkpoints.store.files()):
                has_other_state = checkpoints.newest_sound(files)["origin"] != home.brought
            else:
                has_other_state = format_1.is_among(files)
            if has_other_state:
                raise home.refusal()

        checkpoints.keep_copies()
        if home.brought and home.fleet:
            self._patiently(check)

    def work(
        self,
        context: WorkerContext,
        topics: Callable[[], Mapping[str, TopicMetadata]],
        own_state: Callable[[], WorkerState],
    ) -> None:
        """Works until the worker stops. `own_state` restores the state in the worker's own folder, or an empty one."""
        fleet_topic = {name: topic for name, topic in topics().items() if name == self._home.topic}
        try:
            with Exchange(self._kafka, fleet_topic) as exchange, Member(context.group, exchange) as self._member:
                health = FleetHealth(self._member, self._status, self._kafka)
                while not self._status.is_stopping:
                    with suppress(RunEndedError):
                        run = self._next_run(self._member, health, own_state)
                        self._take_part(run, health, context, topics, own_state)
                    self._status.needs_final_checkpoint = False
        finally:
            self._checkpoints.keep_copies()  # No later erasure would reach them.

    def leave(self) -> None:
        """Moves the whole state into this worker's own folder. No other worker may be at work."""
        self._status.begin_task(f"taking the state from {self._home.store.name}")
        damaged: list[str] = []
        while not self._home.has_left:
            if saved := self._patiently(partial(self._whole_state, damaged)):
                self._home.leave_fleet(saved)
        self._patiently(lambda: self._checkpoints.prune([], None))
        self._home.note.unlink()
        log.info("the state has moved from %s to %s", self._home.store.name, self._home.snapshot_directory.path)

    def _next_run(self, member: Member, health: FleetHealth, own_state: Callable[[], WorkerState]) -> Run:
        self._status.begin_task("waiting for the other workers")
        while True:
            if member.may_start():
                with health.busy("finding the fleet's state"):
                    find = partial(self._starting_point, member, own_state)
                    number, checkpoint = self._patiently(find, lambda: not member.may_start())
                if member.may_start():
                    member.call_start(number, checkpoint)
            if start := member.start:
                return Run(member, start)
            health.wait()

    def _starting_point(self, member: Member, own_state: Callable[[], WorkerState]) -> tuple[int, SerializedTree]:
        """Returns the next run's number and checkpoint. If there is none yet, it writes one."""
        checkpoints, damaged = self._checkpoints, [name for each in member.statuses for name in each.damaged]
        while not checkpoints.names(files := checkpoints.store.files()):
            if format_1.is_among(files):
                checkpoints.found(self._upgraded(), 0, "format 1")
                log.info("the fleet's state is upgraded to the present format")
            elif self._home.note.exists() and not self._home.has_left:
                raise (StoreError if self._has_run else StreamerError)(self._home.absence())
            else:
                checkpoints.found(own_state().create_checkpoint(), 0, self._home.brought)
            gc.collect()
        return checkpoints.next_run(files), checkpoints.newest_sound(files, damaged)

    def _take_part(
        self, run: Run, health: FleetHealth, context: WorkerContext, topics: Callable[[], Mapping[str, TopicMetadata]],
        own_state: Callable[[], WorkerState],
    ) -> None:  # fmt: skip
        member, home, checkpoint, shards = health.member, self._home, run.start.checkpoint, run.assignment.local_shards
        with health.busy("restoring the state"):
            if engine := self._kept.pop(checkpoint["name"], None):
                log.info("%d shards stay in memory", len(engine.engine.shards & shards))
            self._kept.clear()
            gc.collect()  # An engine has reference cycles. An old one must not stay beside the next.
            if home.brought and checkpoint["origin"] != home.brought:
                if checkpoint["origin"]:
                    raise home.refusal()
                found = self._checkpoints.found
                self._patiently(partial(found, own_state().create_checkpoint(), run.start.number, home.brought))
                member.ask_for_new_run()
                return
            try:
                own = engine.checkpoint_without_rows() if engine else None
                saved = self._patiently(partial(self._checkpoints.load, checkpoint, shards, own), run.is_over)
            except CorruptSnapshotError as error:
                log.error("%s", error)
                member.update(damaged=[*member.status.damaged, error.file_name])
                member.ask_for_new_run()
                return
            engine = engine or ShardedEngine(build_engine(self._settings, shards=shards))
            state = WorkerState(engine.engine, saved, executor := FleetExecutor(engine))
            del saved, own
        self._has_run = True
        log.info(
            "keeping %d of the %d shards, beside %d others", len(shards), SHARD_COUNT, len(run.assignment.peer_indices)
        )
        inputs = {name: topic for name, topic in topics().items() if name != home.topic}
        saves = RunCheckpoints(self._checkpoints, run, home.settle_in_fleet)
        loop = FleetLoop(context, state, inputs, run, health, saves, executor)
        try:
            loop.take_part()
        finally:
            # A worker that is short of memory starts afresh, because only that gives memory back to the system.
            if (name := loop.saved_as) and state.memory_limit.pair_sample == self._settings.pair_sample:
                self._kept[name] = engine

    def _whole_state(self, damaged: list[str]) -> RunnerCheckpoint | None:
        """Returns None if it has found a damaged file, and added that to the list."""
        if not self._checkpoints.names(files := self._checkpoints.store.files()):
            if format_1.is_among(files):
                return self._upgraded()
            raise StreamerError(self._home.absence())
        checkpoint = self._checkpoints.newest_sound(files, damaged)
        try:
            return self._checkpoints.load(checkpoint, ALL_SHARDS)
        except CorruptSnapshotError as error:
            log.error("%s", error)
            damaged.append(error.file_name)
        return None

    def _upgraded(self) -> RunnerCheckpoint:
        records = read_all_records(self._kafka, self._kafka.wait_for_topics({str(self._home.topic): "fleet_topic"}))
        return format_1.snapshot_of(self._home.store, records, self._settings)

    def _patiently(self, use_store: Callable[[], Result], is_over: Callable[[], bool] = lambda: False) -> Result:
        """Waits out an outage of the store, for as long as it takes. The worker is unhealthy meanwhile."""
        status = self._status
        while True:
            try:
                result = use_store()
            except StoreError as error:
                if isinstance(error.__cause__, PermissionError) and not self._has_run:
                    raise
                if not status.problem:
                    log.error("%s. Waiting for it to come back.", error)
                status.problem = str(error)
            else:
                if status.problem:
                    log.info("fleet_dir can be used again")
                status.problem = None
                return result
            if self._member:
                self._member.update(problem=status.problem)
            self._kafka.raise_if_failed()
            if is_over():
                raise RunEndedError
            time.sleep(_RETRY_SECONDS)
