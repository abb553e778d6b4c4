"""An acceptance and its undo across kills, and after the client has given up."""

import signal
from contextlib import closing
from http.client import HTTPConnection

import orjson
import pytest

from tests.worker.incident import FIRING_LABELS, IncidentScenario

BODY = orjson.dumps({"labels": {"model": "als"}})
HEADERS = {"Content-Type": "application/json"}


def test_a_confirmed_change_survives_a_kill_and_an_abandoned_one_is_not_applied(harness):
    incident = IncidentScenario()
    harness.create_topics()
    for step in incident.steps[: incident.steps.index(incident.firing_step) + 1]:
        incident.send_step(harness, step)
    # No periodic snapshot is due during the test.
    worker = harness.create_worker(**incident.settings | {"snapshot_interval": "1h"}).start()
    worker.wait_for_value("drift", -1, **FIRING_LABELS)
    worker.wait_for_value("catching_up", 0)

    address = worker.address
    worker.process.send_signal(signal.SIGSTOP)
    with closing(HTTPConnection(address, timeout=1)) as connection, pytest.raises(TimeoutError):
        connection.request("POST", "/api/accept", BODY, HEADERS)
        connection.getresponse()
    worker.process.send_signal(signal.SIGCONT)
    assert worker.send_request("/api/undo", BODY, HEADERS)[0] == 409

    for path, is_firing in (("/api/accept", False), ("/api/undo", True)):
        assert worker.send_request(path, BODY, HEADERS)[0] == 200
        worker.kill()
        worker.start().wait_until_ready()
        worker.wait_for_value("catching_up", 0)
        assert (worker.sum_series("drift", **FIRING_LABELS) == -1) == is_firing
