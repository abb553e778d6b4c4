"""Restoring a checkpoint under changed settings."""

import pytest

from streamer.errors import StreamerError
from tests import naive
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS, Driver, make_interaction, make_recommendation
from tests.engine.test_time import advance_streams

LOG = [make_interaction(f"u{user}", f"i{item}", user * MINUTE_MS + item) for user in range(9) for item in range(user)]


@pytest.fixture
def driver():
    """A driver with some history, one settled list and one open list."""
    driver = Driver(profile_size=2)
    driver.send(
        *LOG, make_recommendation("u5", ["i1", "i7"], 10 * MINUTE_MS), make_recommendation("u5", ["i2"], 25 * MINUTE_MS)
    )
    advance_streams(driver, 30 * MINUTE_MS)
    return driver


@pytest.mark.parametrize(
    ("changed_settings", "rules"),
    [
        ({"profile_size": 5}, naive.Config(profile_size=5)),
        ({"profile_size": 1}, naive.Config(profile_size=1)),
        ({"history": "27m"}, naive.Config(profile_size=2, history=27 * MINUTE_MS)),
        ({"history": "all"}, naive.Config(profile_size=2)),
    ],
)
def test_a_different_profile_size_or_history_keeps_the_state(driver, changed_settings, rules):
    driver.restart(**changed_settings)
    probe = make_recommendation("u6", ["i0", "i7", "i4"], 31 * MINUTE_MS)
    driver.send(probe)
    driver.finish(START_MS + HOUR_MS)
    expected = naive.score_list(probe, [*LOG, make_interaction("filler", "filler", 30 * MINUTE_MS)], rules)
    assert {name: driver.rows[-1][name] for name in expected} == pytest.approx(expected)


def test_new_windows_are_filled_from_the_previous_ones(driver):
    before = driver.engine.build_report().segments[0]
    driver.restart(windows="1h,2h,7d")
    after = driver.engine.build_report().segments[0]
    assert after.totals == before.totals
    assert [after.rolling[window] for window in ("1h", "2h", "7d")] == [pytest.approx(before.rolling["1h"])] * 3


def test_changing_the_enabled_metrics_keeps_the_sums_of_the_remaining_ones(driver):
    before = driver.engine.build_report().segments[0].totals
    driver.restart(enabled_metrics="unseen_share,precision")
    driver.restart(enabled_metrics="all")
    after = driver.engine.build_report().segments[0].totals
    assert (after["unseen_share"], after["novelty"]) == (before["unseen_share"], (0, 0))


@pytest.mark.parametrize("changed_settings", [{"labels": "model"}, {"interactions_topic": "clicks"}, {"top_k": 1}])
def test_settings_that_redefine_the_metrics_are_refused_with_a_suggestion(driver, changed_settings):
    with pytest.raises(StreamerError, match=f"{next(iter(changed_settings))} was .* --keep-history"):
        driver.restart(**changed_settings)


def test_keep_history_retains_the_history_and_resets_the_sums(driver):
    size = driver.engine.build_report().size
    driver.restart(top_k=1, keep_history=True)
    assert (driver.engine.build_report().size[:4], driver.engine.build_report().segments) == (size[:4], ())
    driver.send(make_recommendation("u5", ["i1", "i7"], HOUR_MS))
    advance_streams(driver, DAY_MS)
    assert driver.engine.build_report().segments[0].totals["unseen_share"] == (0, 1)
