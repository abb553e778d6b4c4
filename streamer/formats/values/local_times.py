"""Converts local times, which were logged without a zone, to epoch milliseconds.

A parser reads a local time as if it were UTC, and adds LOCAL_TIME_TAG. One int64 array can therefore contain both local
and zoned times, and the zone is applied once per column.
"""

import functools
from datetime import UTC, datetime, timedelta, tzinfo

import numpy as np

from streamer.columnar.columns import Array
from streamer.settings.values import DAY_MS, MINUTE_MS

LOCAL_TIME_TAG = 2**56
MAX_ZONED_TIMESTAMP = LOCAL_TIME_TAG // 2  # Every greater value is a tagged local time.

_EPOCH = datetime(1970, 1, 1)
_MILLISECOND = timedelta(milliseconds=1)
_MAX_EPOCH_DAY = 50_000  # In 2106. Later times are rejected, so their UTC offset does not matter.


def convert_local_times(local_times: Array, zone: tzinfo, record_timestamps: Array | None) -> Array:
    """Converts untagged `local_times` in `zone` to epoch milliseconds.

    At a transition, such as the start or end of daylight saving time, a repeated or skipped time has two possible UTC
    offsets. The offset from before the transition applies, unless the row's Kafka record timestamp is near the result
    of the other one: closer to it than half the difference between the offsets.
    """
    if zone is UTC or not len(local_times):
        return local_times
    days = np.clip(local_times // DAY_MS, 0, _MAX_EPOCH_DAY)
    first_day = int(days.min())
    daily_offsets = np.zeros(int(days.max()) - first_day + 1, np.int64)
    transition_days = []
    distinct_days = first_day + np.flatnonzero(np.bincount(days - first_day))
    for day in distinct_days.tolist():
        start_offset, end_offset = _compute_day_boundary_offsets(zone, day)
        daily_offsets[day - first_day] = start_offset
        if end_offset != start_offset:
            transition_days.append(day)
    timestamps: Array = local_times - daily_offsets[days - first_day]
    for day in transition_days:
        rows = np.flatnonzero(days == day)
        minutes_of_day = local_times[rows] % DAY_MS // MINUTE_MS
        preferred, alternative = local_times[rows] - _compute_minute_offsets(zone, day)[:, minutes_of_day]
        if record_timestamps is not None:
            is_alternative_near = 2 * abs(record_timestamps[rows] - alternative) < abs(preferred - alternative)
            preferred = np.where(is_alternative_near, alternative, preferred)
        timestamps[rows] = preferred
    return timestamps


def _compute_utc_offset_ms(zone: tzinfo, local_time: int, fold: int) -> int:
    """`fold` is as in `datetime`: 0 selects the offset from before a transition, and 1 the offset from after it."""
    offset = zone.utcoffset((_EPOCH + local_time * _MILLISECOND).replace(fold=fold))
    return (offset or timedelta()) // _MILLISECOND


@functools.lru_cache(_MAX_EPOCH_DAY)
def _compute_day_boundary_offsets(zone: tzinfo, day: int) -> tuple[int, int]:
    """Returns the UTC offsets, in milliseconds, at the start and the end of the local `day`, counted from 1970."""
    start_offset = _compute_utc_offset_ms(zone, day * DAY_MS, fold=0)
    end_offset = _compute_utc_offset_ms(zone, (day + 1) * DAY_MS - 1, fold=1)
    return start_offset, end_offset


@functools.lru_cache(512)
def _compute_minute_offsets(zone: tzinfo, day: int) -> Array:
    """Returns the UTC offsets of the local `day`, in milliseconds, indexed by fold and by minute of the day."""
    minute_starts = range(day * DAY_MS, (day + 1) * DAY_MS, MINUTE_MS)
    return np.array([[_compute_utc_offset_ms(zone, start, fold) for start in minute_starts] for fold in (0, 1)])
