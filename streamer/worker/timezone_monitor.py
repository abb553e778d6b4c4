"""Runs the offset detector periodically in a worker, and logs each change of its result."""

import logging
import time
from collections.abc import Mapping

from streamer.diagnostics.timezone.detector import ZoneOffsetDetector
from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.kafka.consumer import PartitionLag
from streamer.model.events import TopicPartition

log = logging.getLogger(__name__)

_INTERVAL_FACTOR = 50  # The interval between runs is this multiple of the CPU time of the last run.
_MAX_INTERVAL_SECONDS = 10


class ZoneOffsetMonitor:
    def __init__(self, detector: ZoneOffsetDetector) -> None:
        self._detector = detector
        self._next_run_at = 0.0  # on the monotonic clock
        self._was_catching_up = True
        self._logged_offset: ZoneOffset | None = None

    def poll_offset(self, lags: Mapping[TopicPartition, PartitionLag], is_catching_up: bool) -> ZoneOffset | None:
        """Runs the detector if it is due, and returns its latest result."""
        if self._was_catching_up and not is_catching_up:  # Alerts trust the metric values from now on, so run at once.
            self._next_run_at = 0
        self._was_catching_up = is_catching_up
        # Until every partition has been read from, the sample may hold the events of only one host.
        has_every_partition = all(
            lag.is_drained or partition in self._detector.source_indices for partition, lag in lags.items()
        )
        if has_every_partition and time.monotonic() >= self._next_run_at:
            start_cpu_seconds = time.thread_time()
            self._detector.detect_offset()
            cpu_seconds = time.thread_time() - start_cpu_seconds
            self._next_run_at = time.monotonic() + min(_INTERVAL_FACTOR * cpu_seconds, _MAX_INTERVAL_SECONDS)
        offset = self._detector.offset
        if offset != self._logged_offset:
            self._logged_offset = offset
            _log_offset(offset)
        return offset


def _log_offset(offset: ZoneOffset | None) -> None:
    if not offset:
        log.info("the timestamps of the two streams agree again")
    elif offset.is_repaired:
        log.warning("%s", offset.warning)
    else:
        log.error("%s. Then start with an empty state_dir, so that the metrics are recomputed", offset.warning)
