"""Runs streamer and its peers as subprocesses, and measures their time and memory from outside."""

import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

import psutil

from benchmarks.environments import ensure_environment
from benchmarks.speed.workloads import Topics
from tests.kafka_broker import KafkaBroker, find_free_port, wait_until

STREAMER_COMMAND = (sys.executable, "-m", "streamer")
FAUST_PEER = "a Faust agent"
# Display name: the library of peers/by_<library>.py, then its requirements. A peer with none uses this interpreter.
PEERS = {
    "Pathway 0.33": ("pathway", "pathway==0.33.0", "opentelemetry-sdk<1.39"),
    "Bytewax 0.21": ("bytewax", "bytewax[kafka]==0.21.1", "orjson"),
    "Quix Streams 3.28": ("quix", "quixstreams==3.28.1"),
    "aiokafka and orjson": ("aiokafka",),
    FAUST_PEER: ("faust",),
}

_HTTP_TIMEOUT_SECONDS = 60
_STARTUP_TIMEOUT_SECONDS = 120
_FETCH_LOG_MESSAGE = "reading from"  # A worker logs this just before its first fetch.
_LOG_HEAD_BYTES = 2**16


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: float


def compute_median_cost(costs: Iterable[Cost]) -> Cost:
    """Returns the median of each field separately."""
    return Cost(*map(median, zip(*costs, strict=True)))


def sum_series(scrape: str | None, series_name: str) -> float:
    """Returns the sum of `streamer_<series_name>` over all label sets in the text of a Prometheus scrape."""
    return sum(map(float, re.findall(rf"\nstreamer_{series_name}(?:{{.*}})? (\S+)", scrape or "")))


def _wait_for_exit(process: subprocess.Popen[bytes]) -> tuple[resource.struct_rusage, int]:
    """Returns the resource usage of `process` and its peak resident set size in bytes.

    The peak is polled from /proc, because `ru_maxrss` would include the parent's memory from before the exec.
    """
    peak_bytes = 0
    while True:
        proc_status = Path(f"/proc/{process.pid}/status").read_text()
        if match := re.search(r"VmHWM:\s*(\d+)", proc_status):
            peak_bytes = max(peak_bytes, int(match[1]) * 1024)
        exited_pid, wait_status, usage = os.wait4(process.pid, os.WNOHANG)
        if exited_pid:
            process.returncode = os.waitstatus_to_exitcode(wait_status)
            return usage, peak_bytes
        time.sleep(0.01)


def run_command(*command: str | Path, cwd: str | Path | None = None) -> tuple[Cost, str]:
    """Returns the cost of the entire process, including its startup, and its standard output."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, cwd=cwd)
        usage, peak_bytes = _wait_for_exit(process)
        cost = Cost(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, peak_bytes)
        if process.returncode:
            stderr.seek(0)
            raise RuntimeError(f"{command} exited with code {process.returncode}:\n{stderr.read()}")
        stdout.seek(0)
        return cost, stdout.read()


def run_peer(name: str, kafka: KafkaBroker, topics: Topics, message_count: int, has_iso_timestamps: bool) -> Cost:
    """Returns the times that the peer reports for its first `message_count` messages, and its peak memory."""
    library, *requirements = PEERS[name]
    interpreter = ensure_environment(library, *requirements) if requirements else sys.executable
    script = Path(__file__).parent / "peers" / f"by_{library}.py"
    timestamp_type = "text" if has_iso_timestamps else "integer"
    arguments = [kafka.address, str(message_count), timestamp_type, *topics.values()]
    with tempfile.TemporaryDirectory() as directory:
        process_cost, output = run_command(interpreter, script, *arguments, cwd=directory)
    wall_seconds, cpu_seconds = map(float, output.split()[-2:])
    return Cost(wall_seconds, cpu_seconds, process_cost.peak_bytes)


class WorkerProcess:
    """A context manager that runs `streamer run` with `flags`. Its exit stops the process and sets `peak_bytes`."""

    def __init__(
        self,
        kafka: KafkaBroker,
        topics: Topics,
        state_directory: str | Path,
        *flags: str | Path,
        extra_environment: dict[str, str] | None = None,
        base_command: Sequence[str] = STREAMER_COMMAND,
    ) -> None:
        self.address = f"127.0.0.1:{find_free_port()}"
        self._command: list[str | Path] = [
            *base_command,
            "run",
            f"--brokers={kafka.address}",
            f"--listen={self.address}",
            f"--state-dir={state_directory}",
            *(f"--{stream}-topic={topic}" for stream, topic in topics.items()),
            f"--group=speed-{time.time_ns()}",
            *flags,
        ]
        self._environment = os.environ | (extra_environment or {})
        self._is_stopping = False

    def __enter__(self) -> Self:
        self._start_time = time.perf_counter()
        self._log_file = tempfile.TemporaryFile("w+")
        self._process = subprocess.Popen(self._command, env=self._environment, stderr=self._log_file)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self.request_stop()
        _usage, self.peak_bytes = self._exit_future.result()
        with self._log_file:
            self._log_file.seek(0)
            if exception_type or self._process.returncode:
                raise RuntimeError(f"the worker exited with code {self._process.returncode}:\n{self._log_file.read()}")

    def request_stop(self) -> None:
        if self._is_stopping:  # A second signal could kill the process during its shutdown.
            return
        self._is_stopping = True
        # The peak memory cannot be read after the process has exited, so polling starts before the signal.
        self._exit_future = ThreadPoolExecutor(1).submit(_wait_for_exit, self._process)
        os.kill(self._process.pid, signal.SIGTERM)

    @property
    def cpu_seconds(self) -> float:
        cpu_times = psutil.Process(self._process.pid).cpu_times()
        return cpu_times.user + cpu_times.system

    @property
    def cpu_seconds_by_thread(self) -> Counter[int]:
        threads = psutil.Process(self._process.pid).threads()
        return Counter({thread.id: thread.user_time + thread.system_time for thread in threads})

    def fetch(self, path: str) -> str | None:
        """Returns the body of the worker's response to GET `path`, or None if the request fails."""
        try:
            with urllib.request.urlopen(f"http://{self.address}{path}", timeout=_HTTP_TIMEOUT_SECONDS) as response:
                return response.read().decode()
        except OSError:
            return None

    def wait_until_fetching(self) -> None:
        deadline = time.perf_counter() + _STARTUP_TIMEOUT_SECONDS
        while _FETCH_LOG_MESSAGE not in os.pread(self._log_file.fileno(), _LOG_HEAD_BYTES, 0).decode():
            if time.perf_counter() > deadline:
                raise TimeoutError(f"the worker did not log {_FETCH_LOG_MESSAGE!r} in {_STARTUP_TIMEOUT_SECONDS} s")
            time.sleep(0.005)

    def wait_until_ready(self) -> float:
        """Returns the seconds from the start of the process until /readyz succeeds."""
        wait_until(lambda: self.fetch("/readyz") is not None, "the worker to be ready", _STARTUP_TIMEOUT_SECONDS)
        return time.perf_counter() - self._start_time
