"""A new segment is compared with the one that it replaces, whichever label differs."""

import pytest

from tests.drift.harness import NOON, filter_critical
from tests.drift.site_harness import SiteHarness, Stream, select_transitions
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS

OLD = ("als", "home", "1")
NEW = ("als", "home", "2")


def start_site(label, seed=0):
    streams = {OLD: Stream(lists_per_visit=2), ("als", "cart", "1"): Stream(novelty=2)}
    harness = SiteHarness(streams, seed, labels=f"model,surface,{label}")
    assert not harness.run_for(3 * DAY_MS + NOON)
    return harness


@pytest.mark.parametrize("label", ["version", "build"])
@pytest.mark.parametrize(
    ("fields", "metric"),
    [({"novelty": 2.4}, "novelty"), ({"empty_share": 1}, "empty_share"), ({"length": 2}, "list_length")],
)
@pytest.mark.slow
def test_a_bad_deploy_is_critical_within_ten_minutes(label, fields, metric):
    harness = start_site(label)
    harness.streams[OLD].rate = 0
    harness.streams[NEW] = Stream(lists_per_visit=2, **fields)
    assert select_transitions(harness.run_for(10 * MINUTE_MS), NEW, metric)[-1:] == ["critical"]
    assert "resolved" not in select_transitions(harness.run_for(DAY_MS), NEW, metric)


@pytest.mark.parametrize("label", ["version", "build"])
def test_good_deploys_do_not_alert_and_keep_the_segment_monitored(label):
    harness = start_site(label)
    for version in range(2, 12):
        del harness.streams["als", "home", str(version - 1)]
        harness.streams["als", "home", str(version)] = Stream(lists_per_visit=2)
        assert not harness.run_for(5 * HOUR_MS)
        assert harness.get_verdict(("als", "home", str(version)), "novelty").drift == 0


def test_a_canary_of_a_new_version_is_compared_while_the_old_one_goes_on():
    harness = start_site("version")
    harness.streams[NEW] = Stream(rate=0.5, novelty=2.4)
    assert select_transitions(harness.run_for(30 * MINUTE_MS), NEW, "novelty")[-1:] == ["critical"]


def test_a_new_surface_is_not_compared_with_those_that_go_on():
    harness = start_site("version")
    harness.streams["als", "checkout", "1"] = Stream(novelty=1, length=3, empty_share=0.4)
    assert not filter_critical(harness.run_for(2 * DAY_MS))


def test_a_replacement_depends_neither_on_batches_nor_on_restarts():
    results = []
    for split_count in (0, 30):
        harness = start_site("build")
        harness.streams[OLD].rate = 0
        harness.streams[NEW] = Stream(novelty=2.4, length=3)
        results.append(harness.run_for(30 * MINUTE_MS, split_count))
    assert results[0] == results[1] != []
