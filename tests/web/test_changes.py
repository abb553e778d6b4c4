"""An acceptance is confirmed only once it is saved, and one whose request has ended is never applied."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from unittest.mock import Mock

import pytest

from streamer.engine.timeline import Timeline
from streamer.settings import Settings
from streamer.web import changes
from streamer.worker.status import WorkerStatus
from tests.kafka_broker import wait_until
from tests.web.fakes import REPORT
from tests.web.test_server import ACCEPT_ALS_BODY, JSON_HEADERS, send_request

pytestmark = pytest.mark.parametrize("path", ["/api/accept", "/api/undo"])


@pytest.fixture
def worker():
    """A worker whose main loop does not run, so the test decides when a change is applied and saved."""
    status = WorkerStatus(Timeline(Settings().windows))
    status.report = REPORT
    return status


@pytest.fixture
def engine():
    return Mock(**{"accept_drift.return_value": 2, "undo_acceptance.return_value": 2})


def test_a_change_that_timed_out_is_not_applied(worker, engine, address, path, monkeypatch):
    monkeypatch.setattr(changes, "QUEUE_TIMEOUT_SECONDS", 0.1)
    status, body = send_request(address, path, ACCEPT_ALS_BODY, JSON_HEADERS)
    assert status == 503 and b"Nothing was changed" in body
    assert worker.apply_changes(engine) == engine.mock_calls == []


def test_a_change_whose_client_has_disconnected_is_not_applied(worker, engine, address, path):
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", path, ACCEPT_ALS_BODY, JSON_HEADERS)
        (change,) = wait_until(lambda: list(worker.change_requests), "the change to be queued")
    wait_until(change.applied.cancelled, "the change to be cancelled")
    assert worker.apply_changes(engine) == engine.mock_calls == []


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_change_is_confirmed_only_if_it_is_saved(worker, engine, address, path, is_saved):
    with ThreadPoolExecutor(1) as executor:
        response = executor.submit(send_request, address, path, ACCEPT_ALS_BODY, JSON_HEADERS)
        (change,) = wait_until(lambda: worker.apply_changes(engine), "the change to be applied")
        with pytest.raises(TimeoutError):
            response.result(0.2)
        change.saved.set_result(is_saved)
        status, body = response.result()
    if is_saved:
        assert status == 200 and 2 in json.loads(body).values()
    else:
        assert status == 500 and b"a crash may revert it" in body
