"""The history of every metric of every segment, for the web page's plots.

- A timeline consists of samples of reports, so it adds no cost to scoring and is not part of the saved state.
- A sample has cumulative sums since the state began. The difference of any two samples therefore gives the exact mean
  between them, and downsampling only drops samples.
- A plot's point is the mean between two adjacent *boundary* samples. Only samples that some plot needs are retained.
- One thread may add reports while others read, because the state is one immutable tuple that is replaced atomically.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.metrics.exposure import EXPOSURE_METRICS
from streamer.model.metrics import MetricDefinition
from streamer.model.report import Report, TimelineSample
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

type _SegmentKey = tuple[tuple[str, str], ...]  # the items of a segment's labels

MAX_POINT_COUNT = 200  # in one plot
PLOT_RANGES_MS = {"2h": 2 * HOUR_MS, "24h": DAY_MS, "7d": 7 * DAY_MS, "30d": 30 * DAY_MS}
POPULATION_DEFINITION = MetricDefinition(
    name="population",
    description="The number of users who have an interaction within the history.",
    higher_means="more users, which raises every model's novelty",
    unit="users",
    high=math.inf,
)

_ALL_MODELS = "*"
# The intervals between points. Each is a multiple of the previous one, so a coarser plot needs only samples that a
# finer plot has retained.
_SUBDAILY_INTERVALS_MS = (
    *(seconds * SECOND_MS for seconds in (1, 5, 15)),
    *(minutes * MINUTE_MS for minutes in (1, 5, 15, 30, 60, 180, 360, 720)),
)
_MAX_INTERVAL_COUNT = 32  # The last of this many intervals is thousands of years long.
# A segment with little traffic gets fewer points, so that each is a mean of many lists.
_MIN_LISTS_PER_POINT = 20
_MIN_POINT_COUNT = 20
_SUM, _COUNT = range(2)
_LIST_COLUMN = 0


class PlotSeries(NamedTuple):
    timestamps: Array  # Point i covers the interval from `timestamps[i]` to `timestamps[i + 1]`.
    values: dict[str, Array]  # by metric; NaN for a point without a value
    exposure_window: (
        str  # An exposure metric is not a mean: it has its value for this window, at the end of each point.
    )


class _Sample(NamedTuple):
    watermark: int
    row_by_segment: dict[_SegmentKey, int]  # the row in `sums` and `exposure`
    metric_names: tuple[str, ...]
    sums: Array  # [row, _LIST_COLUMN and then each of `metric_names`, _SUM or _COUNT]
    exposure: Array  # [row, window, metric of EXPOSURE_METRICS]
    user_count: int


class Timeline:
    def __init__(self, windows: Mapping[str, int], min_interval_ms: int = MINUTE_MS) -> None:
        """`windows` has each window's length by name. At most one sample is retained in each `min_interval_ms`."""
        self.max_point_count = MAX_POINT_COUNT
        self._window_lengths = dict(sorted(windows.items(), key=lambda entry: entry[1]))
        self._min_interval_ms = min_interval_ms
        self._state: tuple[list[_Sample], Report | TimelineSample | None] = [], None  # samples, and the latest report

    def add_report(self, report: Report | TimelineSample) -> None:
        watermark = report.clock
        if watermark is None:
            return
        samples, _ = self._state
        if samples and samples[-1].watermark > watermark:  # The engine was rolled back to a checkpoint.
            samples = [sample for sample in samples if sample.watermark <= watermark]
        if not samples or samples[-1].watermark // self._min_interval_ms < watermark // self._min_interval_ms:
            samples = [*samples, self._create_sample(report, samples)]
            needed_watermarks = {
                sample.watermark
                for range_ms in (*PLOT_RANGES_MS.values(), None)
                for sample in _select_boundaries(samples, range_ms, self.max_point_count)
            }
            samples = [sample for sample in samples if sample.watermark in needed_watermarks]
        self._state = samples, report

    def compute_plot_series(self, labels: Mapping[str, str], range_ms: int | None = None) -> PlotSeries:
        """Returns the plot of the segment with `labels` over the latest `range_ms`, or over all time if that is None.

        The model `*` selects all models together. For empty `labels`, the values include POPULATION_DEFINITION.
        """
        samples, latest_report = self._state
        if latest_report:  # It replaces a sample of the same watermark: at the end of a log, lists settle at that time.
            earlier_samples = [sample for sample in samples if sample.watermark != latest_report.clock]
            samples = [*earlier_samples, self._create_sample(latest_report, samples)]
        if len(samples) < 2:
            return PlotSeries(np.empty(0, np.int64), {}, "")
        is_all_models = labels.get("model") == _ALL_MODELS
        wildcard = {"model": _ALL_MODELS} if is_all_models else {}
        segments = [segment for segment in samples[-1].row_by_segment if dict(segment) | wildcard == labels]
        boundaries = self._select_plot_boundaries(samples, range_ms, segments)
        timestamps = np.array([sample.watermark for sample in boundaries])
        window = self._select_window(float(np.median(np.diff(timestamps))))
        values: dict[str, Array] = {}
        if segments:
            sums, counts = _compute_increments(boundaries, segments)[:, _LIST_COLUMN + 1 :].T
            values |= zip(samples[-1].metric_names, sums / np.where(counts > 0, counts, np.nan), strict=True)
        if segments and not is_all_models:
            values |= self._collect_exposure_values(boundaries[1:], segments[0], window)
        if not labels:
            values[POPULATION_DEFINITION.name] = np.array([sample.user_count for sample in boundaries[1:]], float)
        return PlotSeries(timestamps, values, window)

    def find_plotted_windows(self, watermark: int, interval_ms: int) -> set[int]:
        """Returns the lengths of the windows that a plot of `interval_ms` or coarser can show at `watermark`."""
        coarser_intervals = (
            coarser_ms
            for coarser_ms in islice(_generate_intervals(), _MAX_INTERVAL_COUNT)
            if coarser_ms > interval_ms and watermark % coarser_ms == 0
        )
        return {self._window_lengths[self._select_window(plot_ms)] for plot_ms in (interval_ms, *coarser_intervals)}

    def _select_plot_boundaries(
        self, samples: list[_Sample], range_ms: int | None, segments: list[_SegmentKey]
    ) -> list[_Sample]:
        """Returns the boundaries of a plot of `segments`, spaced so that each point has enough lists."""
        boundaries = _select_boundaries(samples, range_ms, self.max_point_count)
        if segments:
            list_count = int(_compute_increments([boundaries[0], boundaries[-1]], segments)[0, _LIST_COLUMN, _SUM])
            point_count = min(max(list_count // _MIN_LISTS_PER_POINT, _MIN_POINT_COUNT), self.max_point_count)
            boundaries = _select_boundaries(samples, range_ms, point_count)
        if len(boundaries) > 3:
            last_interval_ms = boundaries[-1].watermark - boundaries[-2].watermark
            previous_interval_ms = boundaries[-2].watermark - boundaries[-3].watermark
            if last_interval_ms < previous_interval_ms / 2:
                del boundaries[-2]  # The last point has too few lists yet, so it is merged into the previous one.
        return boundaries

    def _select_window(self, interval_ms: float) -> str:
        """Returns the name of the shortest window that covers `interval_ms`, or else of the longest window."""
        covering_windows = (window for window, window_ms in self._window_lengths.items() if window_ms >= interval_ms)
        return next(covering_windows, list(self._window_lengths)[-1])

    def _collect_exposure_values(self, samples: list[_Sample], segment: _SegmentKey, window: str) -> dict[str, Array]:
        """Returns each exposure metric's value in each of `samples`. It is NaN where a sample lacks `segment`."""
        window_index = list(self._window_lengths).index(window)
        values = np.full((len(samples), len(EXPOSURE_METRICS)), np.nan)
        for sample_index, sample in enumerate(samples):
            if segment in sample.row_by_segment:
                values[sample_index] = sample.exposure[sample.row_by_segment[segment], window_index]
        return dict(zip((metric.name for metric in EXPOSURE_METRICS), values.T, strict=True))

    def _create_sample(self, report: Report | TimelineSample, earlier_samples: list[_Sample]) -> _Sample:
        segments = report.segments
        row_by_segment = {tuple(segment.labels.items()): row for row, segment in enumerate(segments)}
        if earlier_samples and earlier_samples[-1].row_by_segment == row_by_segment:
            row_by_segment = earlier_samples[-1].row_by_segment  # Sharing the dict saves memory.
        sums = [[(segment.lists, segment.lists), *segment.totals.values()] for segment in segments]
        exposure = [
            [
                [segment.rolling[window].get(metric.name, np.nan) for metric in EXPOSURE_METRICS]
                for window in self._window_lengths
            ]
            for segment in segments
        ]
        return _Sample(
            watermark=report.clock or 0,
            row_by_segment=row_by_segment,
            metric_names=tuple(segments[0].totals) if segments else (),
            sums=np.array(sums, float),
            exposure=np.array(exposure, np.float32),
            user_count=report.size.users,
        )


def select_interval_ms(duration_ms: int, max_point_count: int) -> int:
    """Returns the shortest standard interval that divides `duration_ms` into at most `max_point_count` points."""
    return next(interval_ms for interval_ms in _generate_intervals() if interval_ms * max_point_count >= duration_ms)


def _generate_intervals() -> Iterator[int]:
    """Yields the standard intervals in milliseconds: those under a day, and then 1, 2, 4, ... days without end."""
    yield from _SUBDAILY_INTERVALS_MS
    for exponent in count():
        yield DAY_MS << exponent


def _select_boundaries(samples: list[_Sample], range_ms: int | None, max_point_count: int) -> list[_Sample]:
    """Returns the first sample of each interval within the latest `range_ms`, and the last sample.

    The first of them is at or before the start of the range, if any sample is. A `range_ms` of None means all samples.
    """
    watermarks = np.array([sample.watermark for sample in samples])
    duration_ms = int(watermarks[-1] - watermarks[0])
    start_index = 0
    if range_ms:
        duration_ms = min(duration_ms, range_ms)
        start_index = max(int(watermarks.searchsorted(watermarks[-1] - range_ms, "right")) - 1, 0)
    interval_indices = watermarks // select_interval_ms(duration_ms, max_point_count)
    boundary_indices = np.flatnonzero(np.diff(interval_indices, prepend=interval_indices[0] - 1))
    boundary_indices = boundary_indices[boundary_indices.searchsorted(start_index, "right") - 1 :]
    return [samples[index] for index in dict.fromkeys([*boundary_indices.tolist(), len(samples) - 1])]


def _compute_increments(boundaries: list[_Sample], segments: list[_SegmentKey]) -> Array:
    """Returns the increase of the total sums of `segments` between boundaries, as [point, column, _SUM or _COUNT]."""
    totals = np.zeros((len(boundaries), len(segments), *boundaries[-1].sums.shape[1:]))
    for sample_index, sample in enumerate(boundaries):
        for segment_index, segment in enumerate(segments):
            if segment in sample.row_by_segment:
                totals[sample_index, segment_index] = sample.sums[sample.row_by_segment[segment]]
    # A count decreases if its segment was evicted and admitted again. Its sums have then restarted from zero.
    is_reset = (totals[1:, :, :, _COUNT] < totals[:-1, :, :, _COUNT])[..., None]
    increments: Array = np.where(is_reset, totals[1:], np.diff(totals, axis=0)).sum(axis=1)
    return increments
