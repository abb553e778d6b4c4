"""The interfaces through which the decoder reads Kafka records."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from streamer.columnar.columns import Array
from streamer.formats.scanning.spans import Spans
from streamer.formats.scanning.tape import ScannedColumn


@dataclass(frozen=True)
class UnreadableMessage:
    """A placeholder for a message that could not be extracted from its Kafka record."""

    reason: str
    cause: str
    size_bytes: int = 0
    prefix: bytes = b""  # The retained prefix of the message.


class Record(Protocol):
    """A Kafka record, as aiokafka parses it."""

    @property
    def value(self) -> bytes | UnreadableMessage | None: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def timestamp(self) -> int | None: ...
    @property
    def headers(self) -> Sequence[tuple[str, bytes | None]]: ...


class PackedRecords(Sequence[Record]):
    """Records whose values and times can be read without an object per record. A slice is packed too."""

    values: Spans
    times: Array  # 0 for a record without a timestamp.
    scanned: ScannedColumn | None = None  # The values, if they were scanned before decoding.

    @abstractmethod
    def may_have_header(self, name: str) -> bool:
        """Returns False only if no record has a header called `name`."""
