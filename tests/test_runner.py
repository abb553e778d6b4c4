"""The runner's threads change no result, and their number follows the CPU limit."""

import random
import threading

import pytest

from streamer.engine.engine import Engine
from streamer.event_time.reorder_buffer import STEP_EVENTS
from streamer.runtime import executor
from streamer.runtime.executor import MAX_STEPS_IN_FLIGHT
from streamer.runtime.resources import count_usable_cores
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from tests.driver import START_MS, make_interaction, make_recommendation
from tests.events import collect_score_rows, make_step


def test_a_lagging_report_is_as_of_the_latest_aggregated_step():
    step_size = STEP_EVENTS // 8  # the smallest step that runs on the executor's threads
    steps = []
    for start in range(0, 4 * step_size, step_size):
        end = start + step_size
        clicks = [make_interaction(str(offset % 999), str(offset // 50), offset) for offset in range(start, end)]
        steps.append(make_step([*clicks, make_recommendation("1", [str(start // 50)], start + 99)], START_MS + end))
    reference_engine = Engine(Settings())
    engine = Engine(Settings())
    scoring_permits = threading.Semaphore(0)
    results = []

    def score_when_permitted(*arguments, score=engine.scorer.score_step):
        assert scoring_permits.acquire(timeout=60)
        return score(*arguments)

    engine.scorer.score_step = score_when_permitted
    with Runner(engine) as runner:
        runner.on_result = results.append
        for index, step in enumerate(steps):
            runner.buffer.add(step.interactions)
            runner.buffer.add(step.lists)
            if index >= MAX_STEPS_IN_FLIGHT:
                scoring_permits.release()
            runner.start_next_step(step.watermark)
            if index >= MAX_STEPS_IN_FLIGHT:
                reference_engine.apply_step(steps[index - MAX_STEPS_IN_FLIGHT])
                assert len(results) == index + 1 - MAX_STEPS_IN_FLIGHT
                assert runner.build_report(may_lag=True) == reference_engine.build_report()
        scoring_permits.release(MAX_STEPS_IN_FLIGHT)
        for step in steps[-MAX_STEPS_IN_FLIGHT:]:
            reference_engine.apply_step(step)
        assert runner.build_report() == reference_engine.build_report()


def test_scores_are_identical_for_any_core_count(monkeypatch):
    rng = random.Random(0)
    items = [str(int(rng.paretovariate(0.3)) % 900) for _ in range(5000)]
    events = [make_interaction(str(rng.randrange(200)), rng.choice(items), offset) for offset in range(9000)]
    events += [
        make_recommendation(str(rng.randrange(200)), rng.sample(items, 30), offset) for offset in range(0, 9000, 20)
    ]
    step = make_step(events, START_MS + 9000)
    results = []
    for core_count in (1, 4, 64):
        monkeypatch.setattr(executor, "count_usable_cores", lambda core_count=core_count: core_count)
        with Runner(Engine(Settings.parse(history="5s"))) as runner:
            scores = []
            runner.on_result = lambda result, scores=scores: scores.extend(result.scores)
            runner.buffer.add(step.interactions)
            runner.buffer.add(step.lists)
            threads_before = set(threading.enumerate())
            runner.advance_watermark(step.watermark, is_final=True)
            new_threads = set(threading.enumerate()) - threads_before
            assert any(thread.name.startswith("pairs") for thread in new_threads) == (core_count > 1)
            results.append((collect_score_rows(runner.plan, scores), runner.build_report().size.pairs))
    assert len(results[0][0]) == 450
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("membership", "files", "expected_core_count"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_cgroup_cpu_quota_limits_the_core_count(tmp_path, monkeypatch, membership, files, expected_core_count):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert count_usable_cores(tmp_path, tmp_path / "membership") == expected_core_count
