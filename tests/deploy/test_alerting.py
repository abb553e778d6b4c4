"""Follows an alert from Kafka through two replicas, Prometheus and Alertmanager to a webhook."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from string import Template
from threading import Event

import pytest

from streamer.demo.producer import get_wall_time_ms, produce_traffic
from streamer.kafka.client import KafkaLoop
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, MINUTE_MS
from streamer.simulator import BestsellerFallback, Simulator, TrafficProfile, encode_messages
from tests.deploy.stack import fetch_json, run_alertmanager, run_prometheus, run_webhook
from tests.kafka_broker import find_free_port, wait_until
from tests.tools import ROOT
from tests.worker.process import WorkerProcess

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/streamer.json").read_text())
# The traffic varies little over the day, so that the outcome does not depend on when the test runs.
SHAPE = TrafficProfile(
    lists_per_minute=45,
    user_count=5000,
    item_count=2000,
    daily_traffic_amplitude=0.1,
    daily_novelty_range=0.05,
    weekend_novelty=1,
)
BACKLOG_MS = 30 * HOUR_MS


@contextmanager
def feed_in_background(settings, simulator):
    stop_event = Event()
    with KafkaLoop(settings) as kafka_loop, ThreadPoolExecutor(1) as executor:
        future = executor.submit(produce_traffic, kafka_loop, simulator, stop_event)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


def run_query(address, expression):
    return fetch_json(address, "/api/v1/query", query=expression)["data"]["result"]


def query_value(address, expression):
    return next((float(series["value"][1]) for series in run_query(address, expression)), None)


def list_dashboard_queries(address):
    """Returns each query with its panel's title. Variables are filled in as Grafana would fill them."""
    variables = {"__rate_interval": "5m", "__range": "6h"}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        response = fetch_json(
            address, f"/api/v1/label/{label}/values", **{"match[]": Template(series).substitute(variables)}
        )
        default_value = variable.get("current", {}).get("value", response["data"][0])
        assert default_value in ["$__all", *response["data"]]
        # A variable with no value for "All" is one that panels are repeated over.
        variables[variable["name"]] = (
            variable.get("allValue", response["data"][0]) if default_value == "$__all" else default_value
        )
    panels = [panel for row in DASHBOARD["panels"] for panel in (row, *row.get("panels", []))]
    return [
        (panel["title"], Template(target["expr"]).substitute(variables))
        for panel in panels
        for target in panel.get("targets", [])
    ]


