"""A/B comparisons: the estimators against a naive reference, their error rate, and their behaviour in the engine."""

import math
import random
from collections import defaultdict
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.comparison import SCENARIOS, run_trials
from streamer.columnar.serialization import load_deferred
from streamer.engine.aggregate.partial import SegmentRows
from streamer.engine.engine import Engine
from streamer.engine.experiments.comparison import AbTest
from streamer.engine.experiments.statistics import compute_critical_value
from streamer.engine.metrics.plan import MetricPlan
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from tests.events import make_step

START_MS = 20_000 * DAY_MS
CONTROL, VARIANT = ARMS = (1, 2)  # segment indices
BUCKET_COUNT = 32


class ScoredList(NamedTuple):
    timestamp: int
    arm: int
    bucket: int
    novelty: float | None


def compute_difference(lists, presummed=False):
    """Returns AbTest's Difference in novelty, or None. With `presummed`, a row is the sum of one minute's bucket."""
    settings = Settings.parse(control="a", labels="model", enabled_metrics="novelty")
    plan = MetricPlan(settings)
    ab_test = AbTest(settings, plan)
    for arm, model in ((CONTROL, "a"), (VARIANT, "b")):
        ab_test.admit_segment(arm, {"model": model}, get_first_timestamp(lists, arm))
    sums_by_key = {}
    for index, (timestamp, arm, bucket, novelty) in enumerate(sorted(lists, key=lambda row: row.timestamp)):
        key = (timestamp - timestamp % MINUTE_MS, arm, bucket) if presummed else (timestamp, arm, bucket, index)
        sums = sums_by_key.setdefault(key, np.zeros((2, len(plan.served.columns))))
        sums[:, 0] += 1
        sums[:, plan.served.metric_indices["novelty"]] += (0, 0) if novelty is None else (novelty, 1)
    timestamps, arms, buckets = np.array([key[:3] for key in sums_by_key]).T
    row_sums = np.array(list(sums_by_key.values()))
    rows = SegmentRows(timestamps.copy(), arms.astype(np.int32), buckets.astype(np.uint8), row_sums)
    ab_test.add_lists(rows, rows[:0])
    return next(iter(ab_test.build_report()), None)


def get_first_timestamp(lists, arm):
    return min(row.timestamp for row in lists if row.arm == arm)


def generate_lists(seed, start_ms, minute_count, lists_per_minute, variant_share=0.5, control_mean=0.0, effect=0.0):
    """Returns lists whose novelty is normal with variance 1, or missing for a tenth of them."""
    rng = random.Random(seed)
    lists = []
    for _ in range(int(minute_count * lists_per_minute)):
        is_variant = rng.random() < variant_share
        novelty = rng.gauss(control_mean + effect * is_variant, 1) if rng.random() < 0.9 else None
        timestamp = start_ms + rng.randrange(minute_count * MINUTE_MS)
        lists.append(ScoredList(timestamp, VARIANT if is_variant else CONTROL, rng.randrange(BUCKET_COUNT), novelty))
    return lists


def has_both_arms(lists):
    return {row.arm for row in lists} == set(ARMS)


