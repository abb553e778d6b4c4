"""Prefix sums of a series' observations, which give the mean and variance of any recent span in constant time.

A *tick* is a minute in which the series had observations that count. Prefix sum k covers the first k ticks, so the sums
over a span are the difference of two prefix sums.

Invariants:
- `prefix_sums` holds two ring buffers. The fine one has the latest 64 prefix sums. The coarse one has every 16th, and
  the latest. A span that starts before the fine ring is therefore rounded to a multiple of 16 ticks.
- Only `find_retained_span` starts before `first_tick`. Raising `first_tick` to `tick_count` discards all observations.
"""

import math
from typing import NamedTuple

from streamer.columnar.columns import Record
from streamer.columnar.jit import jitable, kernel_helper
from streamer.engine.drift.observations import SUMS_DTYPE, add_sums

FINE_RING_SIZE = 64
COARSE_RING_SIZE = 96
COARSE_STEP_TICKS = 16
RETAINED_TICKS = (COARSE_RING_SIZE - 2) * COARSE_STEP_TICKS

_PREFIX_SUM = [
    ("sums", SUMS_DTYPE),
    ("end_minute", "f8"),  # when the last tick ended
    ("tick_count", "f8"),
    ("daily_factor_sum", "f8"),  # Σ count · factor of the daily pattern
    ("combined_seasonal_factor_sum", "f8"),  # Σ count · factor of the daily and the weekly pattern together
    ("squared_difference_sum", "f8"),  # the numerator of `Span.variance`
]
PREFIX_SUM_FIELDS = [
    ("prefix_sums", _PREFIX_SUM, FINE_RING_SIZE + COARSE_RING_SIZE),
    ("first_tick", "i8"),
    ("tick_count", "i8"),
    ("last_tick_minute", "i8"),  # when the latest tick ended
]


class Span(NamedTuple):
    """Statistics of the observations in consecutive ticks. Those of an empty span are NaN.

    `variance` estimates the variance of one observation from successive differences (von Neumann's estimator), so a
    slow trend does not inflate it. With mean mᵢ and count nᵢ in tick i, it is the average over the span's ticks of

        (mᵢ − mᵢ₋₁)² / (1/nᵢ + 1/nᵢ₋₁)
    """

    start_tick: int  # the number of ticks before the span
    start_minute: float  # when the tick before the span ended
    duration_minutes: float
    observation_count: float
    mean: float
    daily_factor: float  # the mean factor of the daily pattern
    combined_seasonal_factor: float  # the mean factor of the daily and the weekly pattern together
    variance: float


@jitable
def get_prefix_sum(series: Record, tick: int) -> Record:
    """Returns the sums over the first `tick` ticks. If those are no longer kept, it returns the next coarse sums."""
    coarse_step_start = tick - tick % COARSE_STEP_TICKS
    if series["tick_count"] - coarse_step_start < FINE_RING_SIZE:
        return series["prefix_sums"][tick % FINE_RING_SIZE]
    return series["prefix_sums"][_get_coarse_index(tick)]


@jitable
def _get_coarse_index(tick: int) -> int:
    """Returns the index in `prefix_sums` of the first multiple of COARSE_STEP_TICKS that is at least `tick`."""
    coarse_step = (tick + COARSE_STEP_TICKS - 1) // COARSE_STEP_TICKS
    return FINE_RING_SIZE + coarse_step % COARSE_RING_SIZE


@kernel_helper
def append_tick(
    series: Record, sums: Record, end_minute: int, daily_factor: float, combined_seasonal_factor: float
) -> None:
    """Appends a tick with the weighted `sums` of the minute that ends at `end_minute`."""
    prefix_sums = series["prefix_sums"]
    previous_tick = series["tick_count"]
    tick = previous_tick + 1
    count = sums["count"]

    prefix_sums[tick % FINE_RING_SIZE] = prefix_sums[previous_tick % FINE_RING_SIZE]
    prefix_sum = prefix_sums[tick % FINE_RING_SIZE]
    add_sums(prefix_sum["sums"], sums, 1.0)
    prefix_sum["end_minute"] = end_minute
    prefix_sum["tick_count"] = tick
    prefix_sum["daily_factor_sum"] += count * daily_factor
    prefix_sum["combined_seasonal_factor_sum"] += count * combined_seasonal_factor
    if previous_tick > series["first_tick"]:
        previous = summarize_span(series, previous_tick - 1, previous_tick)
        difference = sums["value_sum"] / count - previous.mean
        prefix_sum["squared_difference_sum"] += difference**2 / (1 / count + 1 / previous.observation_count)

    # Each tick overwrites its coarse entry, so the last tick of a coarse step is the one that stays.
    prefix_sums[_get_coarse_index(tick)] = prefix_sum
    series["tick_count"] = tick
    series["last_tick_minute"] = end_minute


@jitable
def summarize_span(series: Record, start_tick: int, end_tick: int) -> Span:
    """Returns the statistics of the ticks after `start_tick`, up to and including `end_tick`."""
    start = get_prefix_sum(series, start_tick)
    end = get_prefix_sum(series, end_tick)
    count = end["sums"]["count"] - start["sums"]["count"]
    tick_count = end["tick_count"] - start["tick_count"]
    return Span(
        start_tick=start_tick,
        start_minute=start["end_minute"],
        duration_minutes=end["end_minute"] - start["end_minute"],
        observation_count=count,
        mean=(end["sums"]["value_sum"] - start["sums"]["value_sum"]) / count,
        daily_factor=(end["daily_factor_sum"] - start["daily_factor_sum"]) / count,
        combined_seasonal_factor=(end["combined_seasonal_factor_sum"] - start["combined_seasonal_factor_sum"]) / count,
        variance=(end["squared_difference_sum"] - start["squared_difference_sum"]) / tick_count,
    )


@jitable
def find_span(series: Record, end_tick: int, min_count: float, min_minutes: float) -> Span:
    """Returns the shortest span that ends at `end_tick` and has `min_count` observations and `min_minutes`.

    If there is none, it returns the longest span that is kept.
    """
    return _search_span(series, series["first_tick"], end_tick, min_count, min_minutes)


@jitable
def find_retained_span(series: Record, min_count: float, min_minutes: float) -> Span:
    """Like `find_span` for the latest ticks, but includes discarded observations that are still in the rings."""
    return _search_span(series, 0, series["tick_count"], min_count, min_minutes)


@jitable
def _search_span(series: Record, first_tick: int, end_tick: int, min_count: float, min_minutes: float) -> Span:
    """Finds the start of the span by binary search, from `first_tick` on."""
    end = get_prefix_sum(series, end_tick)
    low = max(first_tick, series["tick_count"] - RETAINED_TICKS)
    high = end_tick
    while low < high:
        middle = (low + high + 1) >> 1
        start = get_prefix_sum(series, middle)
        count = end["sums"]["count"] - start["sums"]["count"]
        duration_minutes = end["end_minute"] - start["end_minute"]
        if count >= min_count and duration_minutes >= min_minutes:
            low = middle
        else:
            high = middle - 1
    return summarize_span(series, low, end_tick)


@jitable
def summarize_history(series: Record) -> Span:
    """Returns the statistics of all observations that are kept."""
    return find_span(series, series["tick_count"], math.inf, 0)


@jitable
def summarize_since(series: Record, start_minute: int) -> Span:
    """Returns the statistics of the observations from `start_minute` on."""
    return find_span(series, series["tick_count"], 0, series["last_tick_minute"] - start_minute)
