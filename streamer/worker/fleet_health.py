"""Judges whether the fleet makes progress."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from streamer.errors import StreamerError
from streamer.fleet.member import Member
from streamer.fleet.member_run import RunEndedError
from streamer.kafka.client import KafkaLoop
from streamer.model.metric_samples import MetricSamples
from streamer.worker.status import WorkerStatus

log = logging.getLogger(__name__)
_STANDSTILL_SECONDS = 30
_START_OVER_SECONDS = 120  # All members are there and none is busy, so a message must have been lost.


class FleetHealth:
    def __init__(self, member: Member, status: WorkerStatus, kafka: KafkaLoop) -> None:
        self.member, self._status, self._kafka = member, status, kafka
        self.is_catching_up = True
        self._moved_at = self._started_over_at = time.monotonic()
        self._had_problem = False

    @property
    def standstill(self) -> float:
        """Returns for how many seconds nothing has moved, although no member was busy."""
        return time.monotonic() - self._moved_at

    def note_progress(self) -> None:
        self._moved_at = time.monotonic()

    @contextmanager
    def busy(self, task: str) -> Iterator[None]:
        """Marks work that takes as long as the state is large, so that no worker takes it for a standstill."""
        self._status.begin_task(task)
        self.member.update(is_busy=True)
        try:
            yield
        finally:
            self.member.update(is_busy=False, problem=None)
            self.note_progress()

    def readings(self) -> MetricSamples:
        readings: MetricSamples = {"fleet_partitions_missing": {(): self._missing_shards()}}
        return readings | {"catching_up": {(): float(self.is_catching_up)}}

    def problem(self) -> str | None:
        """It logs when a problem begins. Raises StreamerError if the topic was silent for `outage_timeout`."""
        member, kafka = self.member, self._kafka
        if member.silence > kafka.settings.outage_timeout / 1000:
            raise StreamerError(
                f"nothing comes back from fleet_topic{kafka.last_error_suffix}; giving up after outage_timeout"
            )
        problem = next((f"a worker {status.problem}" for status in member.statuses if status.problem), None)
        if not (problem or member.silent) and any(status.is_busy for status in member.statuses):
            self.note_progress()
        if not problem and self.standstill > _STANDSTILL_SECONDS:
            cause = f": the owners of {self._missing_shards()} shards are silent" * bool(member.silent)
            problem = f"the fleet has made no progress for {self.standstill:.0f} s{cause}{kafka.last_error_suffix}"
            if (
                not member.silent
                and time.monotonic() - max(self._moved_at, self._started_over_at) > _START_OVER_SECONDS
            ):
                log.warning("starting again from the last checkpoint")
                self._started_over_at = time.monotonic()
                member.ask_for_new_run()
        if problem and not self._had_problem:
            log.error("%s", problem)
        self._had_problem = bool(problem)
        return problem

    def wait(self) -> None:
        """Waits a moment for news from the other workers, while this one has no figures of its own to refresh."""
        status = self._status
        self._kafka.raise_if_failed()
        if status.is_stopping:
            raise RunEndedError
        self.is_catching_up = True
        status.problem, status.worker_samples = self.problem(), status.worker_samples | self.readings()
        self._kafka.wakeup_event.wait(0.25)
        self._kafka.wakeup_event.clear()

    def _missing_shards(self) -> int:
        return sum(len(self.member.assignment.shards[index]) for index in self.member.silent)
