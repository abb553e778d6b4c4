"""The components of a worker that live as long as the process."""

from typing import NamedTuple

from streamer.formats.decoding.decoder import Decoder
from streamer.kafka.client import KafkaLoop
from streamer.kafka.group import GroupMember
from streamer.kafka.producer import KafkaSink
from streamer.worker.checkpoint_writer import CheckpointWriter
from streamer.worker.status import WorkerStatus


class WorkerContext(NamedTuple):
    kafka: KafkaLoop
    group: GroupMember
    sink: KafkaSink
    decoder: Decoder
    checkpoint_writer: CheckpointWriter
    status: WorkerStatus
