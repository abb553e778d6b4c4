"""The points of a verdict's plot: one per minute for the last two hours, and fewer further back.

The functions take any record that has the fields of TRACE_FIELDS.
"""

import numpy as np

from streamer.columnar.columns import Record
from streamer.columnar.jit import jitable
from streamer.model.drift import Trace
from streamer.settings.values import MINUTE_MS

# Three ring buffers lie end to end. They cover two hours, two days and thirty days, with one point per interval.
_RING_INTERVAL_MINUTES = np.array([1, 30, 120])
_RING_SIZES = np.array([120, 96, 360])
_POINT_COUNT = int(_RING_SIZES.sum())
_RETENTION_MINUTES = int(_RING_INTERVAL_MINUTES[-1] * _RING_SIZES[-1])

_POINT_COLUMN_COUNT = 4
_VALUE, _EXPECTED, _LOW, _HIGH = range(_POINT_COLUMN_COUNT)
TRACE_FIELDS = [
    ("plot_minutes", "i4", _POINT_COUNT),  # the time of each point; 0 for an unused entry
    ("plot", "f4", (_POINT_COUNT, _POINT_COLUMN_COUNT)),
]


@jitable
def add_trace_point(record: Record, minute: int, point: tuple[float, float, float, float]) -> None:
    """Adds `point`, which is (value, expected, low, high), for the minute that ends at `minute`.

    Each interval keeps the point that is furthest outside its band, or its last point if none is outside.
    """
    value, expected, low, high = point
    excess = max(low - value, value - high)
    ring_offset = 0
    for ring_index in range(len(_RING_SIZES)):
        interval_minutes = _RING_INTERVAL_MINUTES[ring_index]
        interval = (minute - 1) // interval_minutes
        row = ring_offset + interval % _RING_SIZES[ring_index]
        stored = record["plot"][row]
        stored_interval = (record["plot_minutes"][row] - 1) // interval_minutes
        stored_excess = max(stored[_LOW] - stored[_VALUE], stored[_VALUE] - stored[_HIGH])
        keeps_stored_point = stored_interval == interval and stored_excess > 0 and stored_excess > excess
        if not keeps_stored_point:
            record["plot_minutes"][row] = minute
            stored[_VALUE] = value
            stored[_EXPECTED] = expected
            stored[_LOW] = low
            stored[_HIGH] = high
        ring_offset += _RING_SIZES[ring_index]


def build_trace(record: Record, minute: int) -> Trace:
    """Returns the points of the thirty days before `minute`, oldest first."""
    point_minutes, rows = np.unique(record["plot_minutes"], return_index=True)
    is_retained = point_minutes > max(minute - _RETENTION_MINUTES, 0)
    timestamps = point_minutes[is_retained].astype(np.int64) * MINUTE_MS
    columns = record["plot"][rows[is_retained]].T.astype(float, order="C")
    columns[~np.isfinite(columns)] = np.nan
    return Trace(timestamps, columns[_VALUE], columns[_EXPECTED], columns[_LOW], columns[_HIGH])
