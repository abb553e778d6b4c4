"""A worker's membership of the fleet: it tells the others how it is, and agrees with them on when to start.

Kafka's group decides who the members are, and which shards each has. The owner of shard 0 is the *leader*. A *run* is
the time in which the same members take the same steps, from one checkpoint on.

- Each member sends its status every second. That has a *token*, which changes whenever the member needs a new run.
- Once the leader has heard from all members, it starts a run for their tokens. It ends the run when one changes.
- The messages of a run carry its id, so those of a worker that has been left behind do no harm.
- When workers only join, the others stay in their run until they have saved. So they need not go back to older state.
"""

import asyncio
import time
import uuid
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from streamer.columnar.serialization import SerializedTree
from streamer.fleet.exchange import Address, Exchange
from streamer.kafka.assignment import Assignment
from streamer.kafka.group import GroupMember

_STATUS, _START = "status", "start"
_STATUS_SECONDS, _SILENT_SECONDS = 1, 8


def _new_id() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class MemberStatus:
    token: str = field(default_factory=_new_id)
    is_busy: bool = False  # It is at work on something that takes as long as its state is large.
    is_stopping: bool = False
    is_finishing: bool = False  # It is still in a run of an earlier assignment.
    pair_sample: float = 1  # the largest that its memory allows
    problem: str | None = None  # with the store
    damaged: list[str] = field(default_factory=list)  # the files that it could not read


@dataclass(frozen=True)
class Start:
    id: str
    number: int  # It is greater than that of every run that has written a file.
    tokens: list[str]
    checkpoint: SerializedTree


class Member:
    """This context manager sends the status. Call its methods from one thread."""

    def __init__(self, group: GroupMember, exchange: Exchange) -> None:
        assert group.assignment
        self.exchange, self._group = exchange, group
        self._own = group.assignment, MemberStatus()  # The two change together.
        self._heard: dict[int, tuple[float, MemberStatus]] = {}
        self._assigned_at = self._heard_any_at = time.monotonic()
        self._start: Start | None = None
        self._earlier_runs: set[str] = set()
        self.has_unsaved_steps = False  # The loop of a run sets this.

    def __enter__(self) -> Self:
        self._beating = self._group.kafka.spawn(self._beat())
        return self

    def __exit__(self, *exception: object) -> None:
        self._beating.cancel()

    @property
    def assignment(self) -> Assignment:
        return self._own[0]

    @property
    def status(self) -> MemberStatus:
        return self._own[1]

    @property
    def is_leader(self) -> bool:
        return self.assignment.index == 0

    @property
    def start(self) -> Start | None:
        """Returns the run that this worker should be in now."""
        start = self._start
        if not start or start.tokens[self.assignment.index] != self.status.token:
            return None
        return None if self.is_leader and start.tokens != [each.token for each in self.statuses] else start

    @property
    def statuses(self) -> list[MemberStatus]:
        """Returns the latest status of each member that has been heard from, in order."""
        known = {index: status for index, (_, status) in self._heard.items()} | {self.assignment.index: self.status}
        return [known[index] for index in sorted(known)]

    @property
    def silent(self) -> list[int]:
        """Returns the other members that have not been heard from for a while."""
        recently, others = time.monotonic() - _SILENT_SECONDS, self.assignment.peer_indices
        return [index for index in others if self._heard.get(index, (self._assigned_at,))[0] < recently]

    @property
    def silence(self) -> float:
        """Returns the seconds since any status came, even this worker's own."""
        return time.monotonic() - self._heard_any_at

    @property
    def is_finishing(self) -> bool:
        """Returns whether a new worker waits until this run has saved."""
        coming = self._group.assignment
        is_due = coming is not None and coming != self.assignment and self.assignment.id in coming.predecessor_ids
        return is_due and self.has_unsaved_steps and not self.silent

    def may_start(self) -> bool:
        """Takes in the news, and returns whether this worker should now call a start."""
        self.poll()
        has_heard_all = self._heard.keys() >= set(self.assignment.peer_indices) and not self.silent
        is_awaited = any(status.is_finishing for status in self.statuses)
        return self.is_leader and has_heard_all and not is_awaited and not self.start

    def update(self, **changes: object) -> None:
        """Changes the status, and sends it at once."""
        if (status := replace(self.status, **changes)) != self.status:  # type: ignore[arg-type]
            self._own = self.assignment, status
            self._send_status()

    def ask_for_new_run(self) -> None:
        self.update(token=_new_id())

    def poll(self) -> None:
        if (assignment := self._group.assignment) and assignment != self.assignment and not self.is_finishing:
            self._own = assignment, replace(self.status, token=_new_id(), damaged=[])
            self._heard, self._assigned_at, self._start = {}, time.monotonic(), None
            self._send_status()
        for index in range(len(self.assignment.shards)):
            if found := self.exchange.take(Address(self.assignment.id, _STATUS, 0, index)):
                self._heard[index] = found[0], MemberStatus(**found[1])
                self._heard_any_at = max(self._heard_any_at, found[0])
        found = self.exchange.take(Address(self.assignment.id, _START, 0, 0))
        if found and found[1]["id"] not in self._earlier_runs:
            self._begin(Start(**found[1]))

    def call_start(self, number: int, checkpoint: SerializedTree) -> None:
        """Only the leader may, and only if it `may_start`."""
        self._begin(start := Start(_new_id(), number, [each.token for each in self.statuses], checkpoint))
        self.exchange.send(Address(self.assignment.id, _START, 0, 0), asdict(start))

    def _begin(self, start: Start) -> None:
        self._start = start
        self._earlier_runs.add(start.id)
        self.exchange.keep_only([self.assignment.id, start.id], own=(start.id, self.assignment.index))

    def _send_status(self) -> Future[None]:
        (assignment, status), coming = self._own, self._group.assignment
        if coming and coming != assignment:  # The new worker must not take this one for silent.
            self.exchange.send(Address(coming.id, _STATUS, 0, coming.index), asdict(replace(status, is_finishing=True)))
        return self.exchange.send(Address(assignment.id, _STATUS, 0, assignment.index), asdict(status))

    async def _beat(self) -> None:
        """It runs on Kafka's thread, so that a worker is heard during a long restore."""
        while True:
            await asyncio.wrap_future(self._send_status())
            await asyncio.sleep(_STATUS_SECONDS)
