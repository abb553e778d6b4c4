"""`streamer demo`: an embedded broker, days of backdated traffic, an incident, and the real worker."""

import signal
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields, replace

import click
import numpy as np

from streamer.columnar.columns import NamedColumns
from streamer.demo.broker import run_embedded_broker
from streamer.demo.producer import produce_traffic
from streamer.demo.simulation import FAILING_MODEL
from streamer.engine.timeline import Timeline
from streamer.formats.decoding.event_types import IGNORED, EventClassifier
from streamer.formats.values.labels import Categorical
from streamer.kafka.client import KafkaLoop
from streamer.model.events import OUTCOME_PREFIX, InteractionBatch
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.settings.reading import ReadingSettings
from streamer.settings.service import ServiceSettings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from streamer.simulator import EVENT_TYPES, BestsellerFallback, Simulator, TrafficProfile
from streamer.wall_time import get_wall_time_ms
from streamer.worker.app import run_worker

# The traffic is high and steady enough that each model has many lists in any four minutes, even at night.
_SHAPE = TrafficProfile(
    lists_per_minute=150, daily_traffic_amplitude=0.25, daily_novelty_range=0.15, lists_per_session=1.5
)
_BACKDATED_DAYS = 2
_BACKDATING_STEP_MS = 6 * HOUR_MS
# The plots get a sample for each hour of the backdated traffic, and for every five minutes of its last two hours.
_SAMPLE_AGES_MS = (*range(_BACKDATED_DAYS * DAY_MS, 2 * HOUR_MS, -HOUR_MS), *range(2 * HOUR_MS, -1, -5 * MINUTE_MS))
_INCIDENT_MINUTES = 15
_INCIDENT_LEAD_MS = 112 * SECOND_MS  # long enough for the detector to fire at any time of day
# An environment that is configured for a real cluster must not point the demo at that cluster, or at its state.
_IGNORED_SETTINGS = {field.name for group in (ServiceSettings, ReadingSettings) for field in fields(group)} - {"listen"}
_IGNORED_SETTINGS |= {"labels", "catalogue_topic"}


def run_demo(user_settings: Settings, seed: int, demo_defaults: dict[str, str]) -> None:
    """Runs until SIGTERM or SIGINT. `demo_defaults` has the raw values of the defaults that the demo overrides."""
    defaults = Settings()
    reset_values = {
        name: getattr(defaults, name)
        for name in _IGNORED_SETTINGS
        if getattr(user_settings, name) != getattr(defaults, name)
    }
    settings = replace(user_settings, **reset_values)
    demo_settings = Settings.parse(**demo_defaults)
    effective_defaults = [
        f"{name} = {raw_value}"
        for name, raw_value in demo_defaults.items()
        if getattr(user_settings, name) == getattr(demo_settings, name)
    ]
    topics = [*settings.interactions_topic, *settings.recommendations_topic]

    with run_embedded_broker(topics) as broker, tempfile.TemporaryDirectory(prefix="streamer-demo-") as state_directory:

        def print_banner(address: str) -> None:
            lines = {
                "Page": f"http://{address}/",
                "Metrics": f"http://{address}/metrics",
                "Broker": f"{broker} (send your own JSON to the topics {' and '.join(topics)})",
                "Changed": ", ".join(effective_defaults),
                "Ignored": ", ".join(sorted(reset_values)),
            }
            click.echo("".join(f"{name:<9}{text}\n" for name, text in lines.items() if text))
            click.echo("Starting. Ctrl-C stops the demo.")

        settings = replace(settings, brokers=(broker,), state_dir=state_directory)
        with KafkaLoop(settings) as kafka, ThreadPoolExecutor(1, "simulator") as executor:
            traffic = _LiveTraffic(kafka, executor, seed)
            try:
                run_worker(settings, prepare=traffic.start, on_listening=print_banner)
            finally:
                traffic.stop()


def make_demo_incident(live_start_ms: int) -> BestsellerFallback:
    """Returns an incident that fires at the first drift evaluation, on the full minute after `live_start_ms`."""
    start_ms = (live_start_ms // MINUTE_MS + 1) * MINUTE_MS - _INCIDENT_LEAD_MS
    return BestsellerFallback(start_ms, end=start_ms + _INCIDENT_MINUTES * MINUTE_MS, model=FAILING_MODEL)


def load_backdated_traffic(runner: Runner, timeline: Timeline, seed: int, live_start_ms: int) -> Simulator:
    """Feeds the traffic before `live_start_ms` directly to `runner`, and returns the simulator for the rest."""
    simulator = Simulator(seed, live_start_ms - _BACKDATED_DAYS * DAY_MS, _SHAPE, [make_demo_incident(live_start_ms)])
    for age_ms in _SAMPLE_AGES_MS:
        if simulator.now_ms < live_start_ms - age_ms:
            interactions, lists = simulator.advance(min(simulator.now_ms + _BACKDATING_STEP_MS, live_start_ms))
            runner.buffer.add(_apply_event_types(interactions, runner.settings))
            runner.buffer.add(lists)
        runner.advance_watermark(live_start_ms - age_ms)
        timeline.add_report(runner.build_report())
    return simulator


def _apply_event_types(interactions: InteractionBatch, settings: Settings) -> InteractionBatch:
    """Classifies `interactions` as the decoder would. Encoding and decoding days of messages would take too long."""
    classifier = EventClassifier(settings)
    event_types = Categorical(list(EVENT_TYPES), interactions.request.is_present.astype(int), {})
    extras = {OUTCOME_PREFIX + name: mask for name, mask in classifier.compute_outcome_masks(event_types).items()}
    extras |= {"value": np.zeros(len(interactions))} if extras else {}
    interactions = replace(interactions, kind=classifier.classify_column(event_types), extras=NamedColumns(extras))
    return interactions[interactions.kind != IGNORED]


class _LiveTraffic:
    """Produces simulated traffic on a background thread, once the worker has an engine."""

    def __init__(self, kafka: KafkaLoop, executor: ThreadPoolExecutor, seed: int) -> None:
        self._kafka = kafka
        self._executor = executor
        self._seed = seed
        self._stop_event = threading.Event()
        self._producer_future: Future[None] | None = None

    def start(self, runner: Runner, timeline: Timeline) -> None:
        simulator = load_backdated_traffic(runner, timeline, self._seed, get_wall_time_ms())
        self._producer_future = self._executor.submit(produce_traffic, self._kafka, simulator, self._stop_event)
        self._producer_future.add_done_callback(self._stop_worker)
        click.echo(
            f"Live, after {_BACKDATED_DAYS} days of backdated traffic. The model {FAILING_MODEL} has just fallen back "
            f"to bestsellers, for {_INCIDENT_MINUTES} minutes: the page will say so within about a minute."
        )

    def stop(self) -> None:
        """Stops the producer, and re-raises the exception that ended it early, if any."""
        self._stop_event.set()
        if self._producer_future:
            self._producer_future.result()

    def _stop_worker(self, producer_future: Future[None]) -> None:
        if not self._stop_event.is_set():
            signal.raise_signal(signal.SIGTERM)