def stratify_naively(lists):
    """Yields the lists with a value in each stratum, including the last one, which is still open."""
    first_shared_minute = max(get_first_timestamp(lists, arm) for arm in ARMS) // MINUTE_MS
    lists_by_minute = defaultdict(list)
    for row in lists:
        lists_by_minute[row.timestamp // MINUTE_MS].append(row)
    run = []
    stratum = []
    for minute in sorted(minute for minute in lists_by_minute if minute >= first_shared_minute):
        if len(run) >= 50 or (run and minute - run[0].timestamp // MINUTE_MS >= 24 * 60):
            run = []
        run += lists_by_minute[minute]
        if has_both_arms(run):
            stratum += run
            run = []
        if all(sum(row.arm == arm for row in stratum) >= 30 for arm in ARMS):
            yield [row for row in stratum if row.novelty is not None]
            stratum = []
    yield [row for row in stratum if row.novelty is not None]


def estimate_naively(strata, omitted_bucket=None):
    """Returns the weighted mean of the differences, that of the control's means, and the total weight."""
    weights, differences, control_means = [], [], []
    for stratum in strata:
        control, variant = (
            [row.novelty for row in stratum if row.arm == arm and row.bucket != omitted_bucket] for arm in ARMS
        )
        if control and variant:
            weights.append(len(control) * len(variant) / (len(control) + len(variant)))
            differences.append(np.mean(variant) - np.mean(control))
            control_means.append(np.mean(control))
    return np.average(differences, weights=weights), np.average(control_means, weights=weights), sum(weights)


def compute_pooled_mean_square(strata):
    """Returns the between-bucket mean square, pooled over each arm of each stratum."""
    sum_of_squares = 0
    degrees_of_freedom = 0
    for arm_lists in ([row for row in stratum if row.arm == arm] for stratum in strata for arm in ARMS):
        arm_mean = np.mean([row.novelty for row in arm_lists])
        buckets = {row.bucket for row in arm_lists}
        for bucket in buckets:
            values = [row.novelty for row in arm_lists if row.bucket == bucket]
            sum_of_squares += len(values) * (np.mean(values) - arm_mean) ** 2
        degrees_of_freedom += len(buckets) - 1
    return sum_of_squares / degrees_of_freedom


@pytest.mark.parametrize(
    ("minute_count", "lists_per_minute", "variant_share"), [(30, 60, 0.5), (3000, 0.3, 0.5), (200, 30, 0.02)]
)
@pytest.mark.parametrize("presummed", [False, True])
def test_interval_equals_naive_stratified_jackknife(minute_count, lists_per_minute, variant_share, presummed):
    lists = generate_lists(1, START_MS, minute_count, lists_per_minute, variant_share, effect=0.3)
    strata = list(filter(has_both_arms, stratify_naively(lists)))
    difference, control_mean, total_weight = estimate_naively(strata)
    replicates = [estimate_naively(strata, bucket)[0] for bucket in range(BUCKET_COUNT)]
    jackknife_variance = (1 - 1 / BUCKET_COUNT) * sum((replicate - difference) ** 2 for replicate in replicates)
    independent_variance = compute_pooled_mean_square(strata) / total_weight
    control_sizes, variant_sizes = (
        np.bincount([row.bucket for stratum in strata for row in stratum if row.arm == arm]) for arm in ARMS
    )
    effective_bucket_count = min(sizes.sum() ** 2 / (sizes**2).sum() for sizes in (control_sizes, variant_sizes))
    standard_error = math.sqrt(max(jackknife_variance, independent_variance))
    half_width = standard_error * compute_critical_value(total_weight, effective_bucket_count - 1)

    interval = (difference - half_width, difference + half_width)
    expected = (difference, *interval, control_mean, variant_sizes.sum(), control_sizes.sum())
    assert astuple(compute_difference(lists, presummed))[3:] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(("total_weight", "degrees_of_freedom"), [(50, 31), (5000, 31), (1e6, 12.5)])
def test_likelihood_ratio_is_twenty_at_the_critical_value(total_weight, degrees_of_freedom):
    scaled_square = compute_critical_value(total_weight, degrees_of_freedom) ** 2 / degrees_of_freedom
    prior_share = 50 / (50 + total_weight)
    kernel_ratio = (1 + scaled_square) / (1 + prior_share * scaled_square)
    assert math.sqrt(prior_share) * kernel_ratio ** ((degrees_of_freedom + 1) / 2) == pytest.approx(20)


def test_periods_with_a_single_arm_are_excluded():
    both_arms = generate_lists(1, START_MS, 30, 60) + generate_lists(2, START_MS + 2 * HOUR_MS, 30, 60)
    before = generate_lists(3, START_MS - DAY_MS, 24 * 60, 2, variant_share=0, control_mean=50)
    between = generate_lists(4, START_MS + HOUR_MS, 30, 60, variant_share=0, control_mean=50)
    after = generate_lists(5, START_MS + 3 * HOUR_MS, 60, 60, variant_share=1, control_mean=-50)
    assert compute_difference(before + both_arms + between + after) == compute_difference(both_arms)


def test_change_of_traffic_split_is_not_significant():
    before_ramp_up = generate_lists(1, START_MS, 60, 60, variant_share=0.05)
    after_ramp_up = generate_lists(2, START_MS + HOUR_MS, 60, 60, variant_share=0.5, control_mean=5)
    difference = compute_difference(before_ramp_up + after_ramp_up)
    assert -0.3 < difference.low < 0 < difference.high < 0.3


def test_real_effect_is_significant():
    difference = compute_difference(generate_lists(1, START_MS, 60, 100, effect=0.3))
    assert 0 < difference.low < 0.3 < difference.high


def test_rounding_error_is_not_significant():
    lists = generate_lists(1, START_MS, 60, 100, variant_share=0.2)
    difference = compute_difference([row._replace(novelty=0.1) for row in lists])
    assert difference.low < 0 < difference.high


def test_single_bucket_gives_no_interval():
    lists = generate_lists(1, START_MS, 60, 100, effect=3)
    assert compute_difference([row._replace(bucket=7) for row in lists]) is None


@pytest.mark.parametrize("scenario", [SCENARIOS[0], SCENARIOS[3], SCENARIOS[4]], ids=lambda scenario: scenario.name)
@pytest.mark.slow
def test_false_positive_rate_is_bounded_under_continuous_monitoring(scenario):
    is_false_positive, _ = run_trials(scenario, 1, np.random.default_rng(0))
    _, z_test_rate, _, confidence_sequence_rate = is_false_positive.mean(axis=1)
    assert confidence_sequence_rate <= 0.05 < z_test_rate


def generate_events(seed, models="abc"):
    """Returns three hours of events. Model c serves rarer items, and model b has the surface mail instead of cart."""
    rng = random.Random(seed)
    events = []
    for timestamp in sorted(START_MS + rng.randrange(3 * HOUR_MS) for _ in range(2500)):
        user = f"u{rng.randrange(300)}"
        model = rng.choice(models)
        items = [f"i{int(rng.paretovariate(0.7)) + 5 * (model == 'c')}" for _ in range(4)]
        surface = rng.choice(["home", "cart"] if model != "b" else ["home", "mail"])
        events.append({"timestamp": timestamp, "user_id": user, "items": items, "model": model, "surface": surface})
        item = items[0] if rng.random() < 0.2 else f"i{int(rng.paretovariate(0.7))}"
        events.append({"timestamp": timestamp + 1, "user_id": user, "item_id": item})
    return events


def replay_events(events, step_boundaries, settings, restart_settings=None):
    """Returns the final differences. With `restart_settings`, the engine restarts from a checkpoint after each step."""
    engine = Engine(settings)
    step_start = 0
    for watermark in [*step_boundaries, START_MS + 4 * HOUR_MS]:
        engine.apply_step(
            make_step([event for event in events if step_start <= event["timestamp"] < watermark], watermark)
        )
        engine.build_report()
        step_start = watermark
        if restart_settings:
            checkpoint = load_deferred(engine.create_checkpoint())
            engine = Engine(restart_settings)
            engine.restore(checkpoint)
    return engine.build_report().differences


def test_variant_is_paired_with_the_control_that_shares_its_other_labels():
    settings = Settings.parse(control="a", fresh_for="10m")
    differences = replay_events(generate_events(1), [], settings)
    variants = [("b", "home"), ("c", "cart"), ("c", "home")]
    expected = [(*labels, metric) for labels in variants for metric in MetricPlan(settings).list_metrics]
    assert [(*difference.labels.values(), difference.metric) for difference in differences] == expected
    assert [difference.low > 0 for difference in differences if difference.metric == "novelty"] == [False, True, True]


def test_variant_label_selects_the_label_to_compare():
    differences = replay_events(generate_events(1), [], Settings.parse(control="home", variant_label="surface"))
    variants = {tuple(difference.labels.values()) for difference in differences}
    assert variants == {("a", "cart"), ("b", "mail"), ("c", "cart")}


@pytest.mark.parametrize(
    "eviction_settings", [{}, {"max_segments": 4, "windows": "1s", "feedback_window": "1s", "feedback_grace": 0}]
)
@pytest.mark.slow
def test_differences_are_independent_of_steps_and_restarts(eviction_settings):
    settings = Settings.parse(control="a", **eviction_settings)
    events = generate_events(2)
    step_boundaries = sorted(random.Random(3).sample(range(START_MS, START_MS + 3 * HOUR_MS), 15))
    expected = [astuple(difference) for difference in replay_events(events, [], settings)]
    assert expected or eviction_settings
    for restart_settings in (None, settings):
        actual = list(map(astuple, replay_events(events, step_boundaries, settings, restart_settings)))
        assert [fields[:3] for fields in actual] == [fields[:3] for fields in expected]
        np.testing.assert_allclose([fields[3:] for fields in actual], [fields[3:] for fields in expected], 1e-9)


@pytest.mark.parametrize("previous_control", [None, "c"])
def test_control_set_at_a_restart_counts_lists_from_the_restart(previous_control):
    events = generate_events(4)
    settings = Settings.parse(control="a")
    restarted = replay_events(events, [START_MS + HOUR_MS], Settings.parse(control=previous_control), settings)
    uninterrupted = replay_events(events, [], settings)
    assert restarted[0].labels == uninterrupted[0].labels
    assert restarted[0].lists / uninterrupted[0].lists == pytest.approx(2 / 3, abs=0.1)


def test_variant_that_reuses_an_evicted_segment_inherits_no_sums():
    settings = Settings.parse(control="a", windows="5m", max_segments=2)
    events = generate_events(5, models="ab")
    for event in events:
        event["surface"] = "home"
        if event.get("model") == "b" and event["timestamp"] > START_MS + HOUR_MS:
            event["model"] = "a" if event["timestamp"] < START_MS + 2 * HOUR_MS else "new"
    differences = replay_events(events, [], settings)
    assert {difference.labels["model"] for difference in differences} == {"new"}
    assert 0.9 < differences[0].lists / sum(event.get("model") == "new" for event in events) <= 1


def test_no_sums_are_kept_without_a_control():
    engine = Engine(Settings())
    engine.apply_step(make_step(generate_events(1), START_MS + DAY_MS))
    assert engine.build_report().differences == ()
    assert engine.create_checkpoint().aggregator.ab_test.stages == {}


def test_control_requires_variant_label_among_labels():
    with pytest.raises(StreamerError, match="set variant_label"):
        Engine(Settings.parse(control="a", labels="arm"))
