"""Runs `streamer run` as a subprocess, and observes it through HTTP and its log."""

import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.kafka_broker import TIMEOUT_SECONDS, wait_until

_OPENER_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# A `wrapper` for WorkerProcess. It drops the wrapped command's `python -m streamer`, and runs the module itself.
EIGHT_CORES_WRAPPER = (
    sys.executable,
    "-c",
    (
        "import runpy, sys, streamer.runtime.resources as resources; resources.count_usable_cores = lambda: 8; "
        "del sys.argv[:3]; runpy.run_module('streamer', run_name='__main__')"
    ),
)


class Scrape(dict):
    """Maps (series name without `streamer_`, sorted label pairs) to the sample's value."""

    def sum_series(self, name, **labels):
        """Returns the sum of the series `name` that have `labels`, or None if there are none."""
        values = [
            value
            for (series_name, label_pairs), value in self.items()
            if series_name == name and set(labels.items()) <= set(label_pairs)
        ]
        return sum(values) if values else None

    def select_series(self, name_pattern):
        return {key: value for key, value in self.items() if re.fullmatch(name_pattern, key[0])}


def parse_scrape(text):
    return Scrape(
        ((sample.name.removeprefix("streamer_"), tuple(sorted(sample.labels.items()))), sample.value)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    )


class WorkerProcess:
    def __init__(self, log_file, settings, environment=None, wrapper=()):
        """`environment` adds variables. `wrapper` is a prefix for the command line."""
        self.settings = settings
        self.log_file = Path(log_file)
        self.process = None
        self._environment = os.environ | (environment or {})
        self._wrapper = wrapper

    def start(self, **overrides):
        """Starts or restarts the worker with an empty log. `overrides` persist, and one of None removes the setting."""
        self.settings = {name: value for name, value in (self.settings | overrides).items() if value is not None}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]
        command = [*self._wrapper, sys.executable, "-m", "streamer", "run", "--listen=127.0.0.1:0", *flags]
        with self.log_file.open("wb") as log:
            root = Path(__file__).parents[2]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=root, env=self._environment)
        return self

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def address(self):
        return self.wait_until(lambda: re.search(r"serving http://(\S+)/", self.log), "the HTTP address")[1]

    def send_request(self, path, data=None, headers=None):
        """Sends a GET request, or a POST request if there is `data`. Returns the status code and the body."""
        request = urllib.request.Request(f"http://{self.address}{path}", data, headers or {})
        try:
            with _OPENER_WITHOUT_PROXY.open(request, timeout=TIMEOUT_SECONDS) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def scrape_metrics(self):
        return parse_scrape(self.send_request("/metrics")[1])

    def sum_series(self, name, **labels):
        """Like `Scrape.sum_series` on a new scrape. It parses only the matching lines, so it is cheap to poll."""
        values = [
            float(line.rpartition(" ")[2])
            for line in self.send_request("/metrics")[1].splitlines()
            if re.match(rf"streamer_{name}[ {{]", line)
            and all(f'{label}="{value}"' in line for label, value in labels.items())
        ]
        return sum(values) if values else None

    def wait_until(self, condition, description, **wait_options):
        """Polls `condition`, and returns its first truthy result. Fails immediately if the process exits."""

        def check_condition():
            exit_code = self.process.poll()
            assert exit_code is None, f"exited with {exit_code} before {description}:\n{self.log}"
            return condition()

        return wait_until(check_condition, lambda: f"{description}:\n{self.log}", **wait_options)

    def wait_for_value(self, name, expected, **labels):
        """Waits until `sum_series` returns `expected`."""
        try:
            self.wait_until(lambda: self.sum_series(name, **labels) == expected, f"{name} to be {expected}")
        except TimeoutError as error:
            raise TimeoutError(f"{name} is {self.sum_series(name, **labels)}; {error}") from None

    def wait_until_ready(self):
        self.wait_until(lambda: self.send_request("/readyz")[0] == 200, "readiness")
        return self

    def wait_for_failure(self):
        """Asserts that the worker exits with code 1 and no traceback. Returns its error message."""
        assert self.process.wait(TIMEOUT_SECONDS) == 1, self.log
        assert "Traceback" not in self.log, self.log
        return self.log.splitlines()[-1]

    def stop(self):
        stop_workers(self)

    def kill(self):
        self.process.kill()
        self.process.wait()


def stop_workers(*workers):
    """Sends SIGTERM to all `workers` before waiting for any, and asserts that each exits cleanly."""
    for worker in workers:
        worker.process.send_signal(signal.SIGTERM)
    for worker in workers:
        assert worker.process.wait(TIMEOUT_SECONDS) == 0, worker.log
        assert "Traceback" not in worker.log, worker.log
