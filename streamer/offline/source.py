"""Reads files into a runner, and advances its watermark.

Most logs are nearly sorted, so scoring begins while they are still being read. The watermark lags the input by twice
the largest disorder seen so far. An event that arrives behind it anyway raises LateEventError, and the caller starts
again with `score_while_reading` off. So the scores never depend on the order of the rows.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from streamer.errors import NoValidRowsError
from streamer.event_time.reorder_buffer import STEP_EVENTS
from streamer.formats.decoding.reader import concat_decoded_batches
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.files.event_files import EventFiles
from streamer.model.events import MAX_FRAGMENT_SPAN_MS, MAX_TIMESTAMP, MIN_TIMESTAMP
from streamer.offline.input_stats import InputStats
from streamer.offline.sorting import ExternalSorter
from streamer.runtime.runner import Runner

READ_AHEAD_EVENT_COUNT = 4 * STEP_EVENTS  # While files are being read, scoring waits until this many are buffered.
BATCH_EVENT_COUNT = STEP_EVENTS // 4
_DISORDER_SAFETY_FACTOR = 2


class LateEventError(Exception):
    """An event was read after the watermark had advanced too far to score it in order."""


class FileSource:
    """Interleaves the groups of files by always reading from the one with the lowest watermark."""

    def __init__(
        self, inputs: Sequence[EventFiles], score_while_reading: bool, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` receives the completed fraction of the work, from 0 to 1."""
        self.stats = InputStats(inputs[0].settings)
        self._readers = [_FileGroupReader(files, self.stats) for files in inputs]
        self._total_bytes = sum(path.stat().st_size for files in inputs for path in files.paths)
        self._score_while_reading = score_while_reading
        self._on_progress = on_progress

    def apply_events(
        self, runner: Runner, compute_final_watermark: Callable[[InputStats], int], settle_open_lists: bool
    ) -> None:
        """Reads all files, and advances `runner` to `compute_final_watermark(self.stats)`.

        That function is also called during reading, with partial statistics, to bound the watermark.
        """
        with ThreadPoolExecutor(1, "sorter") as executor:
            sorter = ExternalSorter(runner.buffer, executor)
            while True:
                reader = min(self._readers, key=lambda candidate: candidate.watermark)
                if reader.is_exhausted:
                    break
                decoded = reader.read_batch()
                if decoded is None:
                    self._check_finished_streams(reader.streams)
                    continue
                if _find_earliest_timestamp(decoded) < runner.buffer.watermark + MAX_FRAGMENT_SPAN_MS:
                    raise LateEventError
                sorter.add_batch(decoded.interactions)
                sorter.add_batch(decoded.lists)
                if self._score_while_reading:
                    self._score_buffered_events(runner, sorter, compute_final_watermark(self.stats))
                self._report_progress(len(sorter))
            sorter.flush()

        self._raise_if_no_events()
        final_watermark = compute_final_watermark(self.stats)
        while runner.start_next_step(final_watermark):
            self._report_progress(len(sorter))
        runner.advance_watermark(final_watermark, settle_open_lists)

    def _score_buffered_events(self, runner: Runner, sorter: ExternalSorter, max_watermark: int) -> None:
        """Starts full steps up to the timestamp before which no unread event or list fragment is expected."""
        input_watermark = min(reader.watermark for reader in self._readers)
        target = min(input_watermark - MAX_FRAGMENT_SPAN_MS, max_watermark)
        if len(sorter) >= READ_AHEAD_EVENT_COUNT and sorter.earliest_timestamp < target and not sorter.is_spilling:
            sorter.flush()
            while runner.start_next_step(target, require_full_step=True):
                pass

    def _check_finished_streams(self, streams: frozenset[str]) -> None:
        """Fails early if one of `streams` has no file left to read, and has only rejected rows."""
        unfinished_streams = (reader.streams for reader in self._readers if not reader.is_exhausted)
        self.stats.raise_if_all_rejected(streams.difference(*unfinished_streams))

    def _raise_if_no_events(self) -> None:
        if any(stream_stats.accepted_count for stream_stats in self.stats.values()):
            return
        message = "the input holds no events"
        if skipped_count := sum(stream_stats.skipped_count for stream_stats in self.stats.values()):
            message += (
                f": {skipped_count:,} rows were skipped as neither interactions nor lists. "
                "See format, the filters and ignore_events"
            )
        raise NoValidRowsError(message)

    def _report_progress(self, unscored_event_count: int) -> None:
        """Reading and scoring each count as half of the work."""
        read_fraction = sum(reader.bytes_read for reader in self._readers) / max(self._total_bytes, 1)
        accepted_count = sum(stream_stats.accepted_count for stream_stats in self.stats.values())
        scored_fraction = read_fraction * (1 - unscored_event_count / max(accepted_count, 1))
        self._on_progress((read_fraction + scored_fraction) / 2)


