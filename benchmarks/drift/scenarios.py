"""python -m benchmarks.drift.scenarios DATA_DIRECTORY [--seed N ...] [--log NAME ...]

Injects incidents that must raise an alert, and harmless events that must not raise a critical one, into the first 19
days of a log. Each begins on the seventeenth day, at the time of a request, and has a separate surface. The model is
`related` for an odd seed and `personal` for an even one.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd

from benchmarks.drift.logs import DAY_SECONDS, HOUR_SECONDS, LOG_LOADERS, InteractionLog
from benchmarks.drift.recommenders import (
    LIST_LENGTH,
    Recommender,
    ServedLists,
    generate_top_items,
    recommend_bestsellers,
    recommend_trending,
    select_recommender,
    serve_lists,
)
from benchmarks.drift.replay import replay_log
from benchmarks.drift.step_test import compute_visit_start_mask
from benchmarks.markdown import print_row
from streamer.model.drift import CRITICAL_SEVERITY

LOG_SECONDS = 19 * DAY_SECONDS
START_DAY_INDEX = 16
NOVELTY_WINDOW_SECONDS = 3 * HOUR_SECONDS
THIN_LISTS_PER_MINUTE = 0.2
CANARY_SHARE = 0.05
MAIN_MODEL = "ranker"
CANARY_MODEL = "canary"


class InjectedIncident(NamedTuple):
    name: str  # also the surface label of its lists
    start: int
    lists: ServedLists  # of MAIN_MODEL
    must_be_critical: bool = False
    canary_lists: ServedLists | None = None  # If set, the alert must be for CANARY_MODEL.


class HarmlessEvent(NamedTuple):
    name: str
    log: InteractionLog
    lists_by_model: dict[str, ServedLists]


def build_incidents(
    log: InteractionLog, recommender: Recommender, start: int, rng: np.random.Generator
) -> list[InjectedIncident]:
    healthy = serve_lists(log, recommender, rng)
    bestsellers = generate_top_items(log, recommend_bestsellers)
    trending_items = generate_top_items(log, recommend_trending)
    is_after_start = healthy.timestamps >= start
    user_draws = rng.random(log.users.max() + 1)[healthy.users]  # uniform, and the same for all lists of a user
    last_retraining = log.get_last_retraining(start)

    def inject_items(items: np.ndarray) -> ServedLists:
        return healthy.replace_items(is_after_start, items)

    def inject_stale_model(trained_at: int) -> ServedLists:
        stale_lists = serve_lists(log, lambda log, _, request_rows: recommender(log, trained_at, request_rows), rng)
        return inject_items(stale_lists.items)

    # Three cold items raise novelty, which opens a warning three hours before the fallback to bestsellers.
    items_with_cold_tail = healthy.items.copy()
    items_with_cold_tail[healthy.timestamps >= start - 3 * HOUR_SECONDS, -3:] = log.items.max() + 1 + np.arange(3)
    fallback_after_rise = replace(healthy, items=items_with_cold_tail).replace_items(is_after_start, bestsellers)
    fallback = inject_items(bestsellers)
    is_thin_sample = user_draws < THIN_LISTS_PER_MINUTE * np.ptp(healthy.timestamps) / 60 / len(healthy.timestamps)
    is_canary = is_after_start & (user_draws < CANARY_SHARE)
    cached_list = rng.choice(healthy.items[~is_after_start][-2000:].ravel(), LIST_LENGTH)
    return [
        InjectedIncident("Bestsellers during an open notice", start, fallback_after_rise, must_be_critical=True),
        InjectedIncident(
            "Bestsellers at 0.2 lists a minute", start, fallback.select(is_thin_sample), must_be_critical=True
        ),
        InjectedIncident(
            "A 5% canary that serves bestsellers from its first minute",
            start,
            healthy.select(~is_canary),
            must_be_critical=True,
            canary_lists=fallback.select(is_canary),
        ),
        InjectedIncident("One list for everyone, as novel as before", start, inject_items(cached_list)),
        InjectedIncident("The last hour's top ten for everyone", start, inject_items(trending_items)),
        InjectedIncident(
            "A model from three days ago is deployed", start, inject_stale_model(last_retraining - 3 * DAY_SECONDS)
        ),
        InjectedIncident(
            "The nightly training stops", last_retraining + DAY_SECONDS, inject_stale_model(last_retraining)
        ),
    ]


def _move_clock_forward(
    log: InteractionLog, lists: ServedLists, change_time: int
) -> tuple[InteractionLog, ServedLists]:
    """Imitates daylight saving time: drops the hour before `change_time`, and moves later events an hour earlier."""
    log = log.select((log.timestamps < change_time - HOUR_SECONDS) | (log.timestamps >= change_time))
    lists = lists.select((lists.timestamps <= change_time - HOUR_SECONDS) | (lists.timestamps > change_time))
    return (
        replace(log, timestamps=log.timestamps - HOUR_SECONDS * (log.timestamps >= change_time)),
        replace(lists, timestamps=lists.timestamps - HOUR_SECONDS * (lists.timestamps > change_time)),
    )


def _add_cold_user_surge(log: InteractionLog, start: int, rng: np.random.Generator) -> InteractionLog:
    """Adds five times the log's traffic for two hours, from new users who each interact with one bestseller."""
    duration_seconds = 2 * HOUR_SECONDS
    count = 5 * int(((log.timestamps >= start) & (log.timestamps < start + duration_seconds)).sum())
    log = replace(
        log,
        timestamps=np.concatenate([log.timestamps, start + rng.integers(duration_seconds, size=count)]),
        users=np.concatenate([log.users, log.users.max() + 1 + np.arange(count)]),
        items=np.concatenate([log.items, rng.choice(recommend_bestsellers(log, start), count)]),
    )
    return log.select(np.argsort(log.timestamps, kind="stable"))


