"""Which lists are deploys, and which alerts and incidents name one."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from streamer.columnar.columns import StringArray
from streamer.engine import deploys
from streamer.engine.engine import Engine
from streamer.model.drift import Deploy
from streamer.model.events import LABEL_SEPARATOR, InteractionBatch, Step
from streamer.settings import Settings
from streamer.simulator import BestsellerFallback, Simulator
from streamer.web.exposition import render_exposition
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, START_MS, make_recommendation, round_trip_archive
from tests.events import make_recommendation_batch, set_versions
from tests.worker.process import parse_scrape

LIST_INTERVAL_MS = 15 * SECOND_MS
ONSET_MS = START_MS + 30 * HOUR_MS


def make_lists(versions, start_ms=0, **labels):
    """Returns a list for each of `versions`, four in a minute."""
    return [
        make_recommendation(f"u{index}", "ab", start_ms + index * LIST_INTERVAL_MS, version=version, **labels)
        for index, version in enumerate(versions)
    ]


def restart_engine(engine):
    restored = Engine(engine.settings)
    restored.restore(round_trip_archive(engine.create_checkpoint()))
    return restored


def apply_lists(lists, step_edges=(), **settings):
    """Applies `lists` in steps that end at the timestamps `step_edges`, with a restart after each."""
    engine = Engine(Settings.parse(**settings))
    for start, end in pairwise([0, *step_edges, max(event["timestamp"] for event in lists) + 1]):
        batch = make_recommendation_batch(
            [event for event in lists if start <= event["timestamp"] < end], engine.settings.labels
        )
        engine.apply_step(Step(InteractionBatch.empty(), batch, end))
        engine = restart_engine(engine)
    return engine


def find_deploys(versions, **settings):
    """Returns the index in `versions` and the version of each deploy."""
    report = apply_lists(make_lists(versions), **settings).build_report()
    return [((deploy.time - START_MS) // LIST_INTERVAL_MS, deploy.version) for deploy in report.deploys]


def test_the_first_version_and_a_missing_version_are_no_deploys():
    assert find_deploys([""] * 50 + ["a"] * 50 + [""] * 500 + ["a"] * 50 + ["b"]) == [(650, "b")]


@pytest.mark.parametrize("labels", ["model,surface", "model,version", "version", ""])
def test_a_deploy_a_rollback_and_a_second_attempt_are_three_deploys(labels):
    versions = ["a"] * 100 + ["b"] * 40 + ["a"] * 100 + ["b"] * 5
    assert find_deploys(versions, labels=labels) == [(100, "b"), (140, "a"), (240, "b")]


@pytest.mark.parametrize("seed", range(5))
def test_a_rolling_deploy_is_one_deploy_and_its_rollback_is_another(seed):
    rng = random.Random(seed)
    rollout = [rng.choices("ab", [300 - index, index])[0] for index in range(300)]
    versions = ["a"] * 100 + rollout + ["b"] * 1000 + [{"a": "b", "b": "a"}[version] for version in rollout]
    assert find_deploys(versions) == [(versions.index("b"), "b"), (versions.index("a", 1400), "a")]


def test_a_canary_with_one_list_in_a_hundred_is_one_deploy():
    versions = ["a", *random.Random(0).choices("ab", [99, 1], k=10_000)]
    assert find_deploys(versions) == [(versions.index("b"), "b")]


def test_a_night_without_lists_is_no_deploy():
    lists = [*make_lists("ab" * 50), *make_lists("ab" * 50, start_ms=10 * HOUR_MS)]
    assert len(apply_lists(lists).build_report().deploys) == 1


def test_each_segment_has_separate_versions():
    lists = [*make_lists("aab", model="als"), *make_lists("bbb", model="knn")]
    expected = Deploy(START_MS + 2 * LIST_INTERVAL_MS, {"model": "als", "surface": "unknown"}, "b")
    assert apply_lists(lists).build_report().deploys == (expected,)


def test_a_different_version_in_every_list_gives_bounded_state_and_series():
    engine = apply_lists(make_lists(map(str, range(5000))))
    report = engine.build_report()
    assert len(report.deploys) == deploys.VERSIONS_PER_SCOPE - 1
    assert engine.create_checkpoint().aggregator.deploys.versions.shape == (1, deploys.VERSIONS_PER_SCOPE)
    assert render_exposition(report, {}).count(b"\nstreamer_deploy_timestamp_seconds{") == 1


def test_only_the_latest_deploys_are_kept():
    found = find_deploys([str(index // 40) for index in range(4000)])
    assert [version for _, version in found] == list(map(str, range(100 - deploys.MAX_DEPLOYS_PER_SCOPE, 100)))


def test_an_evicted_segment_loses_its_deploys():
    lists = [*make_lists("ab", model="als"), *make_lists("cd", start_ms=2 * DAY_MS, model="knn")]
    assert [deploy.version for deploy in apply_lists(lists, max_segments=1).build_report().deploys] == ["d"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_deploys_depend_on_neither_steps_nor_restarts_nor_the_order_of_simultaneous_lists(seed):
    rng = random.Random(seed)
    lists = []
    for model in ("als", "knn"):
        for period in range(20):
            versions = rng.choices(rng.sample(["", "a", "b", "c", "release-2026-01-01"], 2), k=100)
            lists += make_lists(versions, start_ms=period * HOUR_MS, model=model)
    lists = [event | {"timestamp": event["timestamp"] // MINUTE_MS * MINUTE_MS} for event in lists]
    expected = apply_lists(lists).build_report().deploys
    assert len(expected) > 10
    rng.shuffle(lists)
    step_edges = sorted(rng.sample(range(START_MS, START_MS + 19 * HOUR_MS), 8))
    assert apply_lists(lists, step_edges).build_report().deploys == expected


def simulate_fallback(deployed_at, model="als", labels="model,surface"):
    """Returns the alerts and the report for a fallback of als at ONSET_MS. `model` has a deploy at `deployed_at`."""
    end = ONSET_MS + 20 * MINUTE_MS
    simulator = Simulator(1, START_MS, incidents=[BestsellerFallback(ONSET_MS, model="als")])
    engine = Engine(Settings.parse(labels=labels, enabled_metrics="novelty"))
    alerts = []
    for watermark in (ONSET_MS + MINUTE_MS, end):
        interactions, lists = simulator.advance(watermark)
        segments = np.array(lists.labels.tolist())
        versions = np.where(np.strings.startswith(segments, model) & (lists.time >= deployed_at), "v2", "v1")
        if "version" in labels:
            lists = replace(lists, labels=StringArray.from_strings((segments + LABEL_SEPARATOR + versions).tolist()))
        alerts += engine.apply_step(Step(interactions, set_versions(lists, versions), watermark)).alerts
        engine = restart_engine(engine)
    return alerts, engine.build_report()


def list_incidents(report, model):
    verdicts = [verdict for verdict in report.drift.verdicts if verdict.labels["model"] == model]
    return [incident for verdict in verdicts if verdict.metric == "novelty" for incident in verdict.incidents]


@pytest.mark.parametrize("labels", ["model,surface", "model,surface,version"])
@pytest.mark.slow
def test_an_alert_and_its_incident_name_the_deploy_before_them(labels):
    alerts, report = simulate_fallback(deployed_at=ONSET_MS, labels=labels)
    (deploy,) = report.deploys
    assert (deploy.labels["model"], deploy.version) == ("als", "v2")
    assert alerts and all(alert.preceding_deploy == deploy for alert in alerts)
    (incident,) = list_incidents(report, "als")
    assert incident.preceding_deploy == deploy
    assert incident.cause.remarks[0].startswith("Version v2 was deployed ")
    scrape = parse_scrape(render_exposition(report, {}).decode())
    series_labels = {"metric": "novelty", "model": "als", "preceding_deploy": "v2"}
    assert scrape.sum_series("drift_deploy_timestamp_seconds", **series_labels) == deploy.time / SECOND_MS


@pytest.mark.parametrize(
    ("deployed_at", "model"),
    [(ONSET_MS - 3 * HOUR_MS, "als"), (ONSET_MS + 15 * MINUTE_MS, "als"), (ONSET_MS, "trending")],
    ids=["long before", "afterwards", "another model"],
)
@pytest.mark.slow
def test_an_unrelated_deploy_is_not_named(deployed_at, model):
    _, report = simulate_fallback(deployed_at, model)
    assert len(report.deploys) == 1
    assert [incident.preceding_deploy for incident in list_incidents(report, "als")] == [None]
