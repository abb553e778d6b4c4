import gzip
import json
from http.client import HTTPConnection

import pytest
from click.testing import CliRunner

from streamer.cli import cli
from streamer.engine.metrics.plan import MetricPlan
from streamer.errors import StreamerError
from streamer.settings import Settings
from streamer.web.server import run_server
from tests.kafka_broker import find_free_port
from tests.web.fakes import ALS, FakeWorker

JSON_HEADERS = {"Content-Type": "application/json"}
ACCEPT_ALS_BODY = json.dumps({"labels": {"model": "als"}})


def send_request(address, path, body=None, headers=None):
    """Sends a GET, or a POST if there is a `body`. Returns the status code and the response body."""
    connection = HTTPConnection(address)
    try:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def fetch_novelty_verdict(address, labels=ALS):
    verdicts = json.loads(send_request(address, "/api/drift")[1])["verdicts"]
    return next(verdict for verdict in verdicts if verdict["labels"] == labels and verdict["metric"] == "novelty")


def test_a_failing_probe_returns_the_problem():
    worker = FakeWorker(readiness_problem="compiling")
    with run_server("127.0.0.1:0", worker) as address:
        assert (send_request(address, "/healthz"), send_request(address, "/readyz")) == (
            (200, b"ok\n"),
            (503, b"compiling\n"),
        )
        assert [send_request(address, path)[0] for path in ("/", "/metrics", "/api/status", "/api/drift")] == [200] * 4
        worker.health_problem = "Kafka is silent"
        assert send_request(address, "/healthz") == (503, b"Kafka is silent\n")


@pytest.mark.parametrize("listen", ["6066", ":6066", "localhost", "127.0.0.1:70000", "http://127.0.0.1:6066"])
def test_an_invalid_listen_address_is_rejected(listen):
    with pytest.raises(StreamerError, match="expected host:port"), run_server(listen, FakeWorker()):
        pass


def test_a_busy_port_names_the_setting():
    with (
        run_server("127.0.0.1:0", FakeWorker()) as bound_address,
        pytest.raises(StreamerError, match="setting listen"),
        run_server(bound_address, FakeWorker()),
    ):
        pass


@pytest.mark.slow
def test_a_scrape_is_compressed_on_request(address):
    assert b"\nstreamer_novelty{" in send_request(address, "/metrics")[1]
    assert b"\nstreamer_novelty{" in gzip.decompress(
        send_request(address, "/metrics", headers={"Accept-Encoding": "gzip"})[1]
    )


def test_the_cause_is_served_as_json(address):
    cause = fetch_novelty_verdict(address)["incidents"][-1]["cause"]
    assert {shift["item"] for shift in cause["items"]} == {f"item-{rank}" for rank in range(1, 11)}
    assert cause["from_items"] < -1


def test_traces_belong_to_the_requested_segment(address):
    traces = json.loads(send_request(address, "/api/traces?model=als&surface=home")[1])
    assert [trace["metric"] for trace in traces] == MetricPlan(Settings()).monitored_metrics
    assert traces[0]["value"][-1] < traces[0]["low"][-1]
    assert send_request(address, "/api/traces?model=none") == (200, b"[]")


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({"Content-Type": "text/plain"}, ACCEPT_ALS_BODY, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, ACCEPT_ALS_BODY, 415),
        (JSON_HEADERS | {"Origin": "https://other.example"}, ACCEPT_ALS_BODY, 403),
        (JSON_HEADERS | {"Origin": "null"}, ACCEPT_ALS_BODY, 403),
        (JSON_HEADERS | {"Origin": "http://rebound.example", "Host": "rebound.example"}, ACCEPT_ALS_BODY, 403),
        (JSON_HEADERS, "{", 400),
        (JSON_HEADERS, "{}", 400),
        (JSON_HEADERS, '{"labels": {}, "model": "als"}', 400),
        (JSON_HEADERS, '{"labels": {"model": ["als"]}}', 404),
        (JSON_HEADERS, '{"labels": {"model": "alz"}}', 404),
        (JSON_HEADERS, '{"labels": {"model": "als"}, "metric": "gini"}', 404),
    ],
)
@pytest.mark.slow
def test_a_forged_or_invalid_request_accepts_nothing(address, headers, body, status):
    assert send_request(address, "/api/accept", body, headers)[0] == status
    assert fetch_novelty_verdict(address)["drift"] == -1


def test_the_page_may_accept_from_behind_a_tls_proxy(address):
    headers = JSON_HEADERS | {"Origin": "https://streamer.example", "Sec-Fetch-Site": "same-origin"}
    assert send_request(address, "/api/accept", ACCEPT_ALS_BODY, headers)[0] == 200
    assert fetch_novelty_verdict(address)["drift"] == 0


def test_the_accept_command_ends_the_incident(address):
    result = CliRunner().invoke(cli, ["accept", "model=als", "--metric", "novelty", "--worker", address])
    assert "Accepted" in result.output
    assert fetch_novelty_verdict(address)["drift"] == fetch_novelty_verdict(address, ALS | {"model": "*"})["drift"] == 0


def test_the_accept_command_reports_errors(address):
    def run_accept(*arguments):
        return CliRunner().invoke(cli, ["accept", "--worker", address, *arguments])

    assert "give --all" in run_accept().output
    assert "is not LABEL=VALUE" in run_accept("als").output
    assert "nothing that is watched" in str(run_accept("model=alz").exception)
    assert "no worker answers" in str(run_accept("model=als", "--worker", f"127.0.0.1:{find_free_port()}").exception)
    assert fetch_novelty_verdict(address)["drift"] == -1
