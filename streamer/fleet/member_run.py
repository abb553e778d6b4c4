"""One run of a fleet, as one of its members sees it. The leader sends plans, and all members carry them out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from streamer.columnar.serialization import SerializedTree
from streamer.fleet.exchange import Address
from streamer.fleet.member import Member, Start
from streamer.kafka.positions import ReadPosition
from streamer.model.events import TopicPartition

_PLAN, _CHANGE = "plan", "change"


class RunEndedError(Exception):
    """The run is over, so what was waited for will not come."""


@dataclass(frozen=True)
class StepPlan:
    """Read the input up to these positions. Then take a step, count the pairs again, or save, if it says so."""

    positions: list[list[Any]]  # a topic, a partition, and the parts of a Position
    is_catching_up: bool
    forced: int
    watermark: int | None = None
    pair_sample: float | None = None
    saves: bool = False
    is_last: bool = False  # The members are about to change, so the run ends with this save.

    @property
    def ends(self) -> dict[TopicPartition, ReadPosition]:
        return {(topic, number): ReadPosition(*position) for topic, number, *position in self.positions}


class Run:
    def __init__(self, member: Member, start: Start) -> None:
        self.start, self.assignment, self.is_leader = start, member.assignment, member.is_leader
        self._member, self._exchange = member, member.exchange
        self._is_ended = False
        self._counts = Counter[tuple[str, int]]()  # the plans and changes that were sent or taken, by their sender

    def is_over(self) -> bool:
        """Call it from the member's thread."""
        self._member.poll()
        self._is_ended |= self._member.start is not self.start
        return self._is_ended

    def end(self) -> None:
        self._is_ended = True

    def share(self, kind: str, number: int, tree: SerializedTree) -> None:
        """Any thread may call it."""
        if self.assignment.peer_indices and not self._is_ended:
            self._exchange.send(Address(self.start.id, kind, number, self.assignment.index), tree)

    def receive(self, kind: str, number: int, sender: int) -> SerializedTree:
        """Waits for what that member has shared. Any thread may call it. Raises RunEndedError."""
        if (tree := self._exchange.wait(Address(self.start.id, kind, number, sender), lambda: self._is_ended)) is None:
            raise RunEndedError
        return tree

    def gather(self, kind: str, number: int) -> list[SerializedTree | None]:
        """Waits for what all other members have shared. None stands for this member's own."""
        own, members = self.assignment.index, range(len(self.assignment.shards))
        return [None if sender == own else self.receive(kind, number, sender) for sender in members]

    def send_plan(self, plan: StepPlan) -> None:
        self._send_next(_PLAN, asdict(plan))

    def next_plan(self) -> StepPlan | None:
        return StepPlan(**tree) if (tree := self._take_next(_PLAN, 0)) else None

    def send_change(self, method: str, labels: dict[str, str], metric: str | None) -> None:
        """Tells the others of a change that a user has made on this worker."""
        self._send_next(_CHANGE, {"method": method, "labels": labels, "metric": metric})

    def changes(self) -> Iterator[SerializedTree]:
        """Yields the changes that users have made on other workers since the last call."""
        for sender in self.assignment.peer_indices:
            while change := self._take_next(_CHANGE, sender):
                yield change

    def _send_next(self, kind: str, tree: SerializedTree) -> None:
        self.share(kind, self._counts[kind, self.assignment.index], tree)
        self._counts[kind, self.assignment.index] += 1

    def _take_next(self, kind: str, sender: int) -> SerializedTree | None:
        found = self._exchange.take(Address(self.start.id, kind, self._counts[kind, sender], sender))
        self._counts[kind, sender] += bool(found)
        return found and found[1]
