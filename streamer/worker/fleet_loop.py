"""The main loop of a fleet's member, for one run.

The leader reads and moves the watermark as a single worker does, and sends a plan for each step. The others read up to
the same offsets, and take the same step. So they agree on what is late, and on when to save.
"""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from streamer.event_time.reorder_buffer import STEP_EVENTS, STEP_ITEMS
from streamer.fleet.executor import FleetExecutor
from streamer.fleet.member_run import Run, RunEndedError, StepPlan
from streamer.fleet.run_checkpoints import RunCheckpoints
from streamer.fleet.store import StoreError
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.model.events import MAX_TIMESTAMP, MIN_TIMESTAMP, Step
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.wall_time import get_wall_time_ms
from streamer.worker.context import WorkerContext
from streamer.worker.fleet_health import FleetHealth
from streamer.worker.loop import PollLoop
from streamer.worker.state import WorkerState

log = logging.getLogger(__name__)
_STEP_SECONDS = 0.5  # Without a backlog, steps are this far apart, because each costs every member several messages.
_PLAN_SECONDS = 1  # Without a step, the others still learn this often how far to read.
# The members share out the lists, so a step may have more items than one worker's. But each member holds all of them.
_STEP_ITEMS = 5 * STEP_ITEMS // 2
_EXPIRIES_PER_STEP = 500_000
_STOP_SECONDS = 15
_COMMIT_TRIES = 10
# A change that a user makes reaches the members at different moments. So the very next save may not have it.
_SAVES_TO_AGREE = 2


class _RunStore:
    def __init__(self, takes_changes: bool, write: Callable[[RunnerCheckpoint], int | None]) -> None:
        self.accepts_incremental, self._write = takes_changes, write

    def write_checkpoint(self, checkpoint: RunnerCheckpoint) -> int | None:
        return self._write(checkpoint)


