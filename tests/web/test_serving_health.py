"""Tests how the live page and the standalone report show empty lists and silent segments, in headless Chromium."""

from dataclasses import replace
from itertools import product

import pytest
from playwright.sync_api import expect

from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.model.drift import DriftReport
from streamer.settings import Settings
from streamer.web.exposition import render_exposition
from streamer.web.standalone import render_standalone_page
from tests.driver import DAY_MS, HOUR_MS, MINUTE_MS, START_MS, make_interaction, make_recommendation
from tests.events import make_step
from tests.web.fakes import FakeWorker, make_drifting_report, make_firing_verdict

LIST_INTERVAL_MS = MINUTE_MS // 4
FAULT_OFFSET_MS = 3 * DAY_MS + 12 * HOUR_MS


def run_worker(change_list, fault_offset_ms=FAULT_OFFSET_MS):
    """Serves the surfaces home and cart until an hour after `fault_offset_ms`. Returns the worker and its alerts.

    From that offset on, `change_list` replaces each list of cart, or drops it by returning None.
    """
    settings = Settings.parse(enabled_metrics="novelty,hit_rate,empty_share,list_length")
    worker = FakeWorker(None, Engine(settings), timeline=Timeline(settings.windows))
    alerts = []
    for start_ms in range(0, fault_offset_ms + HOUR_MS, HOUR_MS):
        events = []
        for offset_ms, surface in product(range(start_ms, start_ms + HOUR_MS, LIST_INTERVAL_MS), ("home", "cart")):
            index = offset_ms // LIST_INTERVAL_MS
            user = f"u{index % 211}"
            items = [f"i{(index + rank) % 53}" for rank in range(4)]
            message = make_recommendation(user, items, offset_ms, model="als", surface=surface)
            is_faulty = surface == "cart" and offset_ms >= fault_offset_ms
            events += [
                make_interaction(user, f"i{index % 211 % 53}", offset_ms),
                change_list(message) if is_faulty else message,
            ]
        alerts += worker.engine.apply_step(make_step(list(filter(None, events)), START_MS + start_ms + HOUR_MS)).alerts
        worker.report = worker.engine.build_report()
        worker.timeline.add_report(worker.report)
    return worker, alerts


@pytest.fixture(scope="module")
def empty_surface():
    return run_worker(lambda message: message | {"items": []})


def get_segment_link(page, name):
    return page.locator("#segments a", has_text=name)


def test_empty_lists_are_the_headline_of_the_live_page(page, open_live_page, empty_surface):
    open_live_page(empty_surface[0])
    expect(page.locator("#status-banner.danger h1")).to_have_text("100% of lists are empty in model als · surface cart")
    expect(get_segment_link(page, "model als · surface cart")).to_contain_text("100% empty")
    expect(page.locator(".main-chart h3").first).to_contain_text("Empty share 1.00")
    row = page.locator("#headline-metrics tr", has_text="surface cart")
    expect(row.locator("[data-title='Empty share']")).to_have_text("1.00")
    expect(row.locator("[data-title='List length']")).to_have_text("0.00")


def test_empty_lists_are_in_the_headline_of_a_standalone_report(page, empty_surface, tmp_path):
    worker, alerts = empty_surface
    path = tmp_path / "report.html"
    path.write_text(render_standalone_page(worker.engine, worker.report, {}, worker.timeline, alerts), encoding="utf-8")
    page.goto(path.as_uri())
    expect(page.locator("#status-banner.danger h1")).to_contain_text("including empty lists")
    expect(page.locator("#headline-metrics th")).to_contain_text(["Empty share", "List length"])


def test_a_surface_that_stops_is_critical_and_its_segment_is_not_green(page, open_live_page):
    worker, _ = run_worker(lambda _: None)
    open_live_page(worker)
    expect(page.locator("#status-banner.danger h1")).to_have_text("Traffic has stopped in all models · surface cart")
    expect(page.locator("#plot-traffic .line")).to_be_visible()
    expect(page.locator(".main-chart")).to_contain_text("lists per minute")
    silent_link = get_segment_link(page, "model als · surface cart")
    expect(silent_link).to_contain_text("no recent lists")
    expect(silent_link.locator(".status-dot")).to_have_class("status-dot unknown")
    expect(get_segment_link(page, "model als · surface home").locator(".status-dot")).to_have_class(
        "status-dot success"
    )

    exposition = render_exposition(worker.report, {}).decode().splitlines()
    cart_verdicts = [line for line in exposition if line.startswith("streamer_drift{") and '"cart"' in line]
    assert [line.split()[-1] for line in cart_verdicts if 'metric="traffic"' in line] == ["-1"]
    assert len(cart_verdicts) == 1


def test_a_surface_that_stops_before_its_traffic_is_known_is_not_shown_as_no_drift(page, open_live_page):
    worker, alerts = run_worker(lambda _: None, fault_offset_ms=20 * HOUR_MS)
    assert alerts == []
    open_live_page(worker)
    expect(page.locator("#status-banner.unknown h1")).to_have_text("No recent lists in all models · surface cart")


def test_a_handover_keeps_the_banner_green_but_not_the_old_model(page, open_live_page):
    worker, _ = run_worker(lambda message: message | {"model": "als-v2"})
    open_live_page(worker)
    expect(page.locator("#status-banner.success h1")).to_have_text("No drift")
    expect(get_segment_link(page, "model als · surface cart")).to_contain_text("no recent lists")


def test_an_incident_above_a_ceiling_names_the_ceiling(page, open_report_page):
    verdict = make_firing_verdict({"model": "als"})
    incident = replace(verdict.incidents[0], direction=1, value=6.0, ceiling=5.0)
    verdict = replace(verdict, drift=1, value=6.0, incidents=(incident,))
    open_report_page(replace(make_drifting_report(verdict.labels), drift=DriftReport((verdict,))))
    expect(page.locator("h1")).to_have_text("Novelty is above its ceiling of 5.00 in model als")
    expect(page.locator(".main-chart .legend")).to_contain_text("ceiling 5.00")