def test_an_incident_pages_once_and_the_dashboard_has_data(kafka, new_topic, tmp_path):
    topics = {f"{name}_topic": new_topic(name) for name in ("interactions", "recommendations")}
    catalogue = tmp_path / "items.csv"
    catalogue.write_text(
        "item_id,tags,brand\n"
        + "".join(f"item-{rank},genre-{rank % 7},{rank % 3}\n" for rank in range(1, SHAPE.item_count + 1))
    )
    shared_settings = topics | {
        "brokers": kafka.address,
        "lateness": "1s",
        "idle_timeout": "1h",
        "snapshot_interval": "5s",
    }
    metric_module = tmp_path / "custom_metrics.py"
    metric_module.write_text("import streamer\n@streamer.metric\ndef depth(items): return items.rank")
    shared_settings |= {"control": "trending", "catalogue": str(catalogue), "metric_modules": str(metric_module)}
    shared_settings |= {"outcomes": "click=click:1h", "item_labels": "brand", "fresh_for": "1h"}
    addresses = [f"127.0.0.1:{find_free_port()}" for _ in range(2)]
    workers = [
        WorkerProcess(
            tmp_path / f"{name}.log", shared_settings | {"group": name, "state_dir": tmp_path / name, "listen": address}
        )
        for name, address in zip(("replica-a", "replica-b"), addresses, strict=True)
    ]

    # The backlog holds an incident that is long over, and ends ten minutes ago.
    end = get_wall_time_ms() - 10 * MINUTE_MS
    resolved_incident = BestsellerFallback(end - 4 * HOUR_MS, end=end - 3 * HOUR_MS, model="als")
    simulator = Simulator(3, end - BACKLOG_MS, SHAPE, [resolved_incident])
    for topic, batch in zip(topics.values(), simulator.advance(end), strict=True):
        kafka.produce(topic, encode_messages(batch), compression_type="lz4")

    with ExitStack() as stack:
        url, notifications = stack.enter_context(run_webhook())
        alertmanager_address = stack.enter_context(run_alertmanager(tmp_path, url))
        prometheus_address = stack.enter_context(run_prometheus(tmp_path, addresses, alertmanager_address))

        def wait_for_value(expression, expected):
            wait_until(
                lambda: query_value(prometheus_address, expression) == expected, f"{expression} to be {expected}"
            )

        def list_pager_notifications():
            return [notification for notification in notifications if notification["receiver"] == "pager"]

        for worker in workers:
            stack.callback(worker.start().kill)
        wait_for_value("count(streamer_catching_up == 0)", 2)
        wait_for_value('count(job:streamer_drift{metric="novelty"} == 0)', 4)
        verdicts = fetch_json(addresses[0], "/api/drift")["verdicts"]
        assert any(verdict["incidents"] for verdict in verdicts if verdict["labels"]["model"] == "als")
        assert list_pager_notifications() == []

        simulator.add_incidents(BestsellerFallback(end, model="explorer"))
        stack.enter_context(feed_in_background(Settings.parse(**shared_settings), simulator))
        (alert,) = wait_until(list_pager_notifications, "a page")[0]["alerts"]
        metric = alert["labels"]["metric"]  # Either may be the first to raise a critical alert.
        assert metric in ("novelty", "personalization")
        expected_labels = {"job": "streamer", "metric": metric, "model": "explorer", "surface": "home"}
        assert alert["labels"] == expected_labels | {"alertname": "StreamerNoveltyDrift", "severity": "critical"}
        assert alert["annotations"]["summary"] == f"{metric} is below its expected band for model=explorer surface=home"

        wait_for_value('count(streamer_drift{model="*", metric="novelty"} == -1)', 2)
        wait_for_value("count(streamer_snapshot_age_seconds)", 2)
        queries = list_dashboard_queries(prometheus_address)
        assert len(queries) > 60
        empty_panels = [title for title, expression in queries if not run_query(prometheus_address, expression)]
        assert empty_panels == ["Shadow overlap"]  # No model here is a shadow.
        assert query_value(prometheus_address, dict(queries)["Critical segments"]) == 1
        assert query_value(prometheus_address, dict(queries)["Healthy workers"]) == 2
        cross_points = run_query(prometheus_address, dict(queries)["Novelty against $relevance"])
        assert len(cross_points) == 2 * 5  # five points for each of two variants
        assert query_value(prometheus_address, dict(queries)["Users"]) == pytest.approx(
            workers[0].sum_series("users"), rel=0.01
        )

        for worker in workers:
            worker.kill()
        wait_for_value("sum(up)", 0)
        stat_titles = {panel["title"] for panel in DASHBOARD["panels"] if panel["type"] == "stat"}
        stat_values = {
            title: query_value(prometheus_address, expression) for title, expression in queries if title in stat_titles
        }
        assert stat_values == dict.fromkeys(stat_titles) | {"Healthy workers": 0}
        workers[0].start()
        firing_expression = 'streamer_drift{model="explorer", metric="novelty"} == -1'
        wait_for_value(f"count({firing_expression} unless on (instance) instance:streamer_behind)", 1)
        assert [notification["status"] for notification in list_pager_notifications()] == ["firing"]

        fetch_json(addresses[0], "/api/accept", {"labels": {"model": "explorer"}})
        wait_until(lambda: len(list_pager_notifications()) > 1, "the page to resolve")
        assert [notification["status"] for notification in list_pager_notifications()] == ["firing", "resolved"]
        rules = [
            rule
            for group in fetch_json(prometheus_address, "/api/v1/rules")["data"]["groups"]
            for rule in group["rules"]
        ]
        assert [rule["name"] for rule in rules if rule["health"] != "ok"] == []


