"""A test driver that runs the worker's state with a manual wall clock, and without Kafka."""

import io
from collections import Counter

from streamer.columnar.serialization import deserialize, serialize
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, STREAMS
from streamer.runtime.engines import build_engine
from streamer.settings import Settings
from streamer.snapshots.archive import read_archive, write_archive
from streamer.worker.state import WorkerState
from tests.events import collect_score_rows, make_interaction_batch, make_recommendation_batch, make_step

START_MS = 1_767_225_600_000
SECOND_MS, MINUTE_MS, HOUR_MS, DAY_MS = 1000, 60_000, 3_600_000, 86_400_000


def make_interaction(user, item, offset_ms, **fields):
    """`offset_ms` is relative to START_MS."""
    return {"user_id": user, "item_id": item, "timestamp": START_MS + offset_ms, **fields}


def make_recommendation(user, items, offset_ms, **fields):
    """`offset_ms` is relative to START_MS. A string for `items` gives one item for each character."""
    return {"user_id": user, "items": list(items), "timestamp": START_MS + offset_ms, **fields}


def get_stream(event):
    return RECOMMENDATIONS if "items" in event else INTERACTIONS


def round_trip_archive(saved):
    """Writes a checkpoint or a serialized tree to an archive in memory, and reads it back in the same form."""
    file = io.BytesIO()
    write_archive(file, serialize(saved))
    file.seek(0)
    tree = read_archive(file, "snapshot")
    return tree if isinstance(saved, dict) else deserialize(type(saved), tree)


def evaluate_log(events, **settings):
    """Applies all `events` in one final step. Returns the engine and the score rows."""
    engine = build_engine(Settings.parse(**settings))
    result = engine.apply_step(make_step(events, max(event["timestamp"] for event in events) + 1, is_final=True))
    return engine, collect_score_rows(engine.plan, result.scores)


class Driver:
    """Each stream has `partition_count` partitions. `rows` and `alerts` collect the results of all steps."""

    def __init__(self, partition_count=1, wall_time_ms=START_MS + 365 * DAY_MS, **settings):
        self.wall_time_ms = wall_time_ms
        self.rows = []
        self.alerts = []
        self.topic_partitions = [(stream, partition) for stream in STREAMS for partition in range(partition_count)]
        self._settings = settings
        self._start_worker()

    @property
    def watermark_offset_ms(self):
        """The watermark, relative to START_MS."""
        return self.buffer.watermark - START_MS

    @property
    def engine(self):
        return self.runner.call_with_engine(lambda engine: engine)

    @property
    def late_counts(self):
        return Counter({stream: self.get_counters(stream)["late_total"] for stream in STREAMS})

    def get_counters(self, stream):
        return self._state.read_progress.sum_counts(stream)

    def restart(self, **changed_settings):
        """Replaces the worker with one that is restored from its snapshot."""
        checkpoint = round_trip_archive(self._state.create_checkpoint())
        self._settings |= changed_settings
        self._start_worker(checkpoint)

    def send(self, *events, partition=0):
        """Buffers `events`. They are applied by a later `poll` or `finish`."""
        for stream, make_batch in (
            (INTERACTIONS, make_interaction_batch),
            (RECOMMENDATIONS, make_recommendation_batch),
        ):
            batch = make_batch([event for event in events if get_stream(event) == stream])
            self._state.add_events((stream, partition), {stream: batch}, self.wall_time_ms)

    def poll(self, lagging=(), elapsed_ms=0, max_step_events=1000):
        """Advances the wall clock and applies the due events. Only the `lagging` partitions have unread messages."""
        self.wall_time_ms += elapsed_ms
        for topic_partition in self.topic_partitions:
            self.merger.set_partition_status(topic_partition, topic_partition not in lagging)
        while self.runner.start_next_step(self.merger.compute_watermark(self.wall_time_ms), max_step_events):
            pass

    def finish(self, watermark):
        """Ends the input at `watermark`, which settles every open list."""
        self.runner.advance_watermark(watermark, is_final=True)

    def _collect_result(self, result):
        self.rows += collect_score_rows(self.runner.plan, result.scores)
        self.alerts += result.alerts

    def _start_worker(self, checkpoint=None):
        self._state = WorkerState(build_engine(Settings.parse(**self._settings)), checkpoint)
        self.runner = self._state.runner
        self.merger = self._state.merger
        self.buffer = self.runner.buffer
        self.runner.on_result = self._collect_result
        self.merger.assign_partitions({(stream, partition): [stream] for stream, partition in self.topic_partitions})
