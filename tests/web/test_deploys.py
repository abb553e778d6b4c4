"""Deploys on the plots and in the cause, and the pages that an alert links to, in headless Chromium."""

import json

import numpy as np
from playwright.sync_api import expect

from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.simulator import BestsellerFallback, Simulator, TrafficProfile, encode_messages
from tests.offline.commands import read_json_lines, run_cli, write_json_lines
from tests.web.fakes import CLOCK_MS, REPORT, FakeWorker

ONSET_MS = CLOCK_MS - HOUR_MS
VERSIONS = ["v1", "v2", "<b>v3</b>"]


def write_log(directory):
    """Writes a log in which als has a harmless deploy, and ten hours later one that serves bestsellers."""
    incidents = [BestsellerFallback(ONSET_MS, model="als")]
    simulator = Simulator(1, CLOCK_MS - 2 * DAY_MS, TrafficProfile(lists_per_minute=20), incidents)
    interactions, lists = (list(map(json.loads, encode_messages(batch))) for batch in simulator.advance(CLOCK_MS))
    for message in lists:
        deploy_count = np.searchsorted([ONSET_MS - 10 * HOUR_MS, ONSET_MS], message["timestamp"], "right")
        message["version"] = VERSIONS[deploy_count if message["model"] == "als" else 0]
    return [
        *("--interactions", write_json_lines(directory / "interactions.jsonl", interactions)),
        *("--recommendations", write_json_lines(directory / "lists.jsonl", lists)),
    ]


def test_a_replay_names_the_deploy_in_its_alerts_its_plots_and_the_cause(page, tmp_path):
    report_path = tmp_path / "report.html"
    run_cli("replay", *write_log(tmp_path), "--alerts", tmp_path / "alerts.jsonl", "--report", report_path)
    alerts = read_json_lines(tmp_path / "alerts.jsonl")
    deploy = next(alert for alert in alerts if alert["severity"] == "page")["preceding_deploy"]
    assert (deploy["version"], deploy["labels"]["model"]) == (VERSIONS[2], "als")
    assert 0 <= deploy["timestamp"] - ONSET_MS < MINUTE_MS

    page.goto(f"{report_path.as_uri()}#model=als&surface=home&view.metric=novelty")
    expect(page.locator("#plot-novelty line.deploy")).to_have_count(2)
    expect(page.locator("#plot-novelty .deploy-label")).to_have_text([VERSIONS[2], VERSIONS[1]])
    expect(page.locator(".main-chart .legend")).to_contain_text("Deploy")
    expect(page.locator(".cause")).to_contain_text(f"Version {VERSIONS[2]} was deployed")

    page.goto(f"{report_path.as_uri()}#model=%2A&surface=home&view.metric=novelty")
    expect(page.locator("#plot-novelty .deploy-label").last).to_have_text("als v2")
    page.goto(f"{report_path.as_uri()}#model=trending&surface=home")
    expect(page.locator("line.deploy")).to_have_count(0)


def test_the_link_of_an_alert_may_have_labels_that_prometheus_has_added(page, open_live_page):
    open_live_page(FakeWorker(REPORT), "#model=trending&namespace=shop&surface=home&view.metric=novelty")
    expect(page.locator("#segments [aria-current]")).to_contain_text("trending")
    expect(page.locator("#detail [role=alert]")).to_have_count(0)


def test_the_runbook_has_an_anchor_for_an_alert_and_no_dead_link(page, open_live_page):
    open_live_page(FakeWorker(REPORT), "runbook#streamernolists")
    expect(page.locator(":target")).to_have_text("StreamerNoLists")
    expect(page.locator("a[href*='.md']")).to_have_count(0)
