"""Measures the false positive rate of A/A tests under continuous monitoring, and the time to detect a real effect.

    python -m benchmarks.comparison [--trials 400] [--days 7]

Each trial is a pair of segments with simulated scores, which are passed directly to the engine's A/B test.
"""

import argparse
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.markdown import print_row
from streamer.engine.aggregate.partial import USER_BUCKET_COUNT, SegmentRows
from streamer.engine.experiments.comparison import AbTest
from streamer.engine.metrics.plan import MetricPlan
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, MINUTE_MS

LOOK_INTERVAL_MS = 5 * MINUTE_MS  # the time between two interim analyses ("looks")
TRIALS_PER_BATCH = 100
EFFECT_SIZES = (0.05, 0.1, 0.2)  # in standard deviations of one list's score
Z_CRITICAL = 1.960  # two-sided, at the 5% level
T_CRITICAL = 2.040  # the same for Student's t with 31 degrees of freedom
MIN_LISTS_PER_ARM = 100  # The fixed-horizon tests do not reject with fewer.
METHODS = ("Per list, one look", "Per list, every look", "32 buckets, every look", "streamer, every look")


@dataclass(frozen=True)
class Scenario:
    name: str
    lists_per_minute: float = 10
    user_count: int = 20_000
    variant_shares: tuple[float, float] = (0.5, 0.5)  # on the first day, and after it
    is_split_by_user: bool = True  # If False, each request is assigned independently.
    daily_amplitude: float = 0  # of a sine wave in both arms' scores; they also rise by this much per week
    bot_share: float = 0  # the fraction of the lists that one user receives
    click_rate: float | None = None  # If set, scores are 0 or 1 with this mean.


SCENARIOS = (
    Scenario("Split by user"),
    Scenario("Split by request, so users see both", is_split_by_user=False),
    Scenario("Daily cycle, variant raised from 5% to 50%", variant_shares=(0.05, 0.5), daily_amplitude=1),
    Scenario("Clicks on 1% of lists, variant at 5%", variant_shares=(0.05, 0.05), click_rate=0.01),
    Scenario("200 users", user_count=200),
    Scenario("One bot has a fifth of the lists", bot_share=0.2),
    Scenario("One list in 5 minutes", lists_per_minute=0.2),
)


class ScoredLists(NamedTuple):
    timestamps: np.ndarray
    trial_indices: np.ndarray
    is_variant: np.ndarray
    buckets: np.ndarray
    scores: np.ndarray


class ScoreSimulator:
    """Simulates TRIALS_PER_BATCH A/A tests. User effects are a third of a score's variance; activity is log-normal."""

    def __init__(self, scenario: Scenario, rng: np.random.Generator) -> None:
        self._scenario = scenario
        self._rng = rng
        activity = rng.lognormal(0, 1.2, scenario.user_count)
        activity[0] += activity.sum() * scenario.bot_share / (1 - scenario.bot_share)
        self._activity_cdf = activity.cumsum() / activity.sum()
        shape = (TRIALS_PER_BATCH, scenario.user_count)
        self._user_effects = rng.normal(0, np.sqrt(1 / 3), shape)
        self._assignment_draws = rng.random(shape)  # A user is in the variant if this is below its share.
        self._buckets = rng.integers(USER_BUCKET_COUNT, size=shape, dtype=np.uint8)

    def generate_lists(self, start_ms: int) -> ScoredLists:
        """Returns the lists of all trials in the LOOK_INTERVAL_MS from `start_ms`."""
        scenario = self._scenario
        rng = self._rng
        count = rng.poisson(TRIALS_PER_BATCH * scenario.lists_per_minute * LOOK_INTERVAL_MS / MINUTE_MS)
        timestamps = np.sort(rng.integers(start_ms, start_ms + LOOK_INTERVAL_MS, count))
        trials = rng.integers(TRIALS_PER_BATCH, size=count)
        users = self._activity_cdf[:-1].searchsorted(rng.random(count))
        assignment_draws = self._assignment_draws[trials, users] if scenario.is_split_by_user else rng.random(count)
        is_variant = assignment_draws < scenario.variant_shares[start_ms >= DAY_MS]
        user_effects = self._user_effects[trials, users]
        scores = user_effects + rng.normal(0, np.sqrt(2 / 3), count)
        scores += scenario.daily_amplitude * (np.sin(2 * np.pi * timestamps / DAY_MS) + timestamps / DAY_MS / 7)
        if scenario.click_rate:
            # Subtracting half of the effects' variance gives the log-normal factor a mean of 1.
            click_probabilities = scenario.click_rate * np.exp(user_effects - 1 / 6)
            scores = (rng.random(count) < click_probabilities).astype(float)
        return ScoredLists(timestamps, trials, is_variant, self._buckets[trials, users], scores)


