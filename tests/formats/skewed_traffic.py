"""Generates traffic with clock errors and delivery delays, as the batches that a worker would read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamer.formats.decoding.fields import DecodeContext
from streamer.formats.decoding.reader import build_layouts
from streamer.formats.frames import create_table_reader, read_batch
from streamer.formats.values.times import TimeRules
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from tests.formats.messages import NOW_MS, START_MS

HOST_COUNT = 4
LIST_LENGTH = 10
CLICK_PROBABILITY = 0.4


class Partition(NamedTuple):
    send_times: np.ndarray
    timestamps: np.ndarray
    decode: Callable  # decodes the rows from a start index to an end index


@dataclass(frozen=True)
class Traffic:
    """Each user stays on one of four hosts, and each host has a partition of each stream."""

    seed: int = 0
    list_count: int = 4000
    lists_per_second: float = 10
    user_count: int = 2000
    item_count: int = 1000
    click_delay_ms: tuple = (0, 30 * SECOND_MS)  # the minimum, and the mean of the exponential remainder
    organic_clicks_per_list: float = 1  # interactions that follow no list
    has_request_ids: bool = True
    local_streams: tuple = (RECOMMENDATIONS,)  # the streams whose timestamps have no zone
    offset_ms: int = 0  # the UTC offset of their zone
    offset_interval: tuple = (0, np.inf)  # when the offset applies, in shares of the log's duration
    host_skew: tuple = (RECOMMENDATIONS, 0)  # a stream, and the lead in ms of one host's clock in it
    skewed_browser_share: float = 0
    shipping_period: tuple = (RECOMMENDATIONS, 0)  # a stream, and the period in ms of its hosts' log shippers
    record_times: str = "none"  # the Kafka record timestamps: "none", "sent", or "loaded" for an old log
    start: int = START_MS + 7 * MINUTE_MS

    @property
    def duration_ms(self):
        return round(self.list_count / self.lists_per_second * SECOND_MS)

    def iterate_live(self, step_ms, **settings):
        """Yields, for each time step, the (decoded batch, partition key) pairs that arrive in it."""
        partitions = self._build_partitions(Settings.parse(**settings))
        last_send_time = max(partition.send_times.max(initial=0) for partition in partitions.values())
        for now in range(self.start + step_ms, last_send_time + step_ms + 1, step_ms):
            ranges = {
                key: partition.send_times.searchsorted([now - step_ms, now]) for key, partition in partitions.items()
            }
            yield [(partitions[key].decode(start, end), key) for key, (start, end) in ranges.items() if start < end]

    def iterate_backlog(self, batch_size, **settings):
        """Yields a batch of each partition, and then always one batch of the partition that is furthest behind."""
        partitions = self._build_partitions(Settings.parse(**settings))
        yield [(partition.decode(0, batch_size), key) for key, partition in partitions.items()]
        later_batches = [
            (np.median(partition.timestamps[max(start - 5, 0) : start]), key, start)
            for key, partition in partitions.items()
            for start in range(batch_size, len(partition.timestamps), batch_size)
        ]
        positions = dict.fromkeys(partitions, 0)
        for _, key, _ in sorted(later_batches):
            positions[key] += batch_size
            yield [(partitions[key].decode(positions[key], positions[key] + batch_size), key)]

    def build_messages(self):
        """Returns the interactions and the lists, as dicts."""
        batches = [self._build_record_batch(stream, columns) for stream, columns in self._generate_columns().items()]
        return [[_convert_to_message(row) for row in batch.to_pylist()] for batch in batches]

    def _generate_columns(self):
        """Returns each stream's columns, including each row's `send_time` and `host`."""
        rng = np.random.default_rng(self.seed)
        timestamps = self.start + np.sort(rng.integers(self.duration_ms, size=self.list_count))
        users = _draw_ids(rng, self.user_count, self.list_count)
        items = _draw_ids(rng, self.item_count, (self.list_count, LIST_LENGTH))
        requests = np.arange(1.0, self.list_count + 1)
        clicked = np.flatnonzero(rng.random(self.list_count) < CLICK_PROBABILITY)
        min_delay_ms, mean_extra_delay_ms = self.click_delay_ms
        delays_ms = min_delay_ms + rng.exponential(mean_extra_delay_ms, len(clicked)).astype(int)
        organic_count = round(self.organic_clicks_per_list * self.list_count)
        organic_timestamps = self.start + rng.integers(self.duration_ms, size=organic_count)
        clicks = {
            "timestamp": np.append(timestamps[clicked] + delays_ms, organic_timestamps),
            "user_id": np.append(users[clicked], _draw_ids(rng, self.user_count, organic_count)),
            "item_id": np.append(items[clicked, 0], _draw_ids(rng, self.item_count, organic_count)),
            "request_id": np.append(requests[clicked], np.full(organic_count, np.nan)),
        }
        if min_delay_ms < self.duration_ms:  # Clicks after the end of the log are dropped, unless all would be.
            is_in_log = clicks["timestamp"] < self.start + self.duration_ms
            clicks = {name: column[is_in_log] for name, column in clicks.items()}
        lists = {"timestamp": timestamps, "user_id": users, "items": items, "request_id": requests}
        streams = {INTERACTIONS: clicks, RECOMMENDATIONS: lists}
        return {stream: self._inject_faults(stream, columns, rng) for stream, columns in streams.items()}

    def _inject_faults(self, stream, columns, rng):
        """Applies the clock errors and the shipping delays, and sorts the rows by `send_time`."""
        send_times = columns["timestamp"]
        hosts = columns["user_id"] % HOST_COUNT
        skewed_stream, host_skew_ms = self.host_skew
        timestamps = send_times + (hosts == 0) * (skewed_stream == stream) * host_skew_ms
        if stream == INTERACTIONS:
            is_one_hour_off = rng.random(self.user_count) < 0.5
            browser_skews_ms = np.where(is_one_hour_off, HOUR_MS, rng.integers(-DAY_MS, DAY_MS, self.user_count) // 2)
            browser_skews_ms *= rng.random(self.user_count) < self.skewed_browser_share
            timestamps = timestamps + browser_skews_ms[columns["user_id"]]
        if stream in self.local_streams:
            progress = (send_times - self.start) / self.duration_ms
            offset_start, offset_end = self.offset_interval
            timestamps = timestamps + self.offset_ms * ((offset_start <= progress) & (progress < offset_end))
        shipped_stream, period_ms = self.shipping_period
        if shipped_stream == stream and period_ms:
            send_times = send_times + (hosts * period_ms // HOST_COUNT - send_times) % period_ms
        columns = columns | {"timestamp": timestamps, "send_time": send_times, "host": hosts}
        if not self.has_request_ids:
            del columns["request_id"]
        order = np.lexsort([timestamps, send_times])
        return {name: column[order] for name, column in columns.items()}

    def _build_partitions(self, settings):
        return {
            (stream, host): self._build_partition(
                stream, {name: column[columns["host"] == host] for name, column in columns.items()}, settings
            )
            for stream, columns in self._generate_columns().items()
            for host in range(HOST_COUNT)
        }

    def _build_partition(self, stream, columns, settings):
        batch = self._build_record_batch(stream, columns)
        reader = create_table_reader(settings, build_layouts(settings, frozenset([stream])), batch.schema.names, stream)
        send_times = columns["send_time"]
        record_times = {
            "none": np.zeros_like(send_times),
            "sent": send_times,
            "loaded": np.full_like(send_times, NOW_MS),
        }[self.record_times]

        def decode_rows(start, end):
            context = DecodeContext(
                NOW_MS, TimeRules.from_settings(settings), record_timestamps=record_times[start:end]
            )
            return read_batch(reader, batch[start:end], context)

        return Partition(send_times, columns["timestamp"], decode_rows)

    def _build_record_batch(self, stream, columns):
        arrays = {name: pa.array(column.tolist(), from_pandas=True) for name, column in columns.items()}
        if stream in self.local_streams:
            arrays["timestamp"] = pa.array(columns["timestamp"], pa.timestamp("ms"))
        return pa.record_batch({name: array for name, array in arrays.items() if name not in ("send_time", "host")})


def _draw_ids(rng, id_count, shape):
    """Low ids are the popular ones."""
    return (id_count * rng.random(shape) ** 2).astype(int)


def _convert_to_message(row):
    timestamp = row.pop("timestamp")
    ids = {
        name: list(map(str, value)) if name == "items" else str(value)
        for name, value in row.items()
        if value is not None
    }
    return ids | {"timestamp": timestamp if isinstance(timestamp, int) else timestamp.isoformat()}
