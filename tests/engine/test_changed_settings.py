"""Metric values stay correct when a setting changes at a restart, or when the worker reduces the pair sample."""

import random

import pytest

from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from tests.driver import Driver, make_interaction, make_recommendation
from tests.engine.test_time import advance_streams, get_score_rows


def test_a_new_window_does_not_inherit_the_lists_of_a_longer_window():
    driver = Driver(windows="1h", lateness="0")
    driver.send(
        make_interaction("u", "a", -DAY_MS),
        *[make_recommendation("u", "a", minute * MINUTE_MS, model="A") for minute in range(40)],
    )
    driver.send(*[make_recommendation("u", "b", minute * MINUTE_MS, model="A") for minute in range(40, 60)])
    advance_streams(driver, HOUR_MS)
    driver.restart(windows="10m,1h")
    rolling = next(
        segment for segment in driver.runner.build_report().segments if segment.labels["model"] == "A"
    ).rolling
    assert (rolling["10m"]["unseen_share"], rolling["1h"]["unseen_share"]) == (1, pytest.approx(1 / 3))
    assert rolling["10m"]["personalization"] == pytest.approx(0)


def test_history_that_was_shortened_and_restored_counts_as_not_yet_filled():
    driver = Driver(history="10d", lateness="0")
    driver.send(make_interaction("u", "a", 0))
    advance_streams(driver, 20 * DAY_MS)
    filled = []
    for history in ("10d", "2d", "10d"):
        driver.restart(history=history)
        filled.append(driver.runner.build_report().history_filled)
    advance_streams(driver, 21 * DAY_MS)
    assert [*filled, driver.runner.build_report().history_filled] == [1, 1, 0.2, 0.3]


def make_driver_and_lists(user_count, **settings):
    """Returns a driver that has been sent ten clicks for each user, and 500 lists that it has not been sent."""
    rng = random.Random(0)
    driver = Driver(**settings)

    def draw_item():
        return str(int(300 ** rng.random()))

    driver.send(*[make_interaction(str(user), draw_item(), 0) for user in range(user_count) for _ in range(10)])
    lists = [
        make_recommendation(str(rng.randrange(user_count)), [draw_item() for _ in range(5)], SECOND_MS)
        for _ in range(500)
    ]
    return driver, lists


def score_around_resampling(pair_sample):
    """Returns the driver, and the score rows of the same lists before and after the pairs are resampled."""
    driver, lists = make_driver_and_lists(4000)
    driver.send(*lists)
    advance_streams(driver, MINUTE_MS)
    driver.engine.resample_pairs(pair_sample)
    driver.send(*[served | {"timestamp": served["timestamp"] + HOUR_MS} for served in lists])
    advance_streams(driver, DAY_MS)
    return driver, get_score_rows(driver)[: len(lists)], get_score_rows(driver)[len(lists) :]


@pytest.mark.parametrize("pair_sample", [0.5, 0.03])
def test_a_metric_is_reported_after_resampling_only_if_it_stays_within_two_percent(pair_sample):
    driver, before, after = score_around_resampling(pair_sample)
    withheld = driver.runner.build_report().withheld
    reported_metrics = []
    for metric in ("unexpectedness", "unexpectedness_mean", "distance_min", "distance_mean", "diversity", "novelty"):
        old_values = [row[metric] for row in before if row[metric] is not None]
        new_values = [row[metric] for row in after if row[metric] is not None]
        assert bool(new_values) != (metric in withheld)
        if new_values:
            assert sum(new_values) == pytest.approx(sum(old_values), rel=0.02)
            reported_metrics.append(metric)
    assert "unexpectedness" in withheld or pair_sample == 0.5
    assert {"novelty", "distance_mean"} <= set(reported_metrics)
    assert not any(
        withheld.keys() & window.keys()
        for segment in driver.runner.build_report().segments
        for window in segment.rolling.values()
    )


def test_a_configured_pair_sample_withholds_no_metric():
    driver, lists = make_driver_and_lists(1000, pair_sample=0.03)
    driver.send(*lists)
    advance_streams(driver, DAY_MS)
    assert not driver.runner.build_report().withheld
    assert all(row["unexpectedness"] for row in get_score_rows(driver))