def test_an_empty_surface_reaches_the_webhook_with_its_values_its_deploy_and_links(kafka, new_topic, tmp_path):
    topics = {f"{name}_topic": new_topic(name) for name in ("interactions", "recommendations")}
    end = get_wall_time_ms()
    deployed_at = end - 15 * MINUTE_MS
    interactions, lists = Simulator(3, end - BACKLOG_MS, replace(SHAPE, lists_per_minute=12)).advance(end)
    messages = [
        message | ({"version": "v2", "items": []} if message["timestamp"] >= deployed_at else {"version": "v1"})
        for message in map(json.loads, encode_messages(lists))
    ]
    kafka.produce(topics["interactions_topic"], encode_messages(interactions))
    kafka.produce(topics["recommendations_topic"], [json.dumps(message).encode() for message in messages])
    settings = topics | {"brokers": kafka.address, "lateness": "1s", "idle_timeout": "1h", "labels": "surface"}
    worker = WorkerProcess(tmp_path / "worker.log", settings | {"group": "empty", "state_dir": tmp_path / "state"})

    with ExitStack() as stack:
        stack.callback(worker.start().kill)
        url, notifications = stack.enter_context(run_webhook())
        alertmanager_address = stack.enter_context(run_alertmanager(tmp_path, url))
        prometheus_address = stack.enter_context(run_prometheus(tmp_path, [worker.address], alertmanager_address))
        (notification,) = wait_until(
            lambda: [notification for notification in notifications if notification["receiver"] == "pager"],
            "a critical notification",
        )
        (alert,) = notification["alerts"]
        expected_labels = {"job": "streamer", "metric": "empty_share", "surface": "home"}
        assert alert["labels"] == expected_labels | {"alertname": "StreamerEmptyLists", "severity": "critical"}
        annotations = alert["annotations"]
        assert annotations["summary"] == "Too many lists are empty for surface=home"
        assert float(annotations["value"]) > 0.5
        assert float(annotations["expected"]) < 0.01
        assert annotations["deploy"].startswith("version v2 at 20")
        assert annotations["segment_url"] == "http://127.0.0.1:6066/#surface=home&view.metric=empty_share"
        assert annotations["runbook"] == "http://127.0.0.1:6066/runbook#streameremptylists"
        assert '<h2 id="streameremptylists">' in worker.send_request("/runbook")[1]

        (deploy_annotation,) = DASHBOARD["annotations"]["list"]
        expression = Template(deploy_annotation["expr"]).substitute(job="streamer", model=".*", surface=".*")
        first_deployed_list = next(message for message in messages if message["version"] == "v2")
        assert query_value(prometheus_address, expression) == pytest.approx(first_deployed_list["timestamp"], abs=1)


def test_a_cause_inhibits_its_symptoms_and_nothing_else(tmp_path):
    home_labels = {"job": "shop", "surface": "home"}
    expected_active = [
        home_labels | {"alertname": "StreamerNoveltyDrift", "model": "als"},
        home_labels | {"alertname": "StreamerMetricDrift", "model": "explorer"},
        {"alertname": "StreamerDown", "job": "shop", "instance": "a"},
        {"alertname": "StreamerLagging", "job": "shop", "instance": "b"},
        {"alertname": "StreamerRejects", "job": "news"},
        {"alertname": "StreamerNoData", "job": "shop"},
    ]
    inhibited = [
        home_labels | {"alertname": "StreamerMetricDrift", "model": "als"},
        home_labels | {"alertname": "StreamerMetricDrift", "model": "*"},
        {"alertname": "StreamerLagging", "job": "shop", "instance": "a"},
        {"alertname": "StreamerPartitionsMissing", "job": "shop"},
        {"alertname": "StreamerNoData", "job": "news"},
    ]
    with run_webhook() as (url, _), run_alertmanager(tmp_path, url) as alertmanager_address:
        fetch_json(
            alertmanager_address, "/api/v2/alerts", [{"labels": labels} for labels in expected_active + inhibited]
        )

        def are_only_causes_active():
            active = [
                alert["labels"] for alert in fetch_json(alertmanager_address, "/api/v2/alerts", inhibited="false")
            ]
            return len(active) == len(expected_active) and all(labels in active for labels in expected_active)

        wait_until(are_only_causes_active, "only the causes to be active")
