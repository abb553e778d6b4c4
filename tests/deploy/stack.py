"""Runs Prometheus and Alertmanager on loopback with the files in deploy/, and a webhook for them to notify."""

import json
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import yaml

from tests.kafka_broker import find_free_port, wait_until
from tests.tools import ROOT, find_program


def fetch_json(address, path, body=None, **query):
    data = None if body is None else json.dumps(body).encode()
    request = Request(f"http://{address}{path}?{urlencode(query)}", data, {"Content-Type": "application/json"})
    with urlopen(request, timeout=60) as response:
        return json.loads(response.read() or "null")


@contextmanager
def run_webhook():
    """Runs a webhook. Yields its URL and the list to which it adds each notification."""
    notifications = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            notifications.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", notifications
        finally:
            server.shutdown()


def run_alertmanager(directory, webhook_url):
    config = yaml.safe_load((ROOT / "deploy/alertmanager/alertmanager.yml").read_text())
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": webhook_url}]
    for route in (config["route"], *config["route"]["routes"]):
        route.update(group_wait="1s", group_interval="1s")
    executable = find_program("prometheus-alertmanager", "alertmanager")
    return _run_server(directory / "alertmanager", config, executable, "--storage.path=.", "--cluster.listen-address=")


def run_prometheus(directory, worker_addresses, alertmanager_address):
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    config["global"].update(scrape_interval="1s", evaluation_interval="1s")
    config["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in config["rule_files"]]
    config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [alertmanager_address]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = worker_addresses
    return _run_server(directory / "prometheus", config, find_program("prometheus"), "--storage.tsdb.path=.")


@contextmanager
def _run_server(directory, config, *command):
    """Runs a server with `config` in the new `directory`, and yields its address once it is ready."""
    directory.mkdir()
    (directory / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{find_free_port()}"
    log_path = directory / "log"
    with log_path.open("w") as output:
        arguments = [*command, "--config.file=config.yml", f"--web.listen-address={address}"]
        process = subprocess.Popen(arguments, cwd=directory, stdout=output, stderr=output)

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        with suppress(OSError), urlopen(f"http://{address}/-/ready", timeout=10):
            return True
        return False

    try:
        wait_until(is_ready, command[0])
        yield address
    finally:
        process.kill()
        process.wait()
