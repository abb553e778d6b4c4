"""Keeps the worker within `memory_limit` by counting item pairs over a smaller fraction of the users."""

import logging
from contextlib import suppress
from pathlib import Path

import psutil

from streamer.model.metric_samples import MetricSamples
from streamer.model.report import StateSize
from streamer.runtime.checkpoint import MemoryLimitCheckpoint
from streamer.runtime.resources import CGROUP_MEMBERSHIP_FILE, CGROUP_ROOT, iter_cgroup_directories
from streamer.settings import Settings

log = logging.getLogger(__name__)
_DEFAULT_LIMIT_FRACTION = 0.8  # of the container's memory
_MAX_USAGE_FRACTION = 0.9  # of the limit
# This is a fraction of the pair store's reserved address space. The rest is for free blocks between the tables, and for
# the steps until the next check.
_MAX_RESERVATION_FRACTION = 0.6
_MIN_PAIR_MEMORY_FRACTION = 0.01  # If the pairs use less of the limit than this, sampling them would not help.
_MIN_PAIR_SAMPLE = 2**-10
_LIMIT_TOLERANCE_FACTOR = 1.01  # A limit within this factor of the saved one does not count as raised.
_SNAPSHOT_BYTES_PER_ROW = 28  # Writing a full snapshot temporarily needs this much more memory.


def read_container_memory_bytes(cgroup_root: Path = CGROUP_ROOT, membership_file: Path = CGROUP_MEMBERSHIP_FILE) -> int:
    """Returns the lowest limit of this process's control groups, version 1 or 2, or else the machine's memory."""
    limits = [psutil.virtual_memory().total]
    for directory in iter_cgroup_directories(cgroup_root, membership_file):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # The file is absent, or contains "max".
                limits.append(int((directory / name).read_text()))
    return min(limits)


class MemoryLimit:
    def __init__(self, settings: Settings, checkpoint: MemoryLimitCheckpoint | None = None) -> None:
        """A reduced `pair_sample` is kept after a restart, unless the limit has been raised since."""
        self._limit_bytes = settings.memory_limit or int(_DEFAULT_LIMIT_FRACTION * read_container_memory_bytes())
        self._configured_sample = settings.pair_sample
        self.pair_sample = settings.pair_sample
        if checkpoint and checkpoint.reduced_pair_sample:
            is_limit_raised = self._limit_bytes > _LIMIT_TOLERANCE_FACTOR * checkpoint.limit_bytes
            if not is_limit_raised:
                self.pair_sample = min(self.pair_sample, checkpoint.reduced_pair_sample)
        self._process = psutil.Process()
        self._has_logged_exhaustion = False

    @property
    def is_sample_reduced(self) -> bool:
        return self.pair_sample < self._configured_sample

    def reduce_pair_sample(self, size: StateSize) -> bool:
        """Halves `pair_sample` if that is needed and would help. If it returns true, the caller must resample."""
        used_bytes = self._process.memory_info().rss + _SNAPSHOT_BYTES_PER_ROW * size.rows
        is_reservation_full = size.pair_space_used >= _MAX_RESERVATION_FRACTION
        if used_bytes < _MAX_USAGE_FRACTION * self._limit_bytes and not is_reservation_full:
            return False
        usage = (
            f"memory is at {used_bytes / 1e6:.0f} MB, snapshots included, "
            f"and memory_limit is {self._limit_bytes / 1e6:.0f} MB"
        )
        would_help = is_reservation_full or size.pair_bytes >= _MIN_PAIR_MEMORY_FRACTION * self._limit_bytes
        if not would_help or self.pair_sample <= _MIN_PAIR_SAMPLE:
            if not self._has_logged_exhaustion:
                log.error("%s, with few pairs left to drop. Give the worker more memory, or shorten history.", usage)
            self._has_logged_exhaustion = True
            return False
        self.pair_sample /= 2
        log.warning("%s: counting pairs over %g%% of the users from now on", usage, 100 * self.pair_sample)
        return True

    def build_metric_samples(self) -> MetricSamples:
        return {
            "memory_bytes": {(): self._process.memory_info().rss},
            "memory_limit_bytes": {(): self._limit_bytes},
            "memory_sampling": {(): float(self.is_sample_reduced)},
        }

    def create_checkpoint(self) -> MemoryLimitCheckpoint:
        return MemoryLimitCheckpoint(self._limit_bytes, self.pair_sample if self.is_sample_reduced else None)
