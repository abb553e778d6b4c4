import numpy as np
import orjson
import pytest

from streamer import simulator
from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.model.events import Step
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.simulator import Simulator, TrafficProfile, encode_messages

START_MS = 20_454 * DAY_MS
SMALL_SHOP = TrafficProfile(user_count=2000, item_count=500, lists_per_minute=2000)


def drain(traffic, step_ends):
    batches = [traffic.advance(end) for end in step_ends]
    return [
        [message for batch in stream for message in encode_messages(batch)] for stream in zip(*batches, strict=True)
    ]


@pytest.mark.slow
def test_events_do_not_depend_on_step_sizes_or_on_when_an_incident_is_staged():
    middle, end = START_MS + 5 * MINUTE_MS, START_MS + 10 * MINUTE_MS
    incidents = [simulator.FallbackTraffic(middle, share=0.3), simulator.Crawler(middle), simulator.Echo(middle)]
    expected = drain(Simulator(1, START_MS, SMALL_SHOP, incidents), [end])

    traffic = Simulator(1, START_MS, SMALL_SHOP)
    before = drain(traffic, [*range(START_MS, middle, 7001), middle])
    traffic.add_incidents(*incidents)
    after = drain(traffic, [*range(middle, middle + 3000, 100), end])
    assert [first + second for first, second in zip(before, after, strict=True)] == expected
    assert drain(Simulator(2, START_MS, SMALL_SHOP, incidents), [end]) != expected


def test_clicks_follow_the_lists_that_they_name():
    interactions, lists = (
        map(orjson.loads, stream) for stream in drain(Simulator(1, START_MS, SMALL_SHOP), [START_MS + 300_000])
    )
    by_request = {recommendation["request_id"]: recommendation for recommendation in lists}
    clicks = [interaction for interaction in interactions if interaction["event"] == "click"]
    assert len(clicks) > 1000
    for click in clicks:
        recommendation = by_request[click["request_id"]]
        assert click["item_id"] in recommendation["items"]
        assert click["user_id"] == recommendation["user_id"]
        assert 0 < click["timestamp"] - recommendation["timestamp"] < 5 * MINUTE_MS


def test_a_stall_leaves_only_lists_and_a_rename_changes_one_model():
    incidents = [simulator.Stall(START_MS), simulator.Rename(START_MS, "als-2", model="als")]
    interactions, lists = drain(Simulator(1, START_MS, SMALL_SHOP, incidents), [START_MS + MINUTE_MS])
    assert not interactions
    assert {orjson.loads(recommendation)["model"] for recommendation in lists} == {"trending", "als-2", "explorer"}


def test_an_unknown_model_is_refused():
    with pytest.raises(StreamerError, match="choose from trending, als, explorer"):
        Simulator(1, START_MS, SMALL_SHOP, [simulator.Echo(START_MS, model="mf")])


def measure_last_hour(metric, *incidents):
    engine, end = Engine(Settings()), START_MS + DAY_MS
    engine.apply_step(Step(*Simulator(1, START_MS, incidents=incidents).advance(end), end))
    return engine.build_report().segments[0].rolling["1h"][metric]


@pytest.mark.parametrize(
    ("incident", "metric", "ratio", "tolerance"),
    [
        (simulator.NoveltyShift(START_MS + 23 * HOUR_MS, -0.3), "novelty", 0.7, 0.04),
        (simulator.NoveltyShift(START_MS + 23 * HOUR_MS, 0.15), "novelty", 1.15, 0.04),
        (simulator.BestsellerFallback(START_MS + 23 * HOUR_MS), "novelty", 0.5, 0.1),
        (simulator.Echo(START_MS + 23 * HOUR_MS), "unexpectedness", 0.5, 0.07),
        (simulator.FewerClicks(START_MS + 22 * HOUR_MS), "serendipity", 0.5, 0.1),
        (simulator.Crawler(START_MS + 22 * HOUR_MS), "novelty", 1.15, 0.05),
    ],
)
@pytest.mark.slow
def test_incidents_have_about_their_stated_size(incident, metric, ratio, tolerance):
    assert np.isclose(measure_last_hour(metric, incident) / measure_last_hour(metric), ratio, atol=tolerance)
