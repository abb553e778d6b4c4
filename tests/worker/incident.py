"""Two days of simulated traffic with an incident that begins and ends, and the results of an uninterrupted run."""

import functools
from itertools import pairwise

import orjson
import pytest

from streamer.engine.engine import Engine
from streamer.model.events import Step
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from streamer.simulator import BestsellerFallback, Simulator, TrafficProfile, encode_messages
from streamer.web.exposition import render_exposition
from streamer.web.json_encoding import serialize_json
from streamer.web.status import build_drift_status
from tests.worker.process import parse_scrape

FIRING_LABELS = {"model": "als", "metric": "novelty"}
_START_MS = 20_003 * DAY_MS
_ONSET_MS = _START_MS + 30 * HOUR_MS
_END_MS = _ONSET_MS + 3 * HOUR_MS
_LATENESS_MS = 26 * HOUR_MS
# These are before the incident, as it begins, while its alert fires, and as it ends.
_WATERMARKS = [_ONSET_MS + minutes * MINUTE_MS + 1234 for minutes in (-600, -20, 1, 20, 58, 65)]


def _approximate_floats(value):
    """Wraps each float in `pytest.approx`, because sums that were added in another order differ in the last digits."""
    if isinstance(value, dict):
        return {key: _approximate_floats(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_approximate_floats(element) for element in value]
    return pytest.approx(value, rel=1e-5, abs=1e-9) if isinstance(value, float) else value


def fetch_drift_status(worker):
    """Returns every drift verdict, with its incidents and their causes."""
    return orjson.loads(worker.send_request("/api/drift")[1])


@functools.cache
class IncidentScenario:
    """Pass each of `steps` to `send_step`. A step is (interactions, lists), or else the timestamp of sentinels."""

    def __init__(self):
        self.settings = {"lateness": "26h", "snapshot_interval": "200ms", "control": "trending", "windows": "5m,1h"}
        fallback = BestsellerFallback(_ONSET_MS, end=_ONSET_MS + HOUR_MS, model="als")
        simulator = Simulator(3, _START_MS, TrafficProfile(lists_per_minute=30), [fallback])
        interactions, lists = simulator.advance(_END_MS)

        engine = Engine(Settings.parse(**self.settings))
        alerts = engine.apply_step(Step(interactions, lists, _END_MS)).alerts
        states = [alert.state for alert in alerts if (alert.labels.get("model"), alert.metric) == ("als", "novelty")]
        assert states == ["firing", "resolved"]
        self.expected_drift_status = _approximate_floats(
            orjson.loads(serialize_json(build_drift_status(engine.build_report())))
        )
        self.expected_scrape = parse_scrape(render_exposition(engine.build_report(), {}).decode())

        # The first two steps send all events. The later steps only advance the watermark.
        boundaries = [_START_MS, _START_MS + 20 * HOUR_MS, _END_MS]
        self.steps = [
            [batch[(start <= batch.time) & (batch.time < end)] for batch in (interactions, lists)]
            for start, end in pairwise(boundaries)
        ]
        self.steps += [watermark + _LATENESS_MS for watermark in _WATERMARKS]
        self.firing_step = self.steps[-3]  # The alert is firing after this step.

    def send_step(self, harness, step):
        if isinstance(step, int):
            harness.send_sentinels(step)
        else:
            for topic, batch in zip(harness.input_topics, step, strict=True):
                harness.kafka.produce(topic, encode_messages(batch), batch.user.tolist())

    def advance_to_end(self, harness, *workers):
        harness.send_sentinels(_END_MS + _LATENESS_MS)
        for worker in workers:
            worker.wait_for_value("clock_timestamp_seconds", _END_MS / SECOND_MS)
