"""Reads the state of a fleet of format 1, for `snapshots.migrations.format_1_fleet` to merge."""

import io
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from streamer.columnar.serialization import SerializedTree, deserialize
from streamer.errors import StreamerError
from streamer.fleet.store import Store
from streamer.kafka.positions import encode_partition
from streamer.model.events import MAX_TIMESTAMP
from streamer.runtime.checkpoint import RunnerCheckpoint
from streamer.runtime.engines import build_engine
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots.archive import CorruptSnapshotError, read_archive
from streamer.snapshots.migrations.format_1_fleet import apply_pending_changes, merge_fleet

log = logging.getLogger(__name__)
_COMMON, _PART = re.compile(r"common-(\d{15})-\d{15}\.npz"), re.compile(r"part-(.+-\d+)-\d{15}\.npz")


def files_among(names: Iterable[str]) -> list[str]:
    others = ("founding-", "partial-")
    return [name for name in names if _COMMON.fullmatch(name) or _PART.fullmatch(name) or name.startswith(others)]


def is_among(names: Iterable[str]) -> bool:
    return any(map(_COMMON.fullmatch, names))


def snapshot_of(store: Store, records: Iterable[Any], settings: Settings) -> RunnerCheckpoint:
    """`records` are those of the fleet's topic."""
    fleet = merge_fleet(
        *_read_files(store),
        records,
        settings,
        get_partition_number=lambda partition: encode_partition(partition, settings),
        decode_message=lambda message: read_archive(io.BytesIO(message), "a message in fleet_topic"),
    )
    checkpoint = deserialize(RunnerCheckpoint, fleet.snapshot)
    with Runner(engine := build_engine(settings)) as runner:
        runner.restore(checkpoint, min(checkpoint.engine.stores.pair_sample, settings.pair_sample))
        apply_pending_changes(engine, fleet)
        return runner.create_checkpoint(checkpoint.reader)


def _read_files(store: Store) -> tuple[SerializedTree, list[SerializedTree]]:
    """Returns the latest part of each partition, and the latest common state that is no later than any of them."""
    names, by_partition = store.files()[::-1], defaultdict(list)
    for match in filter(None, map(_PART.fullmatch, names)):
        by_partition[match[1]].append(match[0])
    parts = [_first_sound(store, own, partition) for partition, own in by_partition.items()]
    earliest = max(min((part["watermark"] for part in parts), default=MAX_TIMESTAMP), 0)
    commons = [match[0] for match in map(_COMMON.fullmatch, names) if match and int(match[1]) <= earliest]
    return _first_sound(store, commons, "the common state"), parts


def _first_sound(store: Store, names: Sequence[str], what: str) -> SerializedTree:
    for name in names:
        try:
            with store.open(name) as file:
                return read_archive(file, f"{store.name}/{name}")
        except CorruptSnapshotError as error:
            log.error("%s", error)
    raise StreamerError(f"{store.name} has no sound checkpoint of {what}. Restore the folder from a backup.")
