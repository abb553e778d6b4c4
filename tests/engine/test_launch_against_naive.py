"""Outcomes, shadow models and labels match the naive reference on random logs, in any order and across restarts."""

import random
from collections import Counter, defaultdict
from statistics import mean

import pytest

from streamer.model.report import UNBOUNDED_WINDOW
from streamer.settings.values import SECOND_MS
from tests import naive
from tests.driver import Driver
from tests.engine.test_against_naive import (
    assert_same_scores,
    make_random_log,
    make_random_settings,
    send_out_of_order,
    split_log,
)

SEEDS = range(40)


def run_worker(log, rng, **settings):
    driver = Driver(partition_count=rng.randint(1, 3), **settings)
    send_out_of_order(driver, log, rng)
    driver.finish(max(event["timestamp"] for event in log) + 1)
    return driver


def drop_simultaneous_shown_lists(log):
    """Keeps one shown list for group user and timestamp, since otherwise a shadow list's partner is ambiguous."""
    shown = {}
    for event in log:
        if event.get("model") == "A":
            shown.setdefault((event["user_id"], event["timestamp"]), event)
    return [event for event in log if event.get("model") != "A" or shown[event["user_id"], event["timestamp"]] is event]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_outcomes_match_the_reference(seed):
    rng = random.Random(seed)
    log = make_random_log(rng)
    config, settings = make_random_settings(rng)
    windows = {"order": rng.choice([1, 5, 40]) * SECOND_MS, "review": rng.choice([3, 500]) * SECOND_MS}
    lists, interactions = split_log(log)
    for event in interactions:
        if event["kind"] != naive.ERASURE:
            event |= {"outcomes": rng.sample(list(windows), rng.randint(0, 2)), "value": rng.randrange(-2, 50) / 4}
    config.shadow_models = rng.choice([(), (), ("B",)])
    outcomes = {name: {"events": [name], "window": f"{window}ms"} for name, window in windows.items()}
    report = run_worker(
        log, rng, **settings, outcomes=outcomes, shadow_models=config.shadow_models
    ).engine.build_report()

    expected = defaultdict(list)
    for event in interactions:
        for name in event.get("outcomes", ()):
            if credited := naive.credit_outcome(event, windows[name], lists, interactions, config):
                expected[name, *credited].append(event["value"])
    actual = {
        (sums.outcome, segment.labels["model"], sums.kind): (sums.outcomes, sums.value)
        for segment in report.segments
        for sums in segment.outcomes
        if sums.outcomes
    }
    assert actual == {key: (len(values), sum(values)) for key, values in expected.items()}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_shadow_scores_match_the_reference(seed):
    rng = random.Random(seed)
    log = drop_simultaneous_shown_lists(make_random_log(rng))
    config, settings = make_random_settings(rng)
    config.shadow_models = ("B",)
    assert_same_scores(run_worker(log, rng, **settings, shadow_models="B").rows, log, config)


@pytest.mark.parametrize("seed", SEEDS[:15])
@pytest.mark.slow
def test_user_activity_labels_match_the_reference(seed):
    rng = random.Random(seed)
    log = make_random_log(rng)
    config, settings = make_random_settings(rng)
    driver = run_worker(log, rng, **settings, labels="model,surface,user_activity")
    lists, interactions = split_log(log)
    expected = Counter((event["model"], naive.classify_user_activity(event, interactions, config)) for event in lists)
    segments = driver.engine.build_report().segments
    actual = {(segment.labels["model"], segment.labels["user_activity"]): segment.lists for segment in segments}
    assert actual == expected


@pytest.mark.parametrize("seed", SEEDS[:15])
@pytest.mark.slow
def test_item_group_metrics_match_the_reference(seed):
    rng = random.Random(seed)
    log = make_random_log(rng)
    config, settings = make_random_settings(rng)
    lists, interactions = split_log(log)
    for event in log:
        if "items" in event:
            event["sources"] = [f"s{(len(item) + rank) % 3}" for rank, item in enumerate(event["items"])]
    report = run_worker(log, rng, **settings, item_labels="source").engine.build_report()

    rows = [
        (event["model"], event["sources"][event["items"].index(item)], values)
        for event in lists
        for item, values in naive.score_items(event, interactions, config).items()
    ]
    expected = {}
    for model, source in {row[:2] for row in rows}:
        group_values = [values for *key, values in rows if key == [model, source]]
        expected[model, source, "exposure_share"] = len(group_values) / sum(row[0] == model for row in rows)
        for name in ("novelty", "precision"):
            if metric_values := [values[name] for values in group_values if name in values]:
                expected[model, source, name] = mean(metric_values)
    actual = {
        (group.labels["model"], group.group, name): getattr(group, name)
        for group in report.groups
        for name in ("exposure_share", "novelty", "precision")
        if group.window == UNBOUNDED_WINDOW and getattr(group, name) is not None
    }
    assert actual == pytest.approx(expected)
