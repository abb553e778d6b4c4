"""Weights the observations of a minute, so that a change in who visits does not look like a change in the model."""

from streamer.columnar.columns import Record
from streamer.columnar.jit import kernel_helper
from streamer.engine.drift.observations import WEIGHTED_TOTAL_INDEX, add_sums
from streamer.engine.drift.sampling import COLD_USER, FOLLOW_UP, WARM_USER

MOVING_AVERAGE_MINUTES = 60
SAME_USERS_MAX_VISITS = 3  # `user_checksum` identifies the users of a minute that has at most this many visits.
SAME_USERS_MAX_MINUTES = 2  # The same users count in at most this many consecutive minutes with visits.
COLD_USER_SURGE_FACTOR = 2
COLD_USER_SURGE_MARGIN = 3
FOLLOW_UP_TO_VISIT_MAX_RATIO = 3  # within one minute

WEIGHTING_FIELDS = [
    ("previous_user_checksum", "f8"),
    ("same_users_streak", "f8"),  # consecutive minutes with visits whose users were those of the minute before
    ("averaged_minute_count", "f8"),  # the sample size of the moving averages, up to MOVING_AVERAGE_MINUTES
    ("mean_visit_count", "f8"),  # a moving average over minutes with visits, after weighting
    ("mean_cold_visit_count", "f8"),  # likewise
    ("mean_interaction_gap_seconds", "f8"),  # population only: a moving average over minutes that are not stalled
]


@kernel_helper
def finalize_minute(series: Record) -> bool:
    """Writes the minute's weighted sums to the entry WEIGHTED_TOTAL_INDEX. Returns whether any observation counts.

    A warm user's visit has weight 1. Cold users' visits and follow-ups are each scaled down to a capped count.
    """
    accumulator = series["minute_accumulator"]
    warm_count = accumulator[WARM_USER]["count"]
    cold_count = accumulator[COLD_USER]["count"]
    _update_same_users_streak(series, warm_count + cold_count)
    if series["same_users_streak"] >= SAME_USERS_MAX_MINUTES:
        return False

    capped_cold_count = _cap_cold_user_surge(series, warm_count, cold_count)
    visit_count = warm_count + capped_cold_count
    capped_follow_up_count = min(accumulator[FOLLOW_UP]["count"], FOLLOW_UP_TO_VISIT_MAX_RATIO * visit_count)
    for kind, count in ((WARM_USER, warm_count), (COLD_USER, capped_cold_count), (FOLLOW_UP, capped_follow_up_count)):
        weight = count / max(accumulator[kind]["count"], 1)
        add_sums(accumulator[WEIGHTED_TOTAL_INDEX], accumulator[kind], weight)

    sample_size = increment_sample_size(series)
    series["mean_visit_count"] += (visit_count - series["mean_visit_count"]) / sample_size
    series["mean_cold_visit_count"] += (capped_cold_count - series["mean_cold_visit_count"]) / sample_size
    return bool(visit_count > 0)


@kernel_helper
def increment_sample_size(series: Record) -> float:
    """Counts one more minute, and returns n for the update `mean += (x − mean) / n`.

    That is the plain mean of the first 60 minutes, and then an exponential moving average with weight 1/60.
    """
    series["averaged_minute_count"] = min(series["averaged_minute_count"] + 1, MOVING_AVERAGE_MINUTES)
    return float(series["averaged_minute_count"])


@kernel_helper
def _update_same_users_streak(series: Record, visit_count: float) -> None:
    """The streak keeps a user who is alone on the site all night from filling a window."""
    has_same_users = series["user_checksum"] == series["previous_user_checksum"]
    if has_same_users and visit_count <= SAME_USERS_MAX_VISITS:
        series["same_users_streak"] += 1
    else:
        series["same_users_streak"] = 0
    series["previous_user_checksum"] = series["user_checksum"]


@kernel_helper
def _cap_cold_user_surge(series: Record, warm_count: float, cold_count: float) -> float:
    """Returns how many of the minute's `cold_count` visits by cold users count.

    A surge, as after a marketing e-mail, is a count above twice its moving average plus 3. It is capped at

        max(mean cold count, warm_count · mean cold count / mean warm count, mean visit count − warm_count)

    The last term lets cold users count in full where they replace warm ones, as when user ids no longer match.
    """
    mean_cold_count = series["mean_cold_visit_count"]
    has_average = series["averaged_minute_count"] >= MOVING_AVERAGE_MINUTES
    is_surge = has_average and cold_count > COLD_USER_SURGE_FACTOR * mean_cold_count + COLD_USER_SURGE_MARGIN
    if not is_surge:
        return cold_count
    mean_warm_count = max(series["mean_visit_count"] - mean_cold_count, 1e-9)
    proportional_count = warm_count * mean_cold_count / mean_warm_count
    missing_warm_count = series["mean_visit_count"] - warm_count
    return float(min(cold_count, max(mean_cold_count, proportional_count, missing_warm_count)))
