"""python -m benchmarks.drift.ordinary_falls DATA_DIRECTORY [--seed N] [--log NAME ...]

Counts the critical alerts for three kinds of falls in novelty that must not be critical: the recovery from unknown item
ids, a fall on every weekend, and chance runs of a fallback list. Only the first list of each visit is replayed, because
drift detection samples no other for novelty and personalization.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.drift.logs import DAY_SECONDS, FOUR_WEEKS_SECONDS, HOUR_SECONDS, LOG_LOADERS, InteractionLog
from benchmarks.drift.recommenders import (
    LIST_LENGTH,
    ServedLists,
    generate_top_items,
    recommend_bestsellers,
    select_recommender,
    serve_lists,
)
from benchmarks.drift.replay import replay_log
from benchmarks.drift.step_test import compute_visit_start_mask
from benchmarks.markdown import print_row
from streamer.model.drift import CRITICAL_SEVERITY

SEGMENTS_PER_SCENARIO = 6
UNKNOWN_ITEM_SHARE = 0.15
UNKNOWN_ITEM_SECONDS = 6 * HOUR_SECONDS
UNKNOWN_ITEM_PERIOD_SECONDS = 8 * DAY_SECONDS
WEEKEND_LEARNING_SECONDS = 15 * DAY_SECONDS
FALLBACK_USER_SHARE = 0.02
FIXED_LIST_POOL_SIZE = 2000
MODEL = "ranker"


class Scenario(NamedTuple):
    name: str
    segment_lists: list[ServedLists]
    learning_seconds: int = 0  # Alerts in this time from the first list on are not counted.


def inject_unknown_items(log: InteractionLog, lists: ServedLists, rng: np.random.Generator) -> ServedLists:
    """Makes a share of the item ids unknown for six hours, once in each period, from the time of a random request."""
    period_indices = (lists.timestamps - log.serving_start) // UNKNOWN_ITEM_PERIOD_SECONDS
    is_broken = np.zeros(len(lists.timestamps), bool)
    for period_index in np.unique(period_indices):
        start = rng.choice(lists.timestamps[period_indices == period_index])
        is_broken |= (lists.timestamps >= start) & (lists.timestamps < start + UNKNOWN_ITEM_SECONDS)
    is_unknown = rng.random(lists.items.shape) < UNKNOWN_ITEM_SHARE
    return lists.replace_items(is_broken, lists.items + is_unknown * (log.items.max() + 1))


def inject_weekend_fall(lists: ServedLists, bestsellers: np.ndarray, rng: np.random.Generator) -> ServedLists:
    """Serves the bestsellers for 48 hours from a random time in each Saturday's first eight hours in UTC."""
    weekdays = ((lists.timestamps - rng.integers(8 * HOUR_SECONDS)) // DAY_SECONDS + 3) % 7  # Monday is 0.
    return lists.replace_items(weekdays >= 5, bestsellers)


def serve_fixed_lists(
    log: InteractionLog, lists: ServedLists, bestsellers: np.ndarray, rng: np.random.Generator
) -> ServedLists:
    """Gives each user one random list of popular items forever, and a share of the users the bestsellers instead."""
    pool = np.argsort(-np.bincount(log.items), kind="stable")[:FIXED_LIST_POOL_SIZE]
    user_count = log.users.max() + 1
    items_by_rank = rng.permutation(pool).reshape(LIST_LENGTH, -1)  # disjoint, so that a list has no duplicates
    items_by_user = np.column_stack([rng.choice(items, user_count) for items in items_by_rank])
    is_fallback_user = rng.random(user_count) < FALLBACK_USER_SHARE
    return replace(lists, items=items_by_user[lists.users]).replace_items(is_fallback_user[lists.users], bestsellers)


def generate_scenarios(log: InteractionLog, rng: np.random.Generator) -> Iterator[Scenario]:
    """The first two scenarios alternate between the models `personal` and `related`."""
    lists_by_parity = [serve_lists(log, select_recommender(parity), rng) for parity in range(2)]
    is_visit_start = compute_visit_start_mask(lists_by_parity[0])
    healthy = [lists_by_parity[index % 2].select(is_visit_start) for index in range(SEGMENTS_PER_SCENARIO)]
    bestsellers = generate_top_items(log, recommend_bestsellers)[is_visit_start]
    yield Scenario("Unknown item ids", [inject_unknown_items(log, lists, rng) for lists in healthy])
    yield Scenario(
        "Bestsellers on weekends",
        [inject_weekend_fall(lists, bestsellers, rng) for lists in healthy],
        WEEKEND_LEARNING_SECONDS,
    )
    yield Scenario("Fallback for 2% of users", [serve_fixed_lists(log, lists, bestsellers, rng) for lists in healthy])


def measure_log(log: InteractionLog, rng: np.random.Generator) -> Iterator[tuple[str, int, float]]:
    """Yields each scenario's name, its number of critical alerts, and their rate per segment in four weeks."""
    scenarios = list(generate_scenarios(log, rng))
    lists_by_segment = {
        (MODEL, f"{scenario.name} {index}"): lists
        for scenario in scenarios
        for index, lists in enumerate(scenario.segment_lists)
    }
    alerts, _ = replay_log(log, lists_by_segment)
    alerts = alerts[(alerts.severity == CRITICAL_SEVERITY) & (alerts.model == MODEL)]
    for scenario in scenarios:
        start = log.serving_start + scenario.learning_seconds
        count = int((alerts.surface.str.startswith(scenario.name) & (alerts.time >= start)).sum())
        segment_seconds = SEGMENTS_PER_SCENARIO * (log.timestamps[-1] - start)
        yield scenario.name, count, count * FOUR_WEEKS_SECONDS / segment_seconds


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", default=1)
@click.option("--log", "log_names", multiple=True, default=["baskets", "retail"], type=click.Choice(LOG_LOADERS))
def main(data_directory: Path, seed: int, log_names: tuple[str, ...]) -> None:
    print("| Log | Scenario | Critical alerts | Per segment in four weeks |\n|---|---|--:|--:|")
    for log_name in log_names:
        log = LOG_LOADERS[log_name](data_directory, seed)
        for name, count, rate in measure_log(log, np.random.default_rng(seed)):
            print_row(log_name, name, count, f"{rate:.2f}")


if __name__ == "__main__":
    main()
