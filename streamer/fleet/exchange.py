"""Carries trees between the workers of a fleet, over `fleet_topic`.

- A worker reads only what is sent after it has started. Nothing in the topic is needed after a restart.
- A tree that is too large for one message goes in pieces. Messages may come twice, and in any order.
- Keys come round again, so that compaction keeps the topic small.
"""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

import orjson

from streamer.columnar.serialization import SerializedTree
from streamer.fleet.wire_format import from_bytes, to_bytes
from streamer.kafka.client import KafkaLoop
from streamer.kafka.consumer import KafkaSource
from streamer.kafka.positions import ReadPosition
from streamer.kafka.producer import KafkaSink
from streamer.kafka.protocol.internals import TopicMetadata
from streamer.kafka.protocol.outgoing import Message, MessageObjects
from streamer.kafka.sampling import fetch_end_offsets

_HEADER = "streamer-address"
_PIECE_BYTES = 900_000
_CLOSING_SECONDS = 3
_NUMBERS_IN_KEYS = 256  # No worker is ever this many messages of one kind ahead of another.


class Address(NamedTuple):
    scope: str  # the id of a run or of an assignment
    kind: str
    number: int
    sender: int  # the worker's index in the assignment


class Exchange:
    """This context manager has a thread that reads the topic. Any thread may call its methods."""

    def __init__(self, kafka: KafkaLoop, topics: Mapping[str, TopicMetadata]) -> None:
        ((self._name, topic),), self._kafka = topics.items(), kafka
        ends = kafka.submit(fetch_end_offsets(kafka, topics)).result()
        positions, self._news = {key: ReadPosition(end, topic.topic_id) for key, end in ends.items()}, threading.Event()
        self._source = KafkaSource(kafka, topics, positions, low_latency_event=self._news)
        self._sink = KafkaSink(kafka, use_compression=False)  # Arrays of numbers hardly shrink.
        self._pieces: dict[Address, dict[int, bytes]] = {}
        self._inbox: dict[Address, tuple[float, bytearray]] = {}  # with the time of arrival
        self._own_scope: tuple[str, int] | None = None
        self._sending: set[Future[None]] = set()
        self._changed, self._is_open = threading.Condition(), True

    def __enter__(self) -> Self:
        self._source.__enter__()
        threading.Thread(target=self._read, name="exchange", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        self._source.__exit__()
        self._sink.close(wait(list(self._sending), _CLOSING_SECONDS).not_done)

    def send(self, address: Address, tree: SerializedTree) -> Future[None]:
        whole, messages = to_bytes(tree), []
        for index, start in enumerate(starts := range(0, len(whole), _PIECE_BYTES)):
            key = f"{address.kind} {address.sender} {address.number % _NUMBERS_IN_KEYS} {index}".encode()
            header = _HEADER, orjson.dumps([self._kafka.settings.group, *address, index, len(starts)])
            messages.append(Message(key, whole[start : start + _PIECE_BYTES], [header]))
        self._sending.add(sent := self._kafka.spawn(self._sink.deliver(self._name, MessageObjects(messages))))
        sent.add_done_callback(self._sending.discard)
        return sent

    def take(self, address: Address) -> tuple[float, SerializedTree] | None:
        """Returns when the tree came, and the tree, if it has come. Of several with one address, it is the last."""
        with self._changed:
            found = self._inbox.pop(address, None)
        return found and (found[0], from_bytes(found[1]))

    def wait(self, address: Address, is_over: Callable[[], bool]) -> SerializedTree | None:
        """Returns the tree once it has come, or None once the wait `is_over`."""
        with self._changed:
            while address not in self._inbox and not is_over():
                self._changed.wait(0.2)
        return (found := self.take(address)) and found[1]

    def keep_only(self, scopes: Collection[str], own: tuple[str, int]) -> None:
        """Drops what has come for other scopes. What this worker sends in the scope `own` is not kept either."""
        with self._changed:
            self._own_scope = own
            self._pieces = {address: each for address, each in self._pieces.items() if address.scope in scopes}
            self._inbox = {address: each for address, each in self._inbox.items() if address.scope in scopes}

    def _read(self) -> None:
        try:
            while self._is_open:
                self._news.wait(0.5)
                self._news.clear()
                for record in self._source.poll_all_records():
                    self._receive(record)
        except BaseException as error:
            self._kafka.report_failure(error)

    def _receive(self, record: Any) -> None:
        if not (header := dict(record.headers or ()).get(_HEADER)) or not isinstance(record.value, bytes):
            return
        group, *parts, index, count = orjson.loads(header)
        address = Address(*parts)
        with self._changed:
            if group != self._kafka.settings.group or (address.scope, address.sender) == self._own_scope:
                return
            (pieces := self._pieces.setdefault(address, {}))[index] = record.value
            if len(pieces) == count:
                whole = bytearray().join(map(self._pieces.pop(address).pop, range(count)))
                self._inbox[address] = time.monotonic(), whole
                self._changed.notify_all()
                self._kafka.wakeup_event.set()