def generate_harmless_events(
    log: InteractionLog, recommender: Recommender, start: int, rng: np.random.Generator
) -> Iterator[HarmlessEvent]:
    healthy = serve_lists(log, recommender, rng)
    user_draws = rng.random(log.users.max() + 1)
    bestsellers = generate_top_items(log, recommend_bestsellers)
    variant = replace(healthy, items=np.column_stack([healthy.items[:, :-2], bestsellers[:, :2]]))
    variant_shares = np.interp(healthy.timestamps, start + DAY_SECONDS * np.arange(3), [0, 0.25, 1])
    is_variant = user_draws[healthy.users] < variant_shares
    ramp_lists = {MAIN_MODEL: healthy.select(~is_variant), "next": variant.select(is_variant)}
    yield HarmlessEvent("An A/B ramp to a model that adds two bestsellers", log, ramp_lists)

    day_start = start // DAY_SECONDS * DAY_SECONDS + log.retraining_offset_seconds
    shifted_log, shifted_lists = _move_clock_forward(log, healthy, day_start)
    yield HarmlessEvent("A clock change", shifted_log, {MAIN_MODEL: shifted_lists})

    is_holiday = (log.timestamps >= day_start) & (log.timestamps < day_start + DAY_SECONDS)
    holiday_log = log.select(~is_holiday | (user_draws[log.users] < 0.3))
    holiday_lists = serve_lists(holiday_log, recommender, rng)
    yield HarmlessEvent("A holiday with 30% of the users", holiday_log, {MAIN_MODEL: holiday_lists})

    surge_log = _add_cold_user_surge(log, start, rng)
    surge_lists = serve_lists(surge_log, recommender, rng)
    yield HarmlessEvent("An e-mail that brings new users", surge_log, {MAIN_MODEL: surge_lists})


def compute_mean_novelty(lists: ServedLists, novelty: np.ndarray, start: int) -> float:
    return novelty[(lists.timestamps >= start) & (lists.timestamps < start + NOVELTY_WINDOW_SECONDS)].mean()


