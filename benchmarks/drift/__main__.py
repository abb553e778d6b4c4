"""python -m benchmarks.drift [--sites N] [--seed N]

Each simulated site has a traffic profile drawn from its seed, and three models of about 15 lists per minute each. The
engine processes four healthy weeks of it. On fixed days the engine and the simulator are forked, and one incident is
injected into each fork.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import click
import numpy as np

from benchmarks.markdown import print_row
from streamer.columnar.serialization import load_deferred
from streamer.engine.aggregate.partial import COUNT, SUM
from streamer.engine.engine import Engine, EngineCheckpoint
from streamer.model.drift import CRITICAL_SEVERITY, WARNING_SEVERITY, Alert
from streamer.model.events import LABEL_SEPARATOR, Step
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.simulator import MODELS, Echo, FewerClicks, Incident, NoveltyShift, Simulator, TrafficProfile

SETTINGS = Settings.parse(enabled_metrics="novelty,unexpectedness,serendipity")
MODEL_NAMES = [model.name for model in MODELS]
HEALTHY_DAYS = 28
MAX_STEP_MS = 6 * HOUR_MS
CALIBRATION_MINUTES = 15
CALIBRATION_ROUNDS = 2


class Case(NamedTuple):
    name: str
    metric: str
    deadline_minutes: int
    novelty_change: float = 0  # relative; used if there is no `make_incident`
    make_incident: Callable[[int], Incident] | None = None  # takes the start time
    day_indices: tuple[int, ...] = (7, 10)  # the days on which it is injected, from 0


CASES = (
    Case("30% drop, day 2", "novelty", deadline_minutes=15, novelty_change=-0.3, day_indices=(1,)),
    Case("30% drop", "novelty", deadline_minutes=5, novelty_change=-0.3),
    Case("10% drop", "novelty", deadline_minutes=30, novelty_change=-0.1),
    Case("10% drop, week 4", "novelty", deadline_minutes=30, novelty_change=-0.1, day_indices=(22, 25)),
    Case("15% rise", "novelty", deadline_minutes=30, novelty_change=0.15),
    Case("5% drop", "novelty", deadline_minutes=180, novelty_change=-0.05),
    Case("unexpectedness halved", "unexpectedness", deadline_minutes=30, make_incident=Echo),
    Case("serendipity halved", "serendipity", deadline_minutes=360, make_incident=FewerClicks),
)


class RunOutput(NamedTuple):
    firing_alerts: list[Alert]
    minute_means: dict[tuple[str, str], list[float]]  # by metric and model, for each minute that has a value


@dataclass
class Results:
    """The measurements of all sites, with one list entry per model or monitored segment."""

    delay_minutes: defaultdict[Case, list[float]] = field(default_factory=lambda: defaultdict(list))
    relative_changes: defaultdict[Case, list[float]] = field(default_factory=lambda: defaultdict(list))
    false_alert_counts: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))


def create_simulator(seed: int, rng: np.random.Generator) -> Simulator:
    """Returns a simulator whose traffic profile and start hour are drawn from `rng`."""
    profile = TrafficProfile(
        user_count=int(rng.choice([15_000, 60_000, 200_000])),
        item_count=int(rng.choice([3000, 10_000])),
        user_skew=rng.uniform(1, 1.8),
        user_novelty_std=rng.uniform(0.03, 0.1),
        lists_per_session=rng.uniform(1.5, 4),
        utc_offset_hours=int(rng.integers(-8, 10)),
        daily_traffic_amplitude=rng.uniform(0.3, 0.8),
        weekend_traffic=rng.uniform(0.7, 1.4),
        weekend_novelty=1 + rng.choice([-1, 1]) * rng.uniform(0.04, 0.1),
    )
    start_ms = 20_454 * DAY_MS + int(rng.integers(7 * 24)) * HOUR_MS  # in the first week of 2026
    return Simulator(seed, start_ms, profile)


def run_until(engine: Engine, simulator: Simulator, end_ms: int) -> RunOutput:
    """Feeds the events of `simulator` to `engine` until `end_ms`."""
    output = RunOutput([], defaultdict(list))
    while simulator.now_ms < end_ms:
        interactions, lists = simulator.advance(min(simulator.now_ms + MAX_STEP_MS, end_ms))
        scored_step = engine.score_step(engine.update_stores(Step(interactions, lists, simulator.now_ms)))
        output.firing_alerts.extend(
            alert for alert in engine.aggregate_step(scored_step).alerts if alert.state == "firing"
        )
        stages = (
            (scored_step.sums.served, engine.plan.served.metric_indices),
            (scored_step.sums.settling, engine.plan.settling.metric_indices),
        )
        for partial_aggregate, metric_indices in stages:
            labels = np.array(partial_aggregate.labels.tolist())
            for model in MODEL_NAMES:
                rows = labels == model + LABEL_SEPARATOR + "home"
                _, minute_indices = np.unique(partial_aggregate.time[rows] // MINUTE_MS, return_inverse=True)
                for metric, metric_index in metric_indices.items():
                    sums = np.bincount(minute_indices, partial_aggregate.sums[rows, SUM, metric_index])
                    counts = np.bincount(minute_indices, partial_aggregate.sums[rows, COUNT, metric_index])
                    output.minute_means[metric, model] += (sums[counts > 0] / counts[counts > 0]).tolist()
    return output


def run_fork(
    checkpoint: EngineCheckpoint, simulator: Simulator, metric: str, incidents: Sequence[Incident], minutes: int
) -> RunOutput:
    """Runs copies of the engine and `simulator` for `minutes`, with `incidents` and with only `metric` enabled."""
    engine = Engine(Settings.parse(enabled_metrics=metric))
    engine.restore(copy.deepcopy(checkpoint))
    simulator = copy.deepcopy(simulator)
    simulator.add_incidents(*incidents)
    return run_until(engine, simulator, simulator.now_ms + minutes * MINUTE_MS)


def compute_relative_changes(faulty: RunOutput, healthy: RunOutput, metric: str) -> np.ndarray:
    """Returns the relative change in the mean of `metric` for each model."""
    faulty_means = [np.mean(faulty.minute_means[metric, model]) for model in MODEL_NAMES]
    healthy_means = [np.mean(healthy.minute_means[metric, model]) for model in MODEL_NAMES]
    return np.divide(faulty_means, healthy_means) - 1


def calibrate_novelty_shifts(
    checkpoint: EngineCheckpoint, simulator: Simulator, target_change: float
) -> list[Incident]:
    """Returns a shift for each model that changes its novelty by `target_change`.

    The simulator only approximates a requested change, so the request is corrected by trial runs.
    """

    def make_shifts(changes: np.ndarray) -> list[Incident]:
        return [
            NoveltyShift(simulator.now_ms, change, model=model)
            for model, change in zip(MODEL_NAMES, changes, strict=True)
        ]

    healthy = run_fork(checkpoint, simulator, "novelty", [], CALIBRATION_MINUTES)
    requested_changes = np.full(len(MODEL_NAMES), target_change)
    for _ in range(CALIBRATION_ROUNDS):
        faulty = run_fork(checkpoint, simulator, "novelty", make_shifts(requested_changes), CALIBRATION_MINUTES)
        corrections = np.clip(target_change / compute_relative_changes(faulty, healthy, "novelty"), 0.5, 2.5)
        requested_changes = (requested_changes * corrections).clip(-0.95, 0.6)
    return make_shifts(requested_changes)


def measure_case(case: Case, checkpoint: EngineCheckpoint, simulator: Simulator, results: Results) -> None:
    """Injects `case` at the simulator's current time, and records each model's change and detection delay."""
    start_ms = simulator.now_ms
    if case.make_incident:
        incidents = [case.make_incident(start_ms)]
    else:
        incidents = calibrate_novelty_shifts(checkpoint, simulator, case.novelty_change)
    faulty = run_fork(checkpoint, simulator, case.metric, incidents, 2 * case.deadline_minutes)
    healthy = run_fork(checkpoint, simulator, case.metric, [], 2 * case.deadline_minutes)
    results.relative_changes[case] += compute_relative_changes(faulty, healthy, case.metric).tolist()
    for model in MODEL_NAMES:
        delays = (
            (alert.time - start_ms) / MINUTE_MS
            for alert in faulty.firing_alerts
            if alert.metric == case.metric and alert.labels.get("model") == model and alert.time > start_ms
        )
        results.delay_minutes[case].append(next(delays, np.inf))


def measure_site(seed: int, results: Results) -> None:
    rng = np.random.default_rng(seed)
    simulator = create_simulator(seed, rng)
    engine = Engine(SETTINGS)
    origin_ms = simulator.now_ms
    false_alerts: list[Alert] = []
    for day_index in sorted({day_index for case in CASES for day_index in case.day_indices}):
        start_ms = origin_ms + day_index * DAY_MS + int(rng.integers(DAY_MS))
        false_alerts += run_until(engine, simulator, start_ms).firing_alerts
        checkpoint = load_deferred(engine.create_checkpoint())
        for case in CASES:
            if day_index in case.day_indices:
                measure_case(case, checkpoint, simulator, results)
    false_alerts += run_until(engine, simulator, origin_ms + HEALTHY_DAYS * DAY_MS).firing_alerts

    for model in (*MODEL_NAMES, "*"):
        severities = [alert.severity for alert in false_alerts if alert.labels.get("model") == model]
        results.false_alert_counts["Critical"].append(severities.count(CRITICAL_SEVERITY))
        results.false_alert_counts["Warning"].append(severities.count(WARNING_SEVERITY))
    results.false_alert_counts["Population"].append(sum(not alert.labels for alert in false_alerts))


def print_results(results: Results) -> None:
    print("| Incident | Median change | Deadline | Detected in time, median delay |\n|---|---|---|---|")
    total_detected_count = 0
    for case, delays in results.delay_minutes.items():
        detected_count = sum(delay <= case.deadline_minutes for delay in delays)
        total_detected_count += detected_count
        median_delay = f"{np.median(delays):.0f} min" if np.isfinite(np.median(delays)) else "none"
        print_row(
            case.name,
            f"{np.median(results.relative_changes[case]):+.1%}",
            f"{case.deadline_minutes} min",
            f"{detected_count} of {len(delays)}, {median_delay}",
        )
    incident_count = sum(len(delays) for delays in results.delay_minutes.values())
    print(f"\nDetected in time: {total_detected_count} of {incident_count}")
    print("\n| False alerts in four weeks | Series | Mean | Max |\n|---|---|---|---|")
    for name, counts in results.false_alert_counts.items():
        print_row(name, len(counts), f"{np.mean(counts):.2f}", max(counts))


@click.command(help=__doc__)
@click.option("--sites", "site_count", default=6)
@click.option("--seed", "first_seed", default=2000)
def main(site_count: int, first_seed: int) -> None:
    results = Results()
    for site_index in range(site_count):
        click.echo(f"site {site_index + 1} of {site_count}", err=True)
        measure_site(first_seed + site_index, results)
    print_results(results)


if __name__ == "__main__":
    main()
