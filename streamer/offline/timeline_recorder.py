"""Samples the metric values at round timestamps of a log, for the plots of the HTML report."""

from collections.abc import Callable

from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline, select_interval_ms
from streamer.model.events import MAX_TIMESTAMP, Step
from streamer.offline.input_stats import StreamStats
from streamer.settings.values import SECOND_MS

# A sample costs time, and space in the report, for each segment. So a log with many segments gets fewer points.
_MAX_POINTS_OF_ALL_SEGMENTS = 6000
_MIN_POINTS_PER_SEGMENT = 30


class TimelineRecorder:
    """A StepListener that makes steps end at multiples of the sampling interval, and adds a sample to `timeline`."""

    def __init__(self, engine: Engine, get_list_stats: Callable[[], StreamStats]) -> None:
        """`get_list_stats` describes the lists read so far. The sampling interval grows with their time span."""
        self.timeline = Timeline(engine.settings.windows, min_interval_ms=SECOND_MS)
        self._engine = engine
        self._get_list_stats = get_list_stats
        self._interval_ms = SECOND_MS
        self._boundary = MAX_TIMESTAMP  # The step that is being cut ends here at the latest.
        # For each sample whose step is in flight, by timestamp: the lengths of the windows whose exposure is measured.
        self._pending_samples: dict[int, set[int]] = {}

    def choose_boundary(self, watermark: int, target: int) -> int:
        self._boundary = self._find_next_sample_timestamp(watermark, target)
        return self._boundary

    def on_step_start(self, step: Step) -> bool:
        if step.watermark == self._boundary and not step.is_final:
            self._pending_samples[step.watermark] = self.timeline.find_plotted_windows(
                step.watermark, self._interval_ms
            )
        return step.watermark in self._pending_samples

    def on_step_end(self, watermark: int) -> None:
        if window_lengths := self._pending_samples.pop(watermark, None):
            sample = self._engine.sample_timeline(window_lengths)
            self.timeline.add_report(sample)
            point_count = _MAX_POINTS_OF_ALL_SEGMENTS // max(len(sample.segments), 1)
            self.timeline.max_point_count = min(
                max(point_count, _MIN_POINTS_PER_SEGMENT), self.timeline.max_point_count
            )

    def _find_next_sample_timestamp(self, watermark: int, target: int) -> int:
        """Also adapts the sampling interval to the time span that is known so far."""
        list_stats = self._get_list_stats()
        if not list_stats.accepted_count:
            return MAX_TIMESTAMP
        start_from = self._engine.settings.start_from
        start = (
            max(list_stats.first_timestamp, start_from) if isinstance(start_from, int) else list_stats.first_timestamp
        )
        if watermark < start:
            return start
        end = list_stats.last_timestamp if watermark <= list_stats.last_timestamp else target
        self._interval_ms = select_interval_ms(end - start, self.timeline.max_point_count)
        return (watermark // self._interval_ms + 1) * self._interval_ms
