"""Tests the file that `replay --report` writes, in headless Chromium."""

import json
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from streamer.cli import cli
from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.model.drift import Alert
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.simulator import Simulator, encode_messages
from streamer.web.standalone import render_standalone_page
from tests.web.fakes import ALS, CLOCK_MS
from tests.web.test_display import parse_numbers


@pytest.fixture
def run_replay(page, tmp_path):
    """A function that runs a replay, opens its report, and returns the printed summary."""

    def run_replay(interactions, lists, *flags):
        arguments = ["--interactions", interactions, "--recommendations", lists, "--report", tmp_path / "report.html"]
        result = CliRunner().invoke(cli, ["replay", *map(str, [*arguments, *flags])], catch_exceptions=False)
        page.goto((tmp_path / "report.html").as_uri())
        return result.output

    return run_replay


@pytest.fixture
def open_engine_page(page, tmp_path):
    def open_engine_page(engine, timeline, alerts):
        path = tmp_path / "report.html"
        path.write_text(render_standalone_page(engine, engine.build_report(), {}, timeline, alerts), "utf-8")
        page.goto(path.as_uri())

    return open_engine_page


def read_tooltip_after_key(plot, key):
    plot.press(key)
    return plot.locator(".tooltip").inner_text()


def test_six_months_are_plotted_in_full_and_the_table_matches_the_summary(page, run_replay, data, tmp_path):
    files = (data / "movietweetings" / f"{name}.jsonl.gz" for name in ("interactions", "recommendations"))
    summary = run_replay(*files, "--alerts", tmp_path / "alerts")
    for model in ("item-knn", "popular", "random"):
        summary_row = re.search(rf"^{model} +unknown (.*)", summary, re.MULTILINE)[1]
        assert parse_numbers(page.locator("#headline-metrics tr", has_text=model).inner_text()) == parse_numbers(
            summary_row
        )
    expect(page.locator("#headline-metrics")).to_be_in_viewport()

    alerts = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    severities = [alert["severity"] for alert in alerts if alert["state"] == "firing"]
    if severities:
        assert parse_numbers(page.locator("h1").inner_text()) == [
            len(severities),
            *map(severities.count, ("page", "notice")),
        ]
    for link in page.locator("#segments a").all():
        link.click()
        expect(link).to_have_attribute("aria-current", "true")
        assert page.locator("#detail svg .incident").count() >= page.locator("#incidents tbody tr").count()
    page.locator("#segments").get_by_text("item-knn").click()
    assert "1 Mar 2013" in read_tooltip_after_key(page.locator("#plot-novelty"), "Home")
    assert "1 Sep 2013" in read_tooltip_after_key(page.locator("#plot-novelty"), "End")


def test_twenty_minutes_are_plotted_although_drift_has_no_verdict(page, run_replay, data):
    run_replay(*[data / "ranklens/events.jsonl.gz"] * 2, "--format", "metarank")
    expect(page.locator("#segments a")).to_have_text(["All lists", "Population"])
    for metric in ("novelty", "serendipity"):
        assert page.locator(f"#plot-{metric} .line").get_attribute("d").count("L") >= 15
        assert "16:30 UTC" in read_tooltip_after_key(page.locator(f"#plot-{metric}"), "Home")


def test_the_report_shows_novelty_against_relevance_outcomes_and_groups(page, run_replay, tmp_path):
    paths = tmp_path / "interactions.jsonl", tmp_path / "lists.jsonl"
    for path, batch in zip(paths, Simulator(1, CLOCK_MS).advance(CLOCK_MS + 4 * HOUR_MS), strict=True):
        path.write_bytes(b"\n".join(encode_messages(batch)))
    brands = "".join(f"item-{rank},{'large' if rank < 100 else 'small'}\n" for rank in range(1, 5001))
    (tmp_path / "items.csv").write_text(f"item_id,brand\n{brands}")
    flags = "--control als --outcomes click=click:1h --item-labels brand --catalogue"
    summary = run_replay(*paths, *flags.split(), tmp_path / "items.csv")

    def parse_summary_row(prefix):
        return parse_numbers(re.search(rf"^{prefix} (.*)", summary, re.MULTILINE)[1].replace("-", "−"))

    expect(page.locator("#trade-off circle")).to_have_count(3)
    expect(page.locator("#trade-off .error-bar")).to_have_count(4)
    control, explorer, _ = (
        parse_numbers(cell) for cell in page.locator("#trade-off [data-title=Novelty]").all_inner_texts()
    )
    assert [value - control[0] for value in explorer] == pytest.approx(
        parse_summary_row("explorer home +novelty"), abs=0.011
    )
    page.get_by_label("Relevance", exact=True).select_option("click_discovery_per_list")
    expect(page.locator("#trade-off svg")).to_contain_text("Click discovery per list")

    credited, familiar, discovery, popular, *_ = parse_summary_row("explorer +home +click")
    displayed_values = parse_numbers(page.locator("#outcomes tr", has_text="explorer").inner_text())
    assert displayed_values[:4] == [credited, discovery, popular, familiar]

    page.locator("#item-groups select").select_option(label="model explorer · surface home")
    displayed_values = parse_numbers(page.locator("#item-groups tr", has_text="small").inner_text())
    assert [share / 100 for share in displayed_values[:3]] == pytest.approx(
        parse_summary_row("explorer +home +small")[:3], abs=0.001
    )


def test_the_report_is_one_file_and_links_to_a_resolved_incident(page, open_engine_page, worker):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    worker.engine.accept_drift({})
    open_engine_page(
        worker.engine, worker.timeline, [Alert(CLOCK_MS - 15 * MINUTE_MS, ALS, "novelty", "firing", 2, 4, "page")]
    )
    expect(page.locator("#status-banner")).to_contain_text("All were resolved")
    expect(page.get_by_role("button", name="All", exact=True).first).to_have_attribute("aria-pressed", "true")
    page.get_by_role("button", name="Show").first.click()
    expect(page.get_by_role("button", name="2h")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".cause")).to_contain_text("item-1")
    expect(page.locator("#acceptance")).to_have_count(0)
    assert len(requests) == 1


def test_the_report_has_the_incidents_that_the_engine_has_dropped(page, open_engine_page, worker):
    alerts = []
    evicted_labels = {"model": "mf", "surface": "home"}
    for hour in range(25):
        warning = Alert(CLOCK_MS - 2 * DAY_MS + hour * HOUR_MS, evicted_labels, "novelty", "firing", 2, 4, "notice")
        escalations = [replace(warning, severity="page")] * (hour == 0)
        alerts += [
            warning,
            *escalations,
            replace([warning, *escalations][-1], time=warning.time + MINUTE_MS, state="resolved"),
        ]
    open_engine_page(worker.engine, worker.timeline, alerts)
    expect(page.locator("h1")).to_have_text("26 alerts: 1 critical and 25 warnings")
    page.locator("#segments").get_by_text("mf").click()
    expect(page.locator("#incidents tbody tr")).to_have_count(25)


def test_an_empty_log_has_a_report(page, open_engine_page):
    open_engine_page(Engine(Settings()), Timeline(Settings().windows), [])
    expect(page.locator("h1")).to_have_text("No lists were scored")
