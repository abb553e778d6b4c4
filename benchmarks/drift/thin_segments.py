"""python -m benchmarks.drift.thin_segments DATA_DIRECTORY [--seed N ...] [--log NAME ...]

Each of 40 segments serves a random sample of a log's users, at 0.2 lists per minute. In the fourth week, at the time
of one of its requests, it falls back to the bestsellers. The model is `related` for an odd seed and `personal` for an
even one.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.drift.logs import DAY_SECONDS, FOUR_WEEKS_SECONDS, HOUR_SECONDS, LOG_LOADERS, InteractionLog
from benchmarks.drift.recommenders import generate_top_items, recommend_bestsellers, select_recommender, serve_lists
from benchmarks.drift.replay import replay_log
from benchmarks.drift.step_test import compute_visit_start_mask
from benchmarks.markdown import print_row
from streamer.model.drift import CRITICAL_SEVERITY

SEGMENT_COUNT = 40
LISTS_PER_MINUTE = 0.2
START_DAY_INDICES = range(20, 27)
DEADLINE_SECONDS = 3 * HOUR_SECONDS
VISIT_THRESHOLD = 3  # Segments with more visits before the deadline are also reported separately.


class SegmentResult(NamedTuple):
    delay_seconds: float  # until the first critical alert; infinite if there is none
    visit_count: int  # from the start of the incident to the deadline
    healthy_seconds: int
    false_critical_count: int
    false_alert_count: int


def measure_segments(log: InteractionLog, seed: int) -> Iterator[SegmentResult]:
    rng = np.random.default_rng(seed)
    log = log.truncate(FOUR_WEEKS_SECONDS)
    healthy = serve_lists(log, select_recommender(seed), rng)
    bestsellers = generate_top_items(log, recommend_bestsellers)
    user_share = LISTS_PER_MINUTE * np.ptp(healthy.timestamps) / 60 / len(healthy.timestamps)
    is_possible_start = np.isin((healthy.timestamps - log.serving_start) // DAY_SECONDS, START_DAY_INDICES)
    lists_by_segment = {}
    starts = []
    for segment_index in range(SEGMENT_COUNT):
        is_in_segment = rng.random(log.users.max() + 1)[healthy.users] < user_share
        start = rng.choice(healthy.timestamps[is_in_segment & is_possible_start])
        faulty = healthy.replace_items(healthy.timestamps >= start, bestsellers)
        lists_by_segment["ranker", f"surface {segment_index}"] = faulty.select(is_in_segment)
        starts.append(start)

    all_alerts, _ = replay_log(log, lists_by_segment)
    for ((model, surface), lists), start in zip(lists_by_segment.items(), starts, strict=True):
        alerts = all_alerts[(all_alerts.model == model) & (all_alerts.surface == surface)]
        critical_delays = alerts.time[alerts.severity == CRITICAL_SEVERITY].to_numpy(float) - start
        visit_starts = lists.timestamps[compute_visit_start_mask(lists)]
        yield SegmentResult(
            delay_seconds=critical_delays[critical_delays > 0].min(initial=np.inf),
            visit_count=((visit_starts >= start) & (visit_starts < start + DEADLINE_SECONDS)).sum(),
            healthy_seconds=start - log.serving_start,
            false_critical_count=(critical_delays <= 0).sum(),
            false_alert_count=(alerts.time <= start).sum(),
        )


def format_detection_rate(delay_seconds: np.ndarray) -> str:
    return f"{np.mean(delay_seconds <= DEADLINE_SECONDS):.0%} of {len(delay_seconds)}"


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", "seeds", multiple=True, default=[1, 2, 3, 4], type=int)
@click.option("--log", "log_names", multiple=True, default=["news", "groceries"], type=click.Choice(LOG_LOADERS))
def main(data_directory: Path, seeds: tuple[int, ...], log_names: tuple[str, ...]) -> None:
    print_row(
        "Log",
        "Critical within 3 hours",
        "Of those with over 3 visits",
        "Median delay",
        "False critical alerts",
        "All false alerts",
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name in log_names:
        results = [
            result for seed in seeds for result in measure_segments(LOG_LOADERS[name](data_directory, seed), seed)
        ]
        delay_seconds, visit_counts, healthy_seconds, false_critical_counts, false_alert_counts = np.transpose(results)
        period_count = healthy_seconds.sum() / FOUR_WEEKS_SECONDS
        print_row(
            name,
            format_detection_rate(delay_seconds),
            format_detection_rate(delay_seconds[visit_counts > VISIT_THRESHOLD]),
            f"{np.median(delay_seconds) / 60:.0f} min",
            f"{false_critical_counts.sum() / period_count:.2f}",
            f"{false_alert_counts.sum() / period_count:.2f}",
        )


if __name__ == "__main__":
    main()
