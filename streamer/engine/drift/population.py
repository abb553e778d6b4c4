"""The population series, whose value is the number of users. It observes every sampled list of every segment.

It detects two conditions that move all metrics although no model has changed: a jump in the number of users, such as a
crawler causes, and a stall of the interaction stream.
"""

import math

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.observations import WEIGHTED_TOTAL_INDEX
from streamer.engine.drift.sampling import WARM_USER
from streamer.engine.drift.series import STATE_NORMAL, STATE_WARNING_FALL
from streamer.engine.drift.weighting import increment_sample_size
from streamer.engine.drift.windows import SHORTEST_WINDOW, summarize_window

OBSERVATIONS_PER_MINUTE = 4  # a fixed weight, so that the population's windows go by time
STALL_MIN_GAP_SECONDS = 120
STALL_GAP_FACTOR = 20
MAX_STABLE_NORMALIZED_DEVIATION = 0.4


@kernel_helper
def finalize_population_minute(population: Record, end_minute: int) -> None:
    """Writes the minute's geometric mean of the number of users to WEIGHTED_TOTAL_INDEX, and checks for a stall."""
    sums = population["minute_accumulator"][WARM_USER]
    user_count = math.exp(sums["value_sum"] / sums["count"])
    total = population["minute_accumulator"][WEIGHTED_TOTAL_INDEX]
    total["count"] = OBSERVATIONS_PER_MINUTE
    total["value_sum"] = OBSERVATIONS_PER_MINUTE * user_count
    _detect_stall(population, population["interaction_gap_seconds_sum"] / sums["count"], end_minute)


@kernel_helper
def _detect_stall(population: Record, interaction_gap_seconds: float, end_minute: int) -> None:
    """`interaction_gap_seconds` is the mean time from the latest interaction to each list of the minute. A stall is

    interaction_gap_seconds ≥ max(120, 20 · its moving average)
    """
    stall_seconds = math.inf
    if population["averaged_minute_count"]:
        stall_seconds = max(STALL_MIN_GAP_SECONDS, STALL_GAP_FACTOR * population["mean_interaction_gap_seconds"])
    if interaction_gap_seconds >= stall_seconds:
        population["last_stall_minute"] = end_minute
    else:
        sample_size = increment_sample_size(population)
        difference = interaction_gap_seconds - population["mean_interaction_gap_seconds"]
        population["mean_interaction_gap_seconds"] += difference / sample_size


@kernel_helper
def is_population_shifting(population: Record) -> bool:
    """Returns whether the number of users has an incident, or is on its way to one. That suppresses other warnings."""
    is_deviating = population["normalized_deviation"] > MAX_STABLE_NORMALIZED_DEVIATION
    return bool(population["state"] != STATE_NORMAL or is_deviating)


@kernel_helper
def estimate_surprisal_loss(population: Record) -> float:
    """Returns the nats by which an open fall in the number of users lowers a surprisal, such as novelty.

    loss = ln(expected users / current users)
    """
    if population["state"] != STATE_WARNING_FALL:
        return 0.0
    return math.log(population["expected"] / summarize_window(population, SHORTEST_WINDOW).mean)
