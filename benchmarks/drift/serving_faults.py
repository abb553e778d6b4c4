"""python -m benchmarks.drift.serving_faults DATA_DIRECTORY [--seed N] [--trials N] [--log NAME ...]

Stages empty lists, short lists, silence and bad deploys on the logs of `real_logs`. Each kind of fault has a surface of
its own, on which it lasts three hours, every two or three days from the ninth day on. Further surfaces stay healthy,
and give the false alerts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.drift.logs import FOUR_WEEKS_SECONDS, LOG_LOADERS, InteractionLog
from benchmarks.drift.real_logs import INCIDENT_SECONDS, compute_delay_minutes, draw_affected_mask, draw_incident_starts
from benchmarks.drift.recommenders import (
    LIST_LENGTH,
    MODELS,
    ServedLists,
    generate_top_items,
    recommend_bestsellers,
    serve_lists,
)
from benchmarks.drift.replay import run_replay
from benchmarks.markdown import print_row
from streamer.model.drift import CRITICAL_SEVERITY

MIN_LISTS_PER_MINUTE = 4  # The deadlines hold at this rate, and with at least MIN_USER_COUNT users.
MIN_USER_COUNT = 5
HEALTHY_USER_SHARES = (1, 0.3, 0.05)
# Only the metrics that can be critical are enabled. `build` is a label whose meaning the detector must infer.
_FLAGS = "--labels model,surface,version,build --enabled-metrics novelty,personalization,empty_share,list_length"


@dataclass(frozen=True)
class Surface:
    """One row for each request. A request with a negative length gets no list."""

    lists: ServedLists
    lengths: np.ndarray
    version: np.ndarray
    build: np.ndarray


class FaultContext(NamedTuple):
    surface: Surface
    starts: list[int]
    bestsellers: np.ndarray
    rng: np.random.Generator


class Fault(NamedTuple):
    name: str
    deadline_minutes: int
    metrics: tuple[str, ...]  # A critical alert on any of these counts.
    apply: Callable[[FaultContext], Surface]
    user_share: float = 1  # of the site's users, who visit the surface


def make_length_fault(length: int, share: float = 1) -> Callable[[FaultContext], Surface]:
    def set_length(context: FaultContext) -> Surface:
        surface = context.surface
        is_affected = draw_affected_mask(surface.lists.timestamps, context.starts, share, context.rng)
        return replace(surface, lengths=np.where(is_affected, np.minimum(length, surface.lengths), surface.lengths))

    return set_length


def make_deploy(label: str, is_bad: bool) -> Callable[[FaultContext], Surface]:
    """`label` gets a new value at each start, and another one when the fault ends."""

    def deploy(context: FaultContext) -> Surface:
        lists = context.surface.lists
        boundaries = [boundary for start in context.starts for boundary in (start, start + INCIDENT_SECONDS)]
        deploy_counts = np.searchsorted(boundaries, lists.timestamps, "right")
        lists = lists.replace_items((deploy_counts % 2 == 1) & is_bad, context.bestsellers)
        return replace(context.surface, lists=lists, **{label: deploy_counts})

    return deploy


FAULTS = (
    Fault("All lists are empty", 10, ("empty_share",), make_length_fault(0)),
    Fault("30% of the lists are empty", 30, ("empty_share",), make_length_fault(0, share=0.3)),
    Fault("Lists are cut to 3 of 10 items", 30, ("list_length",), make_length_fault(3)),
    Fault("Silence", 30, ("traffic",), make_length_fault(-1)),
    Fault("Silence, of a surface with 70% of the users", 30, ("traffic",), make_length_fault(-1), user_share=0.7),
    Fault("A new `version` serves bestsellers", 10, ("novelty", "personalization"), make_deploy("version", True)),
    Fault("A new `build` serves bestsellers", 10, ("novelty", "personalization"), make_deploy("build", True)),
)


def draw_user_mask(lists: ServedLists, share: float, rng: np.random.Generator) -> np.ndarray:
    """Marks all lists of a random `share` of the users."""
    return (rng.random(lists.users.max() + 1) < share)[lists.users]


def create_surface(lists: ServedLists, user_share: float, rng: np.random.Generator) -> Surface:
    lengths = np.where(draw_user_mask(lists, user_share, rng), LIST_LENGTH, -1)
    return Surface(lists, lengths, version=np.zeros_like(lengths), build=np.zeros_like(lengths))


def create_healthy_surfaces(
    lists: ServedLists, bestsellers: np.ndarray, rng: np.random.Generator
) -> dict[str, Surface]:
    """For each of HEALTHY_USER_SHARES: two surfaces with some empty and short lists, and two with good deploys."""
    surfaces = {}
    for share in HEALTHY_USER_SHARES:
        for unit in ("users", "requests"):
            surface = create_surface(lists, share, rng)
            for length, affected_share in ((2, 0.05), (0, 0.02)):
                is_affected = rng.random(len(lists.users)) < affected_share
                if unit == "users":
                    is_affected = draw_user_mask(lists, affected_share, rng)
                lengths = np.where(is_affected, np.minimum(length, surface.lengths), surface.lengths)
                surface = replace(surface, lengths=lengths)
            surfaces[f"healthy {share} {unit}"] = surface
        for label in ("version", "build"):
            starts = draw_incident_starts(lists.timestamps, rng)
            context = FaultContext(create_surface(lists, share, rng), starts, bestsellers, rng)
            surfaces[f"healthy {share} {label}"] = make_deploy(label, is_bad=False)(context)
    return surfaces


def build_list_table(name: str, surface: Surface) -> pa.Table:
    has_list = surface.lengths >= 0
    lists = surface.lists.select(has_list)
    lengths = surface.lengths[has_list]
    items = lists.items[np.arange(LIST_LENGTH) < lengths[:, None]]
    columns = {
        "user_id": lists.users,
        "timestamp": lists.timestamps * 1000,
        "items": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), items),
        "model": pa.repeat("related", len(lengths)),
        "surface": pa.repeat(name, len(lengths)),
        "version": surface.version[has_list],
        "build": surface.build[has_list],
    }
    return pa.table(columns)


def has_enough_traffic(surface: Surface, start: int, deadline_minutes: int) -> bool:
    """`surface` is the healthy one."""
    rows = slice(*surface.lists.timestamps.searchsorted([start, start + 60 * deadline_minutes]))
    users = surface.lists.users[rows][surface.lengths[rows] >= 0]
    return len(users) >= MIN_LISTS_PER_MINUTE * deadline_minutes and len(set(users)) >= MIN_USER_COUNT


def replay_surfaces(log: InteractionLog, surfaces: dict[str, Surface]) -> pd.DataFrame:
    """Returns the firing alerts."""
    table = pa.concat_tables([build_list_table(name, surface) for name, surface in surfaces.items()])
    return run_replay(log, table, _FLAGS.split())


def run_trial(
    log: InteractionLog, lists: ServedLists, bestsellers: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    """Replays one surface for each of FAULTS. Returns a row for each time that a fault was staged."""
    contexts = {
        fault: FaultContext(
            create_surface(lists, fault.user_share, rng), draw_incident_starts(lists.timestamps, rng), bestsellers, rng
        )
        for fault in FAULTS
    }
    alerts = replay_surfaces(log, {fault.name: fault.apply(context) for fault, context in contexts.items()})
    alerts = alerts[alerts.severity == CRITICAL_SEVERITY]
    rows = []
    for fault, context in contexts.items():
        alert_times = alerts.time[(alerts.surface == fault.name) & alerts.metric.isin(fault.metrics)].to_numpy()
        for start in context.starts:
            is_busy = has_enough_traffic(context.surface, start, fault.deadline_minutes)
            rows.append((fault.name, start, is_busy, compute_delay_minutes(alert_times, start)))
    return pd.DataFrame(rows, columns=["fault", "start", "has_enough_traffic", "delay_minutes"])


def find_false_alerts(
    log: InteractionLog, lists: ServedLists, bestsellers: np.ndarray, rng: np.random.Generator
) -> tuple[pd.DataFrame, float]:
    """Returns the alerts of the healthy surfaces, and their total time in units of four weeks."""
    surfaces = create_healthy_surfaces(lists, bestsellers, rng)
    alerts = replay_surfaces(log, surfaces)
    is_segment_alert = (alerts.model != "*") | (alerts.metric == "traffic")  # A group repeats its only model's alerts.
    period_count = (log.timestamps[-1] - log.serving_start) / FOUR_WEEKS_SECONDS * len(surfaces)
    return alerts[is_segment_alert & alerts.surface.notna()], period_count


def format_share(is_detected: pd.Series) -> str:
    return f"{is_detected.mean():.0%} of {len(is_detected)}" if len(is_detected) else ""


def print_results(name: str, results: pd.DataFrame, false_alerts: pd.DataFrame, period_count: float) -> None:
    for fault in FAULTS:
        staged = results[results.fault == fault.name]
        delays = staged.delay_minutes[staged.has_enough_traffic]
        median_delay = f"{delays.median():.0f} min" if len(delays) else ""
        in_time = format_share(delays <= fault.deadline_minutes)
        print_row(name, fault.name, in_time, median_delay, format_share(np.isfinite(staged.delay_minutes)))
    critical_count = (false_alerts.severity == CRITICAL_SEVERITY).sum()
    rates = f"{critical_count / period_count:.2f} critical, {len(false_alerts) / period_count:.2f} in all"
    print_row(name, "False alerts per segment in four weeks", rates, "", "")


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", default=1)
@click.option("--trials", "trial_count", default=2, help="How many times the faulty surfaces are replayed.")
@click.option("--log", "log_names", multiple=True, type=click.Choice(LOG_LOADERS))
def main(data_directory: Path, seed: int, trial_count: int, log_names: tuple[str, ...]) -> None:
    print_row("Log", "Fault", "Critical in time, with enough traffic", "Median delay", "Within 3 hours, at any rate")
    print("|---|---|--:|--:|--:|")
    for name in log_names or LOG_LOADERS:
        log = LOG_LOADERS[name](data_directory, seed)
        rng = np.random.default_rng(seed)
        lists = serve_lists(log, MODELS["related"], rng)
        bestsellers = generate_top_items(log, recommend_bestsellers)
        results = pd.concat([run_trial(log, lists, bestsellers, rng) for _ in range(trial_count)])
        print_results(name, results, *find_false_alerts(log, lists, bestsellers, rng))


if __name__ == "__main__":
    main()
