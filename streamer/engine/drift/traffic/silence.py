"""The silence rule: a traffic group has no lists where earlier days clearly had them, while the site has other events.

A *missed minute* is one in which the site has events and the group has no list. A silence is measured in missed
minutes, and in the site's events during them. So a night, a closed shop and a stall of both streams measure 0, and a
holiday with few users measures no more than an ordinary day.

The rule assumes no distribution, because lists come in visits and batches. It compares a silent window with the
longest silence around the same time of each earlier day. The minutes of an earlier incident are skipped, so that one
outage does not hide the next.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.time_units import DAYS_PER_WEEK, MINUTES_PER_DAY
from streamer.engine.drift.traffic.counts import REFERENCE_DAYS, RING_MINUTES

# A window is tested whenever the silence has lasted a multiple of its length.
SILENCE_WINDOW_MINUTES = np.array([15, 20, 25, 30, 45, 60, 90, 120, 180, 240, 360, 480, 720])
MARGIN_MINUTES = 90  # An earlier day's range extends this far on each side, for opening hours that vary.
MIN_MISSED_MINUTES = 10
MIN_REFERENCE_ACTIVE_MINUTES = 3
SILENCE_FACTOR = 3
MIN_SUPPORTING_DAY_SHARE = 0.6  # The other days may be weekends, holidays or outages.


class _Silence(NamedTuple):
    missed_minute_count: int
    event_count: int


@kernel_helper
def find_unexpected_silence(group: Record, site: Record, excluded_days: Array, minute: int) -> int:
    """Returns the length of the shortest window that ends at `minute` and fires the rule, or 0 if none does."""
    silent_minutes = minute - group["silence_start_minute"]
    if not 0 < silent_minutes < RING_MINUTES:
        return 0
    for window_minutes in SILENCE_WINDOW_MINUTES:
        is_due = silent_minutes % window_minutes == 0
        if is_due and _is_silence_unexpected(group, site, excluded_days, minute - window_minutes, minute):
            return int(window_minutes)
    return 0


@kernel_helper
def _is_silence_unexpected(group: Record, site: Record, excluded_days: Array, start: int, end: int) -> bool:
    """Tests the silent window from minute `start` up to `end`. It must be far longer than the silences of

    - the same weekday, one or two weeks ago; or, if neither is known, the time just before the window; and
    - 60% of the known days.
    """
    silence = _measure_longest_silence(group, site, start, end)
    if silence.missed_minute_count < MIN_MISSED_MINUTES:
        return False

    known_count, supporting_count = _count_days(group, site, excluded_days, silence, start, end, DAYS_PER_WEEK)
    if known_count == 0:  # Traffic that does not begin may be the first weekend, so it must have stopped abruptly.
        preceding_start = start - (end - start)
        range_start = preceding_start - 2 * MARGIN_MINUTES
        supporting_count += _is_supported_by(group, site, silence, preceding_start, start, range_start, start)
    if supporting_count == 0:
        return False

    known_count, supporting_count = _count_days(group, site, excluded_days, silence, start, end, 1)
    return known_count > 0 and supporting_count >= MIN_SUPPORTING_DAY_SHARE * known_count


@kernel_helper
def _count_days(
    group: Record, site: Record, excluded_days: Array, silence: _Silence, start: int, end: int, step_days: int
) -> tuple[int, int]:
    """Goes back in steps of `step_days`. Returns how many days are known, and how many of them support the alert.

    A day on which the site had hardly any events in the window says nothing about the group, so it is not known.
    """
    known_count = 0
    supporting_count = 0
    for days_ago in range(step_days, REFERENCE_DAYS + 1, step_days):
        day_start = start - days_ago * MINUTES_PER_DAY
        day_end = end - days_ago * MINUTES_PER_DAY
        range_start = day_start - MARGIN_MINUTES
        is_usable = range_start >= group["history_start_minute"] and not _is_excluded(excluded_days, day_start)
        if is_usable and _is_active(group, site["event_counts"], day_start, day_end):
            known_count += 1
            range_end = day_end + MARGIN_MINUTES
            supporting_count += _is_supported_by(group, site, silence, day_start, day_end, range_start, range_end)
    return known_count, supporting_count


@kernel_helper
def _is_active(group: Record, counts: Array, start: int, end: int) -> bool:
    """Returns whether the ring buffer `counts` is nonzero in enough of the minutes from `start` up to `end`."""
    active_minute_count = 0
    for minute in range(start, end):
        slot = minute % RING_MINUTES
        active_minute_count += counts[slot] > 0 and not group["is_outage"][slot]
    return active_minute_count >= MIN_REFERENCE_ACTIVE_MINUTES


@kernel_helper
def _is_excluded(excluded_days: Array, minute: int) -> bool:
    is_excluded = False
    for day in excluded_days:
        is_excluded |= day == minute // MINUTES_PER_DAY
    return is_excluded


@kernel_helper
def _is_supported_by(
    group: Record, site: Record, silence: _Silence, start: int, end: int, range_start: int, range_end: int
) -> bool:
    """Returns whether the group had lists from `start` to `end`, and only far shorter silences in the range around it.

    silence's missed minutes ≥ 3 · (most missed minutes + 1)    and    silence's events ≥ 3 · most events
    """
    if not _is_active(group, group["list_counts"], start, end):
        return False
    longest = _measure_longest_silence(group, site, range_start, range_end)
    has_more_minutes = silence.missed_minute_count >= SILENCE_FACTOR * (longest.missed_minute_count + 1)
    return has_more_minutes and silence.event_count >= SILENCE_FACTOR * longest.event_count


@kernel_helper
def _measure_longest_silence(group: Record, site: Record, start: int, end: int) -> _Silence:
    """Returns the maximum of each measure over the group's silences from minute `start` up to `end`."""
    missed_minute_count = 0
    event_count = 0
    max_missed_minute_count = 0
    max_event_count = 0
    for minute in range(start, end):
        slot = minute % RING_MINUTES
        if group["list_counts"][slot]:
            missed_minute_count = 0
            event_count = 0
        elif site["event_counts"][slot] and not group["is_outage"][slot]:
            missed_minute_count += 1
            event_count += site["event_counts"][slot]
            max_missed_minute_count = max(max_missed_minute_count, missed_minute_count)
            max_event_count = max(max_event_count, event_count)
    return _Silence(max_missed_minute_count, max_event_count)