class FleetLoop(PollLoop):
    def __init__(
        self, context: WorkerContext, state: WorkerState, topics: Mapping[str, TopicMetadata], run: Run,
        fleet: FleetHealth,
        checkpoints: RunCheckpoints, executor: FleetExecutor,
    ) -> None:  # fmt: skip
        super().__init__(context, state, topics, fleet, writes_dead_letters=run.is_leader)
        self._run, self._fleet, self._member = run, fleet, fleet.member
        self._checkpoints, self._executor = checkpoints, executor
        self.share, self.gather, self.busy = run.share, run.gather, fleet.busy
        executor.peers, executor.engine.engine.on_accept = self, self._send_change
        self._plan: StepPlan | None = None  # the plan whose offsets this worker has not reached yet
        self._planned_at = 0.0
        self._is_ready = self._has_last_save = False
        self._saves_since_change = _SAVES_TO_AGREE
        # A worker keeps the state that it has brought until the fleet has saved a checkpoint of its own.
        self._wants_save = run.start.checkpoint["is_founding"]
        self._caught_up_after: int | None = None  # the number of steps after which nothing was left to read

    @property
    def saved_as(self) -> str | None:
        """Returns the name of the checkpoint that the engine still equals, if there is one."""
        writer, is_agreed = self._context.checkpoint_writer, self._saves_since_change >= _SAVES_TO_AGREE
        is_saved = self._has_last_save and not writer.is_writing and not writer.has_failed
        return self._checkpoints.last_name if is_saved and is_agreed else None

    def take_part(self) -> None:
        """Returns when the worker stops. Raises RunEndedError when the run ends."""
        self._member.update(pair_sample=self._state.memory_limit.pair_sample)
        with self._runner:
            try:
                self._take_census()
                self._is_ready = self._status.needs_final_checkpoint = self._member.has_unsaved_steps = True
                with self._open_source():
                    while self._member.has_unsaved_steps or not self._status.is_stopping:
                        self._attend()
                        self._poll_once()
            finally:
                self._member.has_unsaved_steps = False
                self._run.end()
        self._context.checkpoint_writer.raise_if_failed()

    def wait_for(self, future: Future[Any]) -> None:
        news = self._context.kafka.wakeup_event
        future.add_done_callback(lambda _: news.set())
        while not future.done():
            self._attend()
            if not self._is_ready:
                self._fleet.wait()
                continue
            self._refresh_lags()
            self._status.run_engine_requests(self._executor.engine.engine)
            if self._reporter.is_due(has_backlog=True):
                self._reporter.update_status(self._lags, self._catalogue_reader.is_loaded, has_backlog=True)
            news.wait(0.1)
            news.clear()
        self._fleet.note_progress()

    def _attend(self) -> None:
        """Does what cannot wait for the other workers."""
        status, writer = self._status, self._context.checkpoint_writer
        self._context.kafka.raise_if_failed()
        status.record_heartbeat()
        is_busy = self._is_ready and not self._catalogue_reader.is_loaded
        is_busy |= self._has_last_save and self._checkpoints.is_writing_file
        self._member.update(
            is_stopping=status.is_stopping, is_busy=is_busy, pair_sample=self._state.memory_limit.pair_sample
        )
        if self._has_last_save and not writer.is_writing:
            self._member.has_unsaved_steps = False
            if self._run.is_leader and not any(each.is_stopping for each in self._member.statuses):
                self._member.ask_for_new_run()  # The worker that joined may have gone again.
        is_stuck = status.is_stopping and (self._member.silent or self._fleet.standstill > _STOP_SECONDS)
        if self._run.is_over() or is_stuck:
            if status.is_stopping and self._member.has_unsaved_steps:
                log.warning("another worker has gone, so the next start goes on from the checkpoint before")
            raise RunEndedError
        caught_up = self._caught_up_after
        self._fleet.is_catching_up = caught_up is None or self._executor.finished < caught_up
        if self._is_ready:
            # The leader decides when to save, so a member confirms a change as soon as it has sent it to the others.
            for request in status.apply_changes(self._executor.engine.engine):
                request.saved.set_result(True)
        for change in self._run.changes():
            self._executor.engine.repeat_change(change["labels"], change["metric"], change["method"] == "undo_accept")
            self._note_change()

    def _decode_and_step(self) -> bool:
        self._runner.collect_finished_steps()
        if self._has_last_save:
            return False
        if self._run.is_leader:
            return super()._decode_and_step()
        if not (plan := self._plan or self._run.next_plan()):
            self._refresh_lags()
            return False
        self._plan, ends = plan, plan.ends
        read = self._ingester.read_messages(self._source, STEP_EVENTS // 4, ends)
        self._refresh_lags()
        self._state.merger.compute_watermark(get_wall_time_ms())  # Only the gauges of silence need this.
        self._state.merger.find_partitions_to_pause()
        if not self._ingester.has_reached_positions(ends):
            return read > 0
        self._plan, self._runner.buffer.forced_event_count = None, plan.forced
        self._carry_out(plan, None if plan.watermark is None else self._runner.buffer.pop_step_before(plan.watermark))
        return True

    def _start_step(self, target: int) -> Step | None:
        """Only the leader comes here."""
        buffer, history, report = self._runner.buffer, self._runner.settings.history, self._status.report
        if history and report and report.size.rows and buffer.watermark > MIN_TIMESTAMP:
            # The change log of a step is sent whole, so a jump of the watermark must not expire too many rows at once.
            target = min(
                target, buffer.watermark + min(history * _EXPIRIES_PER_STEP // report.size.rows, MAX_TIMESTAMP)
            )
        if step := buffer.pop_step(target, max_items=_STEP_ITEMS):
            self._order(step, watermark=step.watermark)
        return step

    def _run_periodic_tasks(self, has_backlog: bool) -> None:
        # A worker that waits for the leader's next plan has nothing to read, but must not spend the time on reports.
        super()._run_periodic_tasks(has_backlog or self._fleet.is_catching_up)
        if not self._run.is_leader or self._has_last_save:
            return
        writer, statuses = self._context.checkpoint_writer, self._member.statuses
        sample = min(each.pair_sample for each in statuses)
        if self._member.is_finishing or any(each.is_stopping for each in statuses):
            self._order(None, saves=True, is_last=True)
        elif self._runner.plan.needs_pairs and sample < self._executor.largest_sample:
            self._order(None, pair_sample=sample)
        elif (self._wants_save and not writer.is_writing) or writer.is_due:
            self._order(None, saves=True)
        elif time.monotonic() > self._planned_at + _PLAN_SECONDS:
            self._order(None)

    def _wait_for_input(self) -> None:
        if self._run.is_leader and not self._input_health.is_catching_up:
            time.sleep(max(self._last_step_at + _STEP_SECONDS - time.monotonic(), 0))
        else:
            self._context.kafka.wakeup_event.wait(_STEP_SECONDS)

    def _order(self, step: Step | None, **what: Any) -> None:
        positions = [[*partition, *position] for partition, position in self._ingester.get_resume_positions().items()]
        plan = StepPlan(positions, self._input_health.is_catching_up, self._runner.buffer.forced_event_count, **what)
        self._run.send_plan(plan)
        self._planned_at = time.monotonic()
        self._carry_out(plan, step)

    def _carry_out(self, plan: StepPlan, step: Step | None) -> None:
        executor = self._executor
        if step:
            self._runner.start_step(step)
            self._reporter.has_changes |= step.event_count > 0
        elif executor.finished == executor.started:
            self._fleet.note_progress()
        if plan.is_catching_up or self._caught_up_after is None:
            self._caught_up_after = None if plan.is_catching_up else executor.started
        if plan.pair_sample:
            self._state.memory_limit.pair_sample = plan.pair_sample
            self._reporter.resample_pairs(lambda: self._take_census(plan.pair_sample))
        if plan.saves:
            self._save()
            self._has_last_save = plan.is_last

    def _take_census(self, pair_sample: float | None = None) -> None:
        self._runner.wait_until_idle()
        self._executor.take_census(pair_sample)

    def _save(self) -> None:
        context, checkpoints = self._context, self._checkpoints
        self.wait_for(
            context.checkpoint_writer.latest_save
        )  # What this save must hold depends on how the last one ended.
        offsets = self._state.read_progress.get_offsets()
        self._wants_save, self._saves_since_change = False, self._saves_since_change + 1

        def confirm_membership() -> None:
            for _ in range(_COMMIT_TRIES):
                is_taken = context.group.commit(offsets).result()
                is_finishing = self._member.is_finishing and self._member.assignment == self._run.assignment
                if context.group.assignment != self._run.assignment and not is_finishing:
                    raise RunEndedError
                if is_taken:
                    return
                time.sleep(1)  # The group may be in a rebalance that changes nothing.
            raise StoreError("Kafka did not confirm that this worker still leads the fleet")

        def write(saved: RunnerCheckpoint) -> int | None:
            try:
                return checkpoints.save(saved, confirm_membership)
            except RunEndedError:
                return None

        # The leader commits the offsets within `write`, to confirm its membership.
        store = _RunStore(checkpoints.takes_changes, write)
        context.checkpoint_writer.start_save(self._state, context.sink, store, lambda offsets: None)

    def _send_change(self, labels: dict[str, str], metric: str | None, undo: bool) -> None:
        self._run.send_change("undo_accept" if undo else "accept", labels, metric)
        self._note_change()

    def _note_change(self) -> None:
        """A new run goes back to the last checkpoint, and must not lose what a user has accepted."""
        self._wants_save, self._saves_since_change = True, 0
        self._reporter.request_report()
