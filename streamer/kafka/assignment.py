"""Assigns user shards to group members with Faust's sticky assignor, as if they were the partitions of a topic.

The number of workers is therefore independent of how the real topics are partitioned. The owner of shard 0 is also
assigned the real partitions, and commits their offsets. It keeps shard 0 for as long as it is a member.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata
from faust.assignor import PartitionAssignor
from faust.assignor.client_assignment import ClientMetadata
from yarl import URL

_SHARDS_TOPIC = "user shards"  # No real topic can have a space in its name.
_REFUSED = b"refused"
_ASSIGNMENT_ID_LENGTH = 16


@dataclass(frozen=True)
class Assignment:
    id: str  # stable for as long as the same workers have the same shards
    shards: tuple[frozenset[int], ...]  # per worker; the first worker has shard 0
    index: int  # of this worker in `shards`
    # The ids of the immediately preceding assignments since which workers have joined, but none has left.
    predecessor_ids: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def local_shards(self) -> frozenset[int]:
        return self.shards[self.index]

    @property
    def peer_indices(self) -> list[int]:
        return [index for index in range(len(self.shards)) if index != self.index]


class ShardAssignor(PartitionAssignor):
    """If members belong to different fleets, those that already hold shards keep them, and the others are refused."""

    def __init__(self, app: Any, shard_count: int, callback: Callable[[Assignment | None], None]) -> None:
        """`callback` receives each assignment, or None if this member is refused."""
        super().__init__(app, replicas=0)
        self._shard_count = shard_count
        self._callback = callback
        self._last_assignment: Assignment | None = None

    def assign(self, cluster: Any, member_metadata: Any) -> Any:
        """Runs on the group leader. Prefixes each member's user data with the id of the previous assignment."""
        members = {name: ClientMetadata.loads(metadata.user_data) for name, metadata in member_metadata.items()}
        fleet_ids = {name: URL(member.url).query.get("fleet", name) for name, member in members.items()}
        largest_owner = max(members, key=lambda name: (len(members[name].assignment.active_tps), name))
        admitted = {name: member for name, member in members.items() if fleet_ids[name] == fleet_ids[largest_owner]}
        owners = [(_get_shards(member.assignment.actives), member.url) for member in admitted.values()]
        previous_id = _compute_assignment_id((shards, url) for shards, url in owners if shards)
        max_shards = max(self._shard_count // len(admitted), 1)
        trimmed_metadata = {name: self._trim_shards(member, max_shards) for name, member in admitted.items()}
        topics = member_metadata[largest_owner].subscription
        real_partitions = [(topic, sorted(cluster.partitions_for_topic(topic) or ())) for topic in topics]
        shard_cluster: Any = SimpleNamespace(partitions_for_topic=lambda _: set(range(self._shard_count)))
        assignments = dict.fromkeys(members, ConsumerProtocolMemberAssignment(self.version, [], _REFUSED))
        for name, assignment in super().assign(shard_cluster, trimmed_metadata).items():
            partitions = real_partitions if (_SHARDS_TOPIC, 0) in assignment.partitions() else []
            user_data = previous_id.encode() + assignment.user_data
            assignments[name] = ConsumerProtocolMemberAssignment(self.version, partitions, user_data)
        return assignments

    def on_assignment(self, assignment: Any) -> None:
        if assignment.user_data == _REFUSED:
            self._callback(None)
            return
        previous_id = assignment.user_data[:_ASSIGNMENT_ID_LENGTH].decode()
        metadata = assignment.user_data[_ASSIGNMENT_ID_LENGTH:]
        local_member = ClientMetadata.loads(zlib.decompress(metadata))
        local_partitions = list(local_member.assignment.actives.items())
        super().on_assignment(ConsumerProtocolMemberAssignment(self.version, local_partitions, metadata))
        no_shard = self._shard_count  # sorts the members without shards last
        members = self.external_topics_metadata()
        owners = sorted((_get_shards(partitions) or [no_shard], url) for url, partitions in members.items())
        last = self._last_assignment
        self._last_assignment = Assignment(
            _compute_assignment_id(owners),
            tuple(frozenset(shards) - {no_shard} for shards, _ in owners),
            [url for _, url in owners].index(local_member.url),
            last.predecessor_ids | {previous_id} if last and last.id == previous_id else frozenset(),
        )
        self._callback(self._last_assignment)

    def _trim_shards(self, member: Any, max_shards: int) -> ConsumerProtocolMemberMetadata:
        """Keeps the member's lowest `max_shards` shards. Faust would revoke the lowest, and so move shard 0."""
        member.assignment.actives = {_SHARDS_TOPIC: _get_shards(member.assignment.actives)[:max_shards]}
        return ConsumerProtocolMemberMetadata(self.version, [_SHARDS_TOPIC], member.dumps())


def _get_shards(partitions_by_topic: Mapping[str, list[int]]) -> list[int]:
    return sorted(partitions_by_topic.get(_SHARDS_TOPIC, ()))


def _compute_assignment_id(owners: Iterable[tuple[list[int], str]]) -> str:
    return hashlib.sha256(repr(sorted(owners)).encode()).hexdigest()[:_ASSIGNMENT_ID_LENGTH]
