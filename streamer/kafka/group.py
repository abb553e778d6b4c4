"""Runs the Faust app, which joins the consumer group, assigns the shards and commits offsets.

Messages are fetched by consumer.py instead, because Faust costs about 80 µs per message and drops in-flight messages
at a rebalance. Committed offsets only expose the lag to other tools: a restart resumes from the snapshot.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

import aiokafka
import faust
from aiokafka import AIOKafkaConsumer, errors
from faust.app.base import BootStrategy
from faust.transport.drivers import aiokafka as driver
from mode.threads import WorkerThread
from yarl import URL

from streamer.errors import ServiceError, SettingsError
from streamer.kafka.assignment import Assignment, ShardAssignor
from streamer.kafka.client import KafkaLoop
from streamer.kafka.protocol import internals
from streamer.model.events import TopicPartition

log = logging.getLogger(__name__)
_FAUST_LOG = logging.getLogger("faust")  # The subclasses below would otherwise log under "streamer".

_MAX_HEARTBEAT_INTERVAL_MS = 1000
_COMMIT_TIMEOUT_SECONDS = 10
_RETRY_BACKOFF_SECONDS = 0.5


class GroupMember:
    """A context manager that joins the consumer group as a static member, and leaves it on exit.

    `instance_id` is stable across restarts, so that a killed worker regains its shards immediately. The `shard_count`
    shards are divided only among workers with the same `fleet_id`.
    """

    def __init__(self, kafka: KafkaLoop, instance_id: str, fleet_id: str | None, shard_count: int) -> None:
        self.kafka = kafka
        self.instance_id = instance_id
        self.fleet_id = fleet_id
        self.shard_count = shard_count
        self.assignment: Assignment | None = None  # None until the group admits this worker
        self._app: _App | None = None

    def __enter__(self) -> Self:
        self._membership = self.kafka.spawn(self._join_group())
        return self

    def __exit__(self, *exception: object) -> None:
        self._membership.cancel()
        if self._app:
            self.kafka.run_shutdown(self._app.stop())

    def commit(self, offsets: Mapping[TopicPartition, int]) -> Future[bool]:
        """Commits asynchronously. The result is whether Kafka accepted the commit, which requires membership."""
        assert self._app
        thread = self._app.thread
        return asyncio.run_coroutine_threadsafe(thread.commit_assigned_offsets(offsets), thread.thread_loop)

    def on_assignment(self, assignment: Assignment | None) -> None:
        if not assignment:
            self.kafka.report_failure(
                ServiceError(
                    f"another worker is active in the group {self.kafka.settings.group}. To share the work, give all "
                    "of them the same fleet_dir, fleet_topic and other settings. For a replica, give this one its own "
                    "group, and no fleet_dir."
                )
            )
        self.assignment = assignment or self.assignment
        self.kafka.wakeup_event.set()

    async def _join_group(self) -> None:
        self._app = app = _App(self)
        await app.start()
        await app.consumer.subscribe(self.kafka.settings.recommendations_topic)
        await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(app.thread.poll_for_errors(), app.thread.thread_loop)
        )


class _DaemonThread(WorkerThread):
    def start(self) -> None:
        self.daemon = True
        super().start()


class _GroupThread(internals.ConsumerThread):
    Worker = _DaemonThread
    logger = _FAUST_LOG
    app: _App

    def create_consumer(self) -> AIOKafkaConsumer:
        group = self.app.group
        session_timeout_ms = group.kafka.settings.session_timeout
        return AIOKafkaConsumer(
            group_id=group.kafka.settings.group,
            group_instance_id=group.instance_id,
            partition_assignment_strategy=[self.app.assignor],
            enable_auto_commit=False,
            session_timeout_ms=session_timeout_ms,
            heartbeat_interval_ms=min(session_timeout_ms // 4, _MAX_HEARTBEAT_INTERVAL_MS),
            rebalance_timeout_ms=2 * session_timeout_ms,
            request_timeout_ms=2 * session_timeout_ms + 5000,
            metadata_max_age_ms=5000,
            consumer_timeout_ms=60_000,
            **group.kafka.client_options,
        )

    async def on_partitions_assigned(self, assigned: Any, generation_id: int = 0) -> None:
        self.client.pause(*self.client.assignment())
        await super().on_partitions_assigned(assigned, generation_id)

    async def poll_for_errors(self) -> None:
        """Polls the paused consumer forever, because only a poll raises the group coordinator's errors."""
        group_id = self.app.group.kafka.settings.group
        while True:
            try:
                await self.client.getmany(timeout_ms=1000)
            except errors.GroupAuthorizationFailedError:
                raise ServiceError(
                    f"Kafka denies access to the group {group_id}. Grant its Read ACL, or change group."
                ) from None
            except errors.InconsistentGroupProtocolError:
                raise ServiceError(f"another application uses the group {group_id}. Change group.") from None
            except errors.InvalidSessionTimeoutError:
                raise SettingsError("session_timeout is outside the range that the brokers allow") from None
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
                await asyncio.sleep(_RETRY_BACKOFF_SECONDS)

    async def commit_assigned_offsets(self, offsets: Mapping[TopicPartition, int]) -> bool:
        assigned = self.client.assignment()
        assigned_offsets = {
            aiokafka.TopicPartition(*partition): offset
            for partition, offset in offsets.items()
            if partition in assigned
        }
        try:
            if assigned_offsets:
                await asyncio.wait_for(self.client.commit(assigned_offsets), _COMMIT_TIMEOUT_SECONDS)
        except (errors.KafkaError, TimeoutError) as error:
            log.debug("could not commit: %r", error)
            return False
        return bool(assigned)


class _Consumer(internals.Consumer):
    thread_class = _GroupThread
    logger = _FAUST_LOG

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Does nothing. Faust would check its own message path, which is not used."""


class _Transport(driver.Transport):
    Consumer = _Consumer


class _ConsumerOnlyBootStrategy(BootStrategy):
    """Starts no web server, producer, tables or leader topic, so read access suffices and startup is fast."""

    def server(self) -> Iterable[Any]:
        return [self.app.consumer]


class _App(faust.App):
    BootStrategy = _ConsumerOnlyBootStrategy
    logger = _FAUST_LOG

    def __init__(self, group: GroupMember) -> None:
        self.group = group
        super().__init__(
            "streamer",
            loop=asyncio.get_running_loop(),
            canonical_url=URL.build(scheme="streamer", host=group.instance_id).with_query(
                {"fleet": group.fleet_id} if group.fleet_id else {}
            ),
            env_prefix="STREAMER_FAUST_",  # Without it, Faust reads variables such as BROKER_URL.
            web_enabled=False,
            topic_disable_leader=True,
            topic_allow_declare=False,
            stream_wait_empty=False,
        )
        self.transport = _Transport(self.conf.broker_consumer, self, loop=self.loop)
        self.assignor = ShardAssignor(self, group.shard_count, group.on_assignment)

    @property
    def thread(self) -> _GroupThread:
        assert isinstance(self.consumer, _Consumer) and isinstance(self.consumer.thread, _GroupThread)
        return self.consumer.thread

    async def on_first_start(self) -> None:
        """Does nothing. Faust would create directories for tables."""

    async def crash(self, reason: BaseException) -> None:
        self.group.kafka.report_failure(reason)
        await super().crash(reason)
