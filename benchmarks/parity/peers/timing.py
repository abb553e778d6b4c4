"""The timer for both streamer and the peers. The peers' environments import it, so it uses only the stdlib."""

import statistics
import time


def measure_median_seconds(function, run_count, reset=lambda: None):
    """Returns the median wall and CPU seconds of `function`, after one warm-up run. Calls `reset` before each run."""
    runs = []
    for _ in range(run_count + 1):
        reset()
        start_time = time.perf_counter()
        start_cpu_seconds = time.process_time()
        function()
        runs.append((time.perf_counter() - start_time, time.process_time() - start_cpu_seconds))
    return [statistics.median(seconds) for seconds in zip(*runs[1:], strict=True)]
