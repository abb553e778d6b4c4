"""Generates a site's traffic, and the delivery faults that real hosts and log shippers introduce."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamer.model.events import INTERACTIONS, RECOMMENDATIONS
from streamer.settings.values import HOUR_MS, MINUTE_MS, SECOND_MS

HOST_COUNT = 4
ITEM_COUNT = 2000
LIST_LENGTH = 5
NETWORK_DELAY_MS = 20
NO_REQUEST_ID = -1
FEEDBACK_METRICS = ("hit_rate", "precision", "reciprocal_rank", "serendipity")


@dataclass(frozen=True)
class MessageTable:
    """The messages of one stream, as columns."""

    user: np.ndarray
    items: np.ndarray
    request: np.ndarray
    host: np.ndarray
    event_time: np.ndarray  # the timestamp in the message's value
    record_time: np.ndarray  # the timestamp of its Kafka record
    arrival_time: np.ndarray  # the wall time from which it can be read

    def __len__(self):
        return len(self.event_time)

    def __getitem__(self, rows):
        return MessageTable(*(column[rows] for column in vars(self).values()))

    def sort_by_arrival(self):
        return self[np.argsort(self.arrival_time, kind="stable")]

    def encode_values(self):
        columns = (column.tolist() for column in (self.user, self.items, self.request, self.event_time))
        for user, items, request, event_time in zip(*columns, strict=True):
            request_field = "" if request == NO_REQUEST_ID else f',"request_id":"r{request}"'
            items_key = "items" if isinstance(items, list) else "item_id"
            yield f'{{"user_id":"u{user}","{items_key}":{items}{request_field},"timestamp":{event_time}}}'.encode()


class Traffic(NamedTuple):
    interactions: MessageTable
    lists: MessageTable

    @property
    def messages_by_stream(self):
        return {INTERACTIONS: self.interactions, RECOMMENDATIONS: self.lists}


def generate_traffic(rng, start_ms, duration_ms, list_count):
    """Returns traffic without faults, in which 40% of the lists get a click with their request id.

    Other interactions begin two hours before the first list.
    """

    def draw_items(shape):
        return (ITEM_COUNT ** rng.random(shape)).astype(int)  # log-uniform, so low ids are popular

    def build_table(users, items, requests, times):
        hosts = rng.integers(HOST_COUNT, size=len(times))
        return MessageTable(users, items, requests, hosts, times, times, times + NETWORK_DELAY_MS).sort_by_arrival()

    user_count = max(list_count // 4, 100)
    list_users = rng.integers(user_count, size=list_count)
    list_items = draw_items((list_count, LIST_LENGTH))
    list_times = start_ms + np.sort(rng.integers(duration_ms, size=list_count))
    clicked_lists = np.flatnonzero(rng.random(list_count) < 0.4)
    click_delays = 1 + rng.exponential(min(duration_ms / 20, 30 * SECOND_MS), len(clicked_lists)).astype(int)
    history_count = max(list_count // 2, 5000)
    organic_count = list_count // 2
    history_times = start_ms - rng.integers(2 * HOUR_MS, size=history_count)
    organic_times = start_ms + rng.integers(duration_ms, size=organic_count)
    unattributed_count = history_count + organic_count
    interactions = build_table(
        np.append(list_users[clicked_lists], rng.integers(user_count, size=unattributed_count)),
        np.append(
            list_items[clicked_lists, rng.integers(LIST_LENGTH, size=len(clicked_lists))],
            draw_items(unattributed_count),
        ),
        np.append(clicked_lists, np.full(unattributed_count, NO_REQUEST_ID)),
        np.concatenate([list_times[clicked_lists] + click_delays, history_times, organic_times]),
    )
    return Traffic(interactions, build_table(list_users, list_items, np.arange(list_count), list_times))


def ship_periodically(traffic, rng, period_ms=2 * MINUTE_MS):
    """Each host sends its lists once per period, with a different phase."""
    lists = traffic.lists
    phases = rng.integers(period_ms) + lists.host * period_ms // HOST_COUNT
    send_times = lists.event_time + (phases - lists.event_time) % period_ms
    return traffic._replace(lists=replace(lists, record_time=send_times, arrival_time=send_times + NETWORK_DELAY_MS))


def skew_host_clock(traffic, skew_ms):
    """Adds `skew_ms` to both the event times and the record times of one host."""

    def skew_messages(messages):
        errors = skew_ms * (messages.host == 0)
        return replace(messages, event_time=messages.event_time + errors, record_time=messages.record_time + errors)

    return Traffic(*map(skew_messages, traffic))


def skew_browser_clocks(traffic, rng):
    """Gives a fifth of the clicks an event time that is wrong by anything from seconds to years."""
    clicks = traffic.interactions
    errors = rng.choice([-1, 1], len(clicks)) * (SECOND_MS * (10**8) ** rng.random(len(clicks))).astype(int)
    is_skewed = (clicks.request != NO_REQUEST_ID) & (rng.random(len(clicks)) < 0.2)
    return traffic._replace(interactions=replace(clicks, event_time=clicks.event_time + errors * is_skewed))


def duplicate_lists(traffic, rng):
    """Redelivers a tenth of the lists, up to three minutes later."""
    list_count = len(traffic.lists)
    lists = traffic.lists[np.append(np.arange(list_count), np.flatnonzero(rng.random(list_count) < 0.1))]
    is_duplicate = np.arange(len(lists)) >= list_count
    delays = is_duplicate * ((3 * MINUTE_MS) ** rng.random(len(lists))).astype(int)
    return traffic._replace(
        lists=replace(lists, record_time=lists.record_time + delays, arrival_time=lists.arrival_time + delays)
    )


FAULTS = {
    "four shippers": ship_periodically,
    "2 minutes slow": lambda traffic, _: skew_host_clock(traffic, -2 * MINUTE_MS),
    "2 minutes fast": lambda traffic, _: skew_host_clock(traffic, 2 * MINUTE_MS),
    "an hour fast": lambda traffic, _: skew_host_clock(traffic, HOUR_MS),
    "browser clocks": skew_browser_clocks,
    "duplicates": duplicate_lists,
}


def assert_close(actual, expected):
    """Both map "lists" to the number of scored lists, and each metric to its mean."""
    assert 0.999 * expected["lists"] <= actual["lists"] <= expected["lists"], (actual, expected)
    for metric, tolerance in {"novelty": 0.01, **dict.fromkeys(FEEDBACK_METRICS, 0.02)}.items():
        assert abs(actual[metric] / expected[metric] - 1) <= tolerance, (metric, actual, expected)
