"""The parameters of normal traffic, with no incident."""

from dataclasses import dataclass

import numpy as np

from streamer.columnar.columns import Array
from streamer.settings.values import DAY_MS, HOUR_MS


@dataclass(frozen=True)
class Recommender:
    name: str
    log_rank_mean: float  # The mean of ln(popularity rank) over the items that it serves.
    log_rank_std: float  # The standard deviation of ln(popularity rank) within a list.
    personal_share: float  # The share of items that match the user's taste.


MODELS = (
    Recommender("trending", 3.6, 0.7, 0.2),
    Recommender("als", 4.8, 0.9, 0.9),
    Recommender("explorer", 5.8, 1, 0.4),
)


@dataclass(frozen=True, kw_only=True)
class TrafficProfile:
    lists_per_minute: float = 45  # The mean on a weekday, for all segments together.
    models: tuple[Recommender, ...] = MODELS  # Each user is always served by the same model.
    surfaces: tuple[str, ...] = ("home",)
    user_count: int = 60_000  # The number of returning users.
    user_skew: float = 1.2  # The standard deviation of ln(how often a user visits).
    user_novelty_std: float = 0.06  # How much the novelty of lists differs between users.
    visitor_share: float = 0.15  # The share of sessions by a visitor who never returns.
    lists_per_session: float = 3  # The mean number of lists in a session.
    item_count: int = 5000
    taste_count: int = 12
    list_length: int = 10
    click_rate: float = 0.07  # The probability that a listed item is clicked.
    utc_offset_hours: float = 0
    daily_traffic_amplitude: float = (
        0.5  # Evening traffic is above the mean by this share, and morning traffic below it.
    )
    daily_novelty_range: float = 0.2  # The day's highest novelty minus its lowest, as a share of the mean.
    weekend_traffic: float = 1.25
    weekend_novelty: float = 1.06
    slow_variation_std: float = (
        0.005  # The standard deviation of slow changes in novelty that have no daily or weekly pattern.
    )

    def compute_traffic_factor(self, time: Array) -> Array:
        daily = 1 + self.daily_traffic_amplitude * np.cos(self._compute_daily_phase(time, peak_hour=18))
        return np.asarray(daily * np.where(self._is_weekend(time), self.weekend_traffic, 1))

    def compute_novelty_factor(self, time: Array) -> Array:
        daily = 1 + self.daily_novelty_range / 2 * np.cos(self._compute_daily_phase(time, peak_hour=23))
        return np.asarray(daily * np.where(self._is_weekend(time), self.weekend_novelty, 1))

    def _to_local_time(self, time: Array) -> Array:
        return time + round(self.utc_offset_hours * HOUR_MS)

    def _compute_daily_phase(self, time: Array, peak_hour: int) -> Array:
        return np.asarray((self._to_local_time(time) - peak_hour * HOUR_MS) % DAY_MS * (2 * np.pi / DAY_MS))

    def _is_weekend(self, time: Array) -> Array:
        return np.asarray((self._to_local_time(time) // DAY_MS + 3) % 7 >= 5)  # 1970-01-01 was a Thursday.
