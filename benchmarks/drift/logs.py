"""Interaction logs: public data sets and a synthetic news site. Timestamps are epoch seconds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

HOUR_SECONDS = 3600
DAY_SECONDS = 24 * HOUR_SECONDS
DAY_MINUTES = 24 * 60
FOUR_WEEKS_SECONDS = 28 * DAY_SECONDS

_HISTORY_SECONDS = 31 * DAY_SECONDS
_NEWS_DAY_COUNT = 45
_NEWS_CLICKS_PER_MINUTE = 9
_NEWS_CLICKS_PER_VISIT = 2.3
_NEWS_ARTICLES_PER_DAY = 80
_NEWS_SECTION_COUNT = 8


@dataclass(frozen=True)
class InteractionLog:
    """Interactions in timestamp order, and the training schedule of the recommenders that serve them."""

    timestamps: np.ndarray
    users: np.ndarray  # indices from 0
    items: np.ndarray  # indices from 0
    serving_start: int  # Earlier interactions only fill the history.
    retraining_offset_seconds: int  # the time of the nightly retraining, after midnight
    training_window_seconds: int
    trending_window_seconds: int

    def select(self, rows: np.ndarray) -> Self:
        """Returns the interactions at `rows`, a mask or an array of indices."""
        return replace(self, timestamps=self.timestamps[rows], users=self.users[rows], items=self.items[rows])

    def truncate(self, duration_seconds: int) -> Self:
        """Returns the interactions until `duration_seconds` after `serving_start`."""
        return self.select(self.timestamps < self.serving_start + duration_seconds)

    def get_last_retraining[Timestamp: (int, np.ndarray)](self, timestamp: Timestamp) -> Timestamp:
        """Returns the time of the last nightly retraining at or before `timestamp`."""
        offset = self.retraining_offset_seconds
        return (timestamp - offset) // DAY_SECONDS * DAY_SECONDS + offset


def _build_log(
    frame: pd.DataFrame,
    serving_start_date: str,
    retraining_hour: int,
    training_days: int = 28,
    trending_hours: int = 24,
    basket_spacing_seconds: int = 0,
) -> InteractionLog:
    """A shop logs all items of a basket with one timestamp. `basket_spacing_seconds` spreads them out, shuffled."""
    frame = frame.sample(frac=1, random_state=0)
    timestamps = frame.time + basket_spacing_seconds * frame.groupby(["user_id", "time"]).cumcount()
    serving_start = int(pd.Timestamp(serving_start_date).timestamp())
    frame = frame.assign(time=timestamps)[timestamps >= serving_start - _HISTORY_SECONDS]
    frame = frame.sort_values("time", kind="stable")
    return InteractionLog(
        timestamps=frame.time.to_numpy(),
        users=pd.factorize(frame.user_id)[0],
        items=pd.factorize(frame.item_id)[0],
        serving_start=serving_start,
        retraining_offset_seconds=retraining_hour * HOUR_SECONDS,
        training_window_seconds=training_days * DAY_SECONDS,
        trending_window_seconds=trending_hours * HOUR_SECONDS,
    )


def _read_parquet(path: Path) -> pd.DataFrame:
    frame = pd.read_parquet(path, columns=["user_id", "item_id", "timestamp"])
    return frame.assign(time=frame.timestamp.dt.as_unit("s").astype("int64"))


def _read_json_lines(path: Path) -> pd.DataFrame:
    frame = pd.read_json(path, lines=True, dtype=str, convert_dates=False)
    return frame.assign(time=frame.timestamp.astype("int64") // 1000)


def _simulate_news_clicks(seed: int) -> pd.DataFrame:
    """Simulates a news site.

    An article's click rate has a half-life of about six hours, a major story breaks about once a week, and 40% of the
    visits are by one-time readers.
    """
    rng = np.random.default_rng(seed)

    # Relative traffic per minute: three daily peaks, and less at weekends. The log starts on a Saturday.
    minutes = np.arange(_NEWS_DAY_COUNT * DAY_MINUTES)
    hour_of_day = minutes % DAY_MINUTES / 60
    traffic = 0.08 + np.sum([np.exp(-(((hour_of_day - peak_hour) / 2.5) ** 2)) for peak_hour in (8, 13, 20)], axis=0)
    traffic *= np.where(minutes // DAY_MINUTES % 7 < 2, 0.7, 1)

    article_count = _NEWS_DAY_COUNT * _NEWS_ARTICLES_PER_DAY
    publication_minutes = np.sort(rng.choice(minutes, article_count, p=traffic / traffic.sum())) - 60
    appeal = rng.lognormal(0, 1.3, article_count)
    half_life_minutes = rng.lognormal(np.log(360), 0.5, article_count)
    for major_story in rng.choice(article_count, _NEWS_DAY_COUNT // 7, replace=False):
        appeal[major_story] = rng.uniform(60, 300)
        story_age = minutes - publication_minutes[major_story]
        traffic *= 1 + (story_age > 0) * np.exp(-np.abs(story_age) / 90) * appeal[major_story] / 200

    visit_count = round(len(minutes) * _NEWS_CLICKS_PER_MINUTE / _NEWS_CLICKS_PER_VISIT)
    visit_starts = rng.choice(minutes, visit_count, p=traffic / traffic.sum()) * 60
    reader_activity = rng.lognormal(0, 1.4, 40_000)
    returning_readers = rng.choice(len(reader_activity), visit_count, p=reader_activity / reader_activity.sum())
    one_time_readers = len(reader_activity) + np.arange(visit_count)
    readers = np.where(rng.random(visit_count) < 0.4, one_time_readers, returning_readers)
    click_visits = np.arange(visit_count).repeat(rng.geometric(1 / _NEWS_CLICKS_PER_VISIT, visit_count))
    seconds_into_visit = pd.Series(rng.exponential(90, len(click_visits))).groupby(click_visits).cumsum()
    clicks = pd.DataFrame(
        {"time": visit_starts[click_visits] + seconds_into_visit.astype(int), "user_id": readers[click_visits]}
    )

    # In each 10-minute interval, readers choose among the latest 1,000 articles, and prefer those of one section.
    items = np.zeros(len(clicks), int)
    click_groups = clicks.groupby([clicks.time // 600, clicks.user_id % _NEWS_SECTION_COUNT]).indices
    for (interval_index, preferred_section), rows in click_groups.items():
        minute = interval_index * 10
        articles = np.arange(max(publication_minutes.searchsorted(minute), 1))[-1000:]
        age_minutes = np.maximum(minute - publication_minutes[articles], 0)
        decay = 0.5 ** (age_minutes / half_life_minutes[articles]) + 0.001
        weights = appeal[articles] * decay * np.where(articles % _NEWS_SECTION_COUNT == preferred_section, 6, 1)
        items[rows] = rng.choice(articles, len(rows), p=weights / weights.sum())
    return clicks.assign(item_id=items, time=clicks.time + int(pd.Timestamp("2026-01-03").timestamp()))


# Log name: a function of the data directory and the seed that loads the log. Only `news` depends on the seed.
LOG_LOADERS: dict[str, Callable[[Path, int], InteractionLog]] = {
    "groceries": lambda directory, _: _build_log(
        _read_parquet(directory / "groceries/purchases.parquet"),
        "2017-02-01",
        retraining_hour=9,
        basket_spacing_seconds=30,
    ),
    "baskets": lambda directory, _: _build_log(
        _read_parquet(directory / "groceries/purchases.parquet"), "2017-02-01", retraining_hour=9
    ),
    "retail": lambda directory, _: _build_log(
        _read_parquet(directory / "online-retail/visits.parquet"),
        "2011-09-05",
        retraining_hour=3,
        basket_spacing_seconds=30,
    ),
    "movies": lambda directory, _: _build_log(
        _read_json_lines(directory / "movietweetings/interactions.jsonl.gz"), "2013-04-01", retraining_hour=5
    ),
    "news": lambda _, seed: _build_log(
        _simulate_news_clicks(seed), "2026-01-10", retraining_hour=4, training_days=3, trending_hours=1
    ),
}
