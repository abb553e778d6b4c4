"""python -m benchmarks.drift.real_logs DATA_DIRECTORY [--seed N ...] [--log NAME ...]

DATA_DIRECTORY contains the public data sets that the tests use. Three recommenders serve each log's interactions, and
`streamer replay` monitors their lists with its default settings. The healthy run gives the false alerts. In two more
runs, all or 30% of the requests get the bestsellers for three hours, every two or three days from the ninth day on.
"""

from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.drift.logs import DAY_MINUTES, DAY_SECONDS, HOUR_SECONDS, LOG_LOADERS, InteractionLog
from benchmarks.drift.recommenders import (
    MODELS,
    ServedLists,
    find_request_rows,
    generate_candidates,
    generate_top_items,
    recommend_bestsellers,
    rerank_with_noise,
)
from benchmarks.drift.replay import replay_log
from benchmarks.drift.step_test import WARM_UP_DAYS, run_step_test
from benchmarks.markdown import print_row
from streamer.model.drift import CRITICAL_SEVERITY

DETECTORS = ("streamer", "step test")
INCIDENT_SECONDS = 3 * HOUR_SECONDS
INCIDENT_INTERVAL_SECONDS = 57 * HOUR_SECONDS
AFFECTED_SHARES = (1, 0.3)
MIN_NOVELTY_DROP = 0.25  # An incident that lowers novelty by a smaller fraction is not counted.


class Detections(NamedTuple):
    novelty: dict[str, np.ndarray]  # of each list, by model
    critical_alert_times: dict[str, dict[str, np.ndarray]]  # by detector and model
    alert_count: int  # streamer's, of any severity


class TrialResult(NamedTuple):
    false_critical_counts: dict[str, int]  # by detector
    delay_minutes: dict[str, list[float]]  # of each incident, by detector; infinite for a miss
    false_alert_count: int  # streamer's, of any severity


def run_detectors(log: InteractionLog, lists_by_model: dict[str, ServedLists]) -> Detections:
    """Runs both detectors. Each model is given a separate surface."""
    alerts, novelty_by_segment = replay_log(log, {(model, model): lists for model, lists in lists_by_model.items()})
    alerts = alerts[alerts.model.isin(list(MODELS))]
    critical_alerts = alerts[alerts.severity == CRITICAL_SEVERITY]
    novelty = {model: novelty_by_segment[model, model] for model in MODELS}
    critical_alert_times = {
        "streamer": {model: critical_alerts.time[critical_alerts.model == model].to_numpy() for model in MODELS},
        "step test": {model: run_step_test(lists_by_model[model], novelty[model]) for model in MODELS},
    }
    return Detections(novelty, critical_alert_times, len(alerts))


def draw_incident_starts(timestamps: np.ndarray, rng: np.random.Generator) -> list[int]:
    """Draws each start from one day's request `timestamps`, so that incidents follow the daily traffic pattern."""
    day_starts = range(timestamps[0] + 8 * DAY_SECONDS, timestamps[-1] - 2 * DAY_SECONDS, INCIDENT_INTERVAL_SECONDS)
    days = [timestamps[(timestamps >= start) & (timestamps < start + DAY_SECONDS)] for start in day_starts]
    return [int(rng.choice(day_timestamps)) for day_timestamps in days if len(day_timestamps)]


def draw_affected_mask(timestamps: np.ndarray, starts: list[int], share: float, rng: np.random.Generator) -> np.ndarray:
    """Marks a random `share` of the requests during the incidents that begin at `starts`."""
    boundaries = [boundary for start in starts for boundary in (start, start + INCIDENT_SECONDS)]
    is_during_incident = np.searchsorted(boundaries, timestamps, "right") % 2 == 1
    return is_during_incident & (rng.random(len(timestamps)) > 1 - share)


def compute_delay_minutes(alert_times: np.ndarray, start: int) -> float:
    """Returns the delay of the first alert during the incident that begins at `start`, or infinity."""
    delays = alert_times - start
    return delays[(delays >= 0) & (delays <= INCIDENT_SECONDS)].astype(float).min(initial=np.inf) / 60


