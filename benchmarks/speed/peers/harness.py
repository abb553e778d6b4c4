"""The arguments and the timer that all peer scripts share.

A peer runs as `by_<library>.py BROKERS MESSAGE_COUNT text|integer TOPIC...`, where the third argument is the JSON type
of the timestamps. It parses each message, then prints the wall and CPU seconds from its first message to its last, so
startup is excluded.
"""

import os
import sys
import time

BROKERS = sys.argv[1]
MESSAGE_COUNT = int(sys.argv[2])
TIMESTAMP_TYPE = str if sys.argv[3] == "text" else int
TOPICS = sys.argv[4:]
GROUP_ID = f"peer-{os.getpid()}"
# By default librdkafka stops fetching a partition for a full second once its queue has filled.
LIBRDKAFKA_CONFIG = {"fetch.queue.backoff.ms": "10", "fetch.wait.max.ms": "50"}

parsed_count = 0
_start_times = None  # (wall, CPU) at the first message


def count_messages(count):
    """Adds `count` to `parsed_count`. At MESSAGE_COUNT, prints the elapsed times and exits the process."""
    global parsed_count, _start_times
    _start_times = _start_times or (time.perf_counter(), time.process_time())
    parsed_count += count
    if parsed_count >= MESSAGE_COUNT:
        start_time, start_cpu_seconds = _start_times
        print(time.perf_counter() - start_time, time.process_time() - start_cpu_seconds, flush=True)
        os._exit(0)
