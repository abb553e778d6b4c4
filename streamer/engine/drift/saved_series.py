"""Converts the series table to the arrays of a snapshot, and back.

A snapshot has one plain array for each field. The keys and shapes below are part of the snapshot format. A field that
is not listed is saved under its own name, and a field that a snapshot lacks is restored as 0.
"""

import numpy as np

from streamer.columnar.columns import Array
from streamer.engine.drift.series import SERIES_DTYPE
from streamer.engine.drift.windows import WINDOW_COUNT

_KEY_BY_FIELD = {
    "minute_accumulator": "ballot",
    "user_checksum": "voters",
    "interaction_gap_seconds_sum": "silence",
    "previous_list_items": "last_list",
    "previous_list_length": "last_length",
    "previous_user_checksum": "last_voters",
    "same_users_streak": "repeats",
    "averaged_minute_count": "minutes",
    "mean_visit_count": "usual_votes",
    "mean_cold_visit_count": "usual_strangers",
    "mean_interaction_gap_seconds": "usual_silence",
    "prefix_sums": "marks",
    "tick_count": "ticks",
    "last_tick_minute": "latest",
    "first_minute": "born",
    "first_week_end_minute": "rough_until",
    "day_start_minute": "day_start",
    "completed_day_count": "days",
    "day_statistics": "worst",
    "day_status": "paged",
    "learned_thresholds": "limits",
    "hourly_sums": "hours",
    "daily_factors": "daily",
    "weekly_factors": "weekly",
    "baseline_level": "base",
    "weekly_baseline_level": "weekly_base",
    "prior_low_level": "given_low",
    "prior_high_level": "given_high",
    "new_model_tolerance": "allowance",
    "window_reset_minute": "restarted",
    "baseline_reset_minute": "rebased",
    "value_start_minute": "since",
    "band_width_below": "below",
    "band_width_above": "above",
    "normalized_deviation": "strain",
    "traffic_expiry_minute": "heard_until",
    "verdict_expiry_minute": "judged_until",
    "observed_minute_count": "heard",
    "evaluated_minute_count": "judged",
    "population_minute_count_at_last_observation": "site_heard",
    "is_stalled": "stalled",
    "last_stall_minute": "stalled_at",
    "pending_event": "event",
    "state_start_minute": "began",
    "onset_minute": "onset",
    "reference_start_minute": "before_since",
    "last_shift_minute": "signalled",
    "next_review_minute": "look_at",
    "pre_incident_level": "level",
    "absolute_shift": "depth",
    "initial_absolute_shift": "first_depth",
    "is_below_floor": "floored",
    "bound_crossing_minute": "crossed",
    "acceptance_minute": "accepted",
    "before_acceptance": "undo",
}
_FIELD_BY_KEY = {key: field for field, key in _KEY_BY_FIELD.items()}

# A nested record is saved as extra axes of plain numbers, in the order of its fields.
_SAVED_DTYPE_BY_FIELD = {
    "minute_accumulator": np.dtype(("f8", 4)),
    "prefix_sums": np.dtype(("f8", 9)),
    "day_statistics": np.dtype(("f4", (3, WINDOW_COUNT))),
    "learned_thresholds": np.dtype(("f8", (2, WINDOW_COUNT))),
    "hourly_sums": np.dtype(("f4", 5)),
    "before_acceptance": np.dtype(("f8", 5)),
}
_SAVED_FIELDS = [field for field in SERIES_DTYPE.names or () if field != "thresholds"]  # Thresholds follow settings.


def to_saved_arrays(table: Array, rows: list[int]) -> dict[str, Array]:
    """Returns a copy of the given `rows` of `table`, by snapshot key."""
    return {_KEY_BY_FIELD.get(field, field): _view_as_saved(table, field)[rows] for field in _SAVED_FIELDS}


def from_saved_arrays(arrays: dict[str, Array], series_count: int) -> Array:
    """Returns a series table. The caller must fill in its `thresholds`."""
    table = np.zeros(series_count, SERIES_DTYPE)
    for key, values in arrays.items():
        _view_as_saved(table, _FIELD_BY_KEY.get(key, key))[:] = values
    return table


def _view_as_saved(table: Array, field: str) -> Array:
    column = table[field]
    return column.view(_SAVED_DTYPE_BY_FIELD.get(field, column.dtype))