def format_first_alert(alerts: pd.DataFrame, lists: ServedLists, start: int) -> str:
    """Formats the first alert's delay after `start`, in minutes and in visits, and its metric."""
    if alerts.empty:
        return "none"
    alert = alerts.iloc[0]
    visit_starts = lists.timestamps[compute_visit_start_mask(lists)]
    visit_count = ((visit_starts >= start) & (visit_starts < alert.time)).sum()
    return f"{(alert.time - start) / 60:.0f} min, {visit_count} visits, {alert.metric}"


def measure_incidents(log: InteractionLog, incidents: list[InjectedIncident]) -> Iterator[tuple[str, str]]:
    """Replays all `incidents` together. Yields each one's name, with its change in novelty and its first alert."""
    lists_by_segment = {(MAIN_MODEL, incident.name): incident.lists for incident in incidents}
    for incident in incidents:
        if incident.canary_lists is not None:
            lists_by_segment[CANARY_MODEL, incident.name] = incident.canary_lists
    all_alerts, novelty = replay_log(log, lists_by_segment)
    all_alerts = all_alerts[all_alerts.metric != "serendipity"]
    for incident in incidents:
        name, start = incident.name, incident.start
        model = MAIN_MODEL if incident.canary_lists is None else CANARY_MODEL
        lists = lists_by_segment[model, name]
        alerts = all_alerts[(all_alerts.surface == name) & (all_alerts.model == model) & (all_alerts.time > start)]
        if incident.must_be_critical:
            alerts = alerts[alerts.severity == CRITICAL_SEVERITY]
        baseline = compute_mean_novelty(incident.lists, novelty[MAIN_MODEL, name], start - NOVELTY_WINDOW_SECONDS)
        relative_change = compute_mean_novelty(lists, novelty[model, name], start) / baseline - 1
        yield name, f"{relative_change:+.0%}, {format_first_alert(alerts, lists, start)}"


def count_critical_alerts(event: HarmlessEvent, start: int) -> int:
    """Counts the critical alerts from a day before `start` on."""
    alerts, _ = replay_log(event.log, {(model, "home"): lists for model, lists in event.lists_by_model.items()})
    return int(((alerts.severity == CRITICAL_SEVERITY) & (alerts.time > start - DAY_SECONDS)).sum())


def measure_log(data_directory: Path, log_name: str, seeds: tuple[int, ...]) -> None:
    """Prints a table of the incidents and one of the harmless events, with one entry per seed in each row."""
    incident_results = defaultdict(list)
    critical_alert_counts = defaultdict(list)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        recommender = select_recommender(seed)
        log = LOG_LOADERS[log_name](data_directory, seed).truncate(LOG_SECONDS)
        day_indices = (log.timestamps - log.serving_start) // DAY_SECONDS
        start = int(rng.choice(log.timestamps[day_indices == START_DAY_INDEX]))
        for name, result in measure_incidents(log, build_incidents(log, recommender, start, rng)):
            incident_results[name].append(result)
        for event in generate_harmless_events(log, recommender, start, rng):
            critical_alert_counts[event.name].append(count_critical_alerts(event, start))

    print(f"| Incident on {log_name} | Change in novelty over three hours, and the first alert |\n|---|---|")
    for name, results in incident_results.items():
        print_row(name, "; ".join(results))
    print(f"\n| Harmless event on {log_name} | Critical alerts |\n|---|---|")
    for name, counts in critical_alert_counts.items():
        print_row(name, ", ".join(map(str, counts)))
    print()


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", "seeds", multiple=True, default=[1, 2, 3, 4], type=int)
@click.option("--log", "log_names", multiple=True, default=["news", "groceries"], type=click.Choice(LOG_LOADERS))
def main(data_directory: Path, seeds: tuple[int, ...], log_names: tuple[str, ...]) -> None:
    for log_name in log_names:
        measure_log(data_directory, log_name, seeds)


if __name__ == "__main__":
    main()
