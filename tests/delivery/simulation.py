"""Consumes traffic as the worker's loop does, but in simulated time and from arrays instead of Kafka."""

from typing import NamedTuple

from streamer.event_time.producer_clocks import ClockSkewCorrector
from streamer.formats.decoding.decoder import Decoder
from streamer.runtime.engines import build_engine
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, MINUTE_MS
from streamer.worker.state import WorkerState
from tests.delivery.traffic import FEEDBACK_METRICS

METRICS = ("novelty", *FEEDBACK_METRICS)


class Record(NamedTuple):
    value: bytes


class Simulation:
    """Each stream has a topic of the same name. A run returns the number of scored lists and each metric's mean."""

    def __init__(self, traffic, partition_count=1, max_poll_records=8192, **settings):
        settings = Settings.parse(**settings)
        self._state = WorkerState(build_engine(settings), None)
        self._decoder = Decoder(settings)
        self._clocks = {stream: ClockSkewCorrector() for stream in traffic.messages_by_stream}
        self._max_poll_records = max_poll_records
        self._logs = {}
        for stream, unsorted_messages in traffic.messages_by_stream.items():
            messages = unsorted_messages.sort_by_arrival()
            for index in range(partition_count):
                self._logs[stream, index] = messages[messages.user % partition_count == index]
        self._offsets = dict.fromkeys(self._logs, 0)
        self._state.merger.assign_partitions({(stream, index): [stream] for stream, index in self._logs})
        self._first_list_arrival = traffic.lists.arrival_time.min()
        self._last_arrival = max(messages.arrival_time.max() for messages in traffic)

    def run_live(self, poll_interval_ms):
        """Starts when the first list arrives, and polls every `poll_interval_ms`."""
        for now in range(self._first_list_arrival, self._last_arrival + poll_interval_ms, poll_interval_ms):
            self._catch_up(now)
        return self._settle_and_summarize(now)

    def run_from_backlog(self, delay_ms):
        """Starts `delay_ms` after the last message has arrived."""
        now = int(self._last_arrival) + delay_ms
        self._catch_up(now)
        return self._settle_and_summarize(now)

    def _catch_up(self, now):
        """Polls and steps until every partition is paused or has no unread message that arrived by `now`."""
        merger, runner = self._state.merger, self._state.runner
        end_offsets = {partition: log.arrival_time.searchsorted(now, "right") for partition, log in self._logs.items()}
        can_progress = True
        while can_progress:
            paused = merger.find_partitions_to_pause()
            lagging = [partition for partition, end in end_offsets.items() if self._offsets[partition] < end]
            readable = [partition for partition in lagging if partition not in paused]
            for partition in readable:
                end = min(end_offsets[partition], self._offsets[partition] + self._max_poll_records)
                self._consume_messages(partition, end, now)
            for partition, end in end_offsets.items():
                merger.set_partition_status(partition, self._offsets[partition] == end)
            while runner.start_next_step(merger.compute_watermark(now)):
                pass
            resumed = paused - merger.find_partitions_to_pause()
            can_progress = bool(readable or resumed.intersection(lagging))

    def _consume_messages(self, partition, end_offset, now):
        stream, index = partition
        messages = self._logs[partition][self._offsets[partition] : end_offset]
        record_times = self._clocks[stream].correct_timestamps(partition, messages.record_time, now)
        records = list(map(Record, messages.encode_values()))
        decoded = self._decoder.decode(records, frozenset([stream]), now, index, record_times)
        assert not decoded.rejections
        self._state.add_events(partition, {stream: decoded.get_events(stream)}, now)
        self._offsets[partition] = end_offset

    def _settle_and_summarize(self, now):
        """Advances wall time until every list has settled."""
        for elapsed_ms in (*range(0, 20 * MINUTE_MS, MINUTE_MS), *range(20 * MINUTE_MS, 2 * HOUR_MS, 10 * MINUTE_MS)):
            self._catch_up(now + elapsed_ms)
        with self._state.runner as runner:
            (segment,) = runner.build_report().segments
        means = {metric: total / count for metric, (total, count) in segment.totals.items() if metric in METRICS}
        return {"lists": segment.totals["hit_rate"][1], **means}