class _FileGroupReader:
    """Reads the files that contain the same streams, one after another, in the order of their start timestamps."""

    def __init__(self, files: EventFiles, stats: InputStats) -> None:
        self.streams = files.streams
        self.bytes_read = 0.0
        self.is_exhausted = False
        self._files = files
        self._stats = stats
        needs_ordering = len(files.paths) > 1
        start_by_path = {
            path: self._peek_start_timestamp(path) if needs_ordering else MIN_TIMESTAMP for path in files.paths
        }
        # A stack of (start timestamp, path), with the next file last.
        self._unread_files = sorted(((start, path) for path, start in start_by_path.items()), reverse=True)
        # A batch's start is its earliest timestamp. Its disorder is how far that lies before `_max_batch_start`.
        self._max_batch_start = MIN_TIMESTAMP  # within the current file
        self._max_disorder_ms = 0
        self._batches = self._iterate_batches()

    @property
    def watermark(self) -> int:
        """An estimate of the earliest timestamp among the unread events."""
        if self.is_exhausted:
            return MAX_TIMESTAMP
        next_file_start = self._unread_files[-1][0] if self._unread_files else MAX_TIMESTAMP
        return min(self._max_batch_start, next_file_start) - _DISORDER_SAFETY_FACTOR * self._max_disorder_ms

    def read_batch(self) -> DecodedBatch | None:
        """Returns the next batch, or None after the last file."""
        decoded = next(self._batches, None)
        self.is_exhausted = decoded is None
        return decoded

    def _peek_start_timestamp(self, path: Path) -> int:
        """Returns the earliest timestamp of the file's first chunk.

        An empty file gets MAX_TIMESTAMP. If the first chunk has no event, the start is unknown, and is MIN_TIMESTAMP.
        """
        first_chunk = next(self._files.read(path, peek=True), None)
        if first_chunk is None:
            return MAX_TIMESTAMP
        start = _find_earliest_timestamp(first_chunk.decoded)
        return start if start < MAX_TIMESTAMP else MIN_TIMESTAMP

    def _iterate_batches(self) -> Iterator[DecodedBatch]:
        """Yields batches of at least BATCH_EVENT_COUNT events, except at the end of a file."""
        while self._unread_files:
            _, path = self._unread_files.pop()
            earlier_files_bytes = self.bytes_read
            file_bytes = path.stat().st_size
            self._max_batch_start = MIN_TIMESTAMP
            decoded_chunks = []
            event_count = 0
            for chunk in self._files.read(path):
                self._stats.add_decoded(chunk.decoded, f"{path}, row")
                self.bytes_read = earlier_files_bytes + chunk.progress * file_bytes
                decoded_chunks.append(chunk.decoded._replace(rejections=[]))
                event_count += len(chunk.decoded.interactions) + len(chunk.decoded.lists)
                if event_count >= BATCH_EVENT_COUNT:
                    yield self._finish_batch(decoded_chunks)
                    decoded_chunks = []
                    event_count = 0
            if decoded_chunks:
                yield self._finish_batch(decoded_chunks)

    def _finish_batch(self, decoded_chunks: list[DecodedBatch]) -> DecodedBatch:
        """Concatenates the chunks, and updates the estimates that `watermark` uses."""
        decoded = concat_decoded_batches(decoded_chunks, [0] * len(decoded_chunks))
        batch_start = _find_earliest_timestamp(decoded)
        if batch_start < MAX_TIMESTAMP:
            self._max_disorder_ms = max(self._max_disorder_ms, self._max_batch_start - batch_start)
            self._max_batch_start = max(self._max_batch_start, batch_start)
        return decoded


def _find_earliest_timestamp(decoded: DecodedBatch) -> int:
    """Returns MAX_TIMESTAMP if `decoded` has no events."""
    batches = decoded.interactions, decoded.lists
    return min((int(batch.time.min()) for batch in batches if len(batch)), default=MAX_TIMESTAMP)