def run_trial(
    log: InteractionLog, request_rows: np.ndarray, candidates: dict[str, np.ndarray], bestsellers: np.ndarray, seed: int
) -> TrialResult:
    """Replays the healthy lists, then the lists with incidents for each of AFFECTED_SHARES."""
    rng = np.random.default_rng(seed)
    healthy_lists = {
        model: ServedLists.from_requests(log, request_rows, rerank_with_noise(candidates[model], rng))
        for model in MODELS
    }
    healthy = run_detectors(log, healthy_lists)
    delay_minutes: dict[str, list[float]] = {detector: [] for detector in DETECTORS}
    for share in AFFECTED_SHARES:
        starts = {model: draw_incident_starts(lists.timestamps, rng) for model, lists in healthy_lists.items()}
        faulty_lists = {
            model: lists.replace_items(draw_affected_mask(lists.timestamps, starts[model], share, rng), bestsellers)
            for model, lists in healthy_lists.items()
        }
        faulty = run_detectors(log, faulty_lists)
        for model, lists in healthy_lists.items():
            for start in starts[model]:
                rows = slice(*lists.timestamps.searchsorted([start, start + INCIDENT_SECONDS]))
                if faulty.novelty[model][rows].mean() <= (1 - MIN_NOVELTY_DROP) * healthy.novelty[model][rows].mean():
                    for detector in DETECTORS:
                        new_alert_times = np.setdiff1d(
                            faulty.critical_alert_times[detector][model], healthy.critical_alert_times[detector][model]
                        )
                        delay_minutes[detector].append(compute_delay_minutes(new_alert_times, start))
    false_critical_counts = {
        detector: sum(map(len, times_by_model.values()))
        for detector, times_by_model in healthy.critical_alert_times.items()
    }
    return TrialResult(false_critical_counts, delay_minutes, healthy.alert_count)


def measure_log(name: str, log: InteractionLog, seeds: tuple[int, ...]) -> None:
    """Prints one row per detector. False alerts are per model and four weeks."""
    request_rows = find_request_rows(log)
    candidates = {model: generate_candidates(log, request_rows, recommender) for model, recommender in MODELS.items()}
    bestsellers = generate_top_items(log, recommend_bestsellers)
    trials = [run_trial(log, request_rows, candidates, bestsellers, seed) for seed in seeds]
    served_days = (log.timestamps[-1] - log.serving_start) / DAY_SECONDS
    for detector in DETECTORS:
        is_streamer = detector == "streamer"
        monitored_days = served_days if is_streamer else served_days - WARM_UP_DAYS
        period_count = monitored_days / 28 * len(MODELS) * len(seeds)
        delay_minutes = np.concatenate([trial.delay_minutes[detector] for trial in trials])
        print_row(
            name,
            f"{len(request_rows) / served_days / DAY_MINUTES:.1f}",
            detector,
            f"{sum(trial.false_critical_counts[detector] for trial in trials) / period_count:.2f}",
            f"{sum(trial.false_alert_count for trial in trials) / period_count:.1f}" if is_streamer else "",
            f"{np.isfinite(delay_minutes).mean():.0%} of {len(delay_minutes)}",
            f"{np.median(delay_minutes):.0f} min",
        )


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", "seeds", multiple=True, default=[1, 2, 3], type=int)
@click.option("--log", "log_names", multiple=True, type=click.Choice(LOG_LOADERS))
def main(data_directory: Path, seeds: tuple[int, ...], log_names: tuple[str, ...]) -> None:
    print_row(
        "Log",
        "Lists per minute",
        "Detector",
        "False critical alerts",
        "All false alerts",
        "Drops found critical",
        "Median delay",
    )
    print("|---|--:|---|--:|--:|--:|--:|")
    for name, load_log in LOG_LOADERS.items():
        if not log_names or name in log_names:
            measure_log(name, load_log(data_directory, seeds[0]), seeds)


if __name__ == "__main__":
    main()