def run_fixed_horizon_tests(power_sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each trial, whether a z-test over lists rejects and whether a t-test over buckets rejects.

    `power_sums[power, trial, arm, bucket]` is the sum of score ** power, for the powers 0, 1 and 2.
    """
    counts, sums, squared_sums = power_sums.sum(axis=3)
    with np.errstate(divide="ignore", invalid="ignore"):
        means = sums / counts
        difference = abs(means[:, 1] - means[:, 0])
        list_standard_error = np.sqrt(((squared_sums / counts - means**2) / (counts - 1)).sum(axis=1))
        bucket_influence = (power_sums[1] - power_sums[0] * means[..., None]) / counts[..., None]
        squared_influence = ((bucket_influence[:, 1] - bucket_influence[:, 0]) ** 2).sum(axis=1)
        bucket_standard_error = np.sqrt(squared_influence * USER_BUCKET_COUNT / (USER_BUCKET_COUNT - 1))
    has_enough_lists = counts.min(axis=1) >= MIN_LISTS_PER_ARM
    return (
        has_enough_lists & (difference > Z_CRITICAL * list_standard_error),
        has_enough_lists & (difference > T_CRITICAL * bucket_standard_error),
    )


def run_trials(scenario: Scenario, day_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Runs TRIALS_PER_BATCH trials, and returns two arrays with one column per trial.

    The first has a row for each of METHODS: whether it gave a false positive. The second has a row for each of
    EFFECT_SIZES: the days until streamer detected that effect, or infinity.
    """
    settings = Settings.parse(control="a", enabled_metrics="novelty_recent", max_segments=2 * TRIALS_PER_BATCH)
    plan = MetricPlan(settings)
    ab_test = AbTest(settings, plan)
    simulator = ScoreSimulator(scenario, rng)
    for arm_index in range(2 * TRIALS_PER_BATCH):
        ab_test.admit_segment(arm_index + 1, {"model": "ab"[arm_index % 2], "surface": str(arm_index // 2)}, 0)
    power_sums = np.zeros((3, TRIALS_PER_BATCH, 2, USER_BUCKET_COUNT))
    false_positives = np.zeros((len(METHODS), TRIALS_PER_BATCH), bool)
    detection_days = np.full((len(EFFECT_SIZES), TRIALS_PER_BATCH), np.inf)
    for start_ms in range(0, day_count * DAY_MS, LOOK_INTERVAL_MS):
        timestamps, trials, is_variant, buckets, scores = simulator.generate_lists(start_ms)
        values = np.ones((len(timestamps), 2, len(plan.served.columns)))
        values[:, 0, plan.served.metric_indices["novelty_recent"]] = scores
        rows = SegmentRows(timestamps, (2 * trials + is_variant + 1).astype(np.int32), buckets, values)
        ab_test.add_lists(rows, rows[:0])
        lower_bounds = np.full(TRIALS_PER_BATCH, -np.inf)
        upper_bounds = np.full(TRIALS_PER_BATCH, np.inf)
        for difference in ab_test.build_report():
            trial_index = int(difference.labels["surface"])
            lower_bounds[trial_index] = difference.low
            upper_bounds[trial_index] = difference.high

        for power in range(3):
            np.add.at(power_sums[power], (trials, is_variant.astype(int), buckets), scores**power)
        list_test_rejects, bucket_test_rejects = run_fixed_horizon_tests(power_sums)
        false_positives[0] = list_test_rejects  # Only the last look counts.
        false_positives[1:] |= [list_test_rejects, bucket_test_rejects, (lower_bounds > 0) | (upper_bounds < 0)]

        # Adding a constant to the variant's scores shifts the interval by that constant and changes nothing else.
        is_detected = lower_bounds + np.array(EFFECT_SIZES)[:, None] > 0
        elapsed_days = (start_ms + LOOK_INTERVAL_MS) / DAY_MS
        detection_days = np.minimum(detection_days, np.where(is_detected, elapsed_days, np.inf))
    return false_positives, detection_days


def format_power(detection_days: np.ndarray) -> str:
    """Formats the fraction of trials that detected an effect, and the median time to detection if it is finite."""
    median_days = np.median(detection_days)
    suffix = f", half in {24 * median_days:.0f} h" if np.isfinite(median_days) else ""
    return f"{np.isfinite(detection_days).mean():.0%}{suffix}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=400, help=f"rounded up to a multiple of {TRIALS_PER_BATCH}")
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)

    power_rows = []
    print_row("Traffic", *METHODS)
    print("|---|" + "--:|" * len(METHODS))
    for scenario in SCENARIOS:
        batches = [run_trials(scenario, options.days, rng) for _ in range(0, options.trials, TRIALS_PER_BATCH)]
        false_positives, detection_days = (np.concatenate(arrays, axis=1) for arrays in zip(*batches, strict=True))
        print_row(scenario.name, *(f"{rate:.1%}" for rate in false_positives.mean(axis=1)))
        if not scenario.click_rate:
            power_rows.append([scenario.name, *map(format_power, detection_days)])

    print()
    print_row("Traffic", *(f"Effect of {effect_size}" for effect_size in EFFECT_SIZES))
    print("|---|" + "--:|" * len(EFFECT_SIZES))
    for row in power_rows:
        print_row(*row)


if __name__ == "__main__":
    main()
