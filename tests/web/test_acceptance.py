"""Tests accepting a change and undoing the acceptance, in headless Chromium."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from click.testing import CliRunner
from playwright.sync_api import expect

from streamer.cli import cli
from streamer.engine.engine import Engine
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, MINUTE_MS
from streamer.simulator import Simulator
from streamer.web.permission import Permission
from tests.web.conftest import restore_worker
from tests.web.fakes import CLOCK_MS, FakeWorker
from tests.web.test_server import ACCEPT_ALS_BODY, JSON_HEADERS, fetch_novelty_verdict, send_request

NOVELTY_IS_DOWN = re.compile(r"Novelty is down \d+% in model als")


def find_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press_tab_until_focused(page, control):
    for _ in range(60):
        page.keyboard.press("Tab")
        if control.evaluate("control => control === document.activeElement"):
            return
    raise AssertionError("the Tab key does not reach the control")


@contextmanager
def run_proxy(worker_address, prefix):
    """Forwards paths under `prefix` to `worker_address`, and answers 404 to others. Yields the base URL."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
            headers = {name: value for name, value in self.headers.items() if name not in ("Host", "Accept-Encoding")}
            has_prefix = self.path.startswith(f"{prefix}/")
            status, response_body = (
                send_request(worker_address, self.path.removeprefix(prefix), body, headers)
                if has_prefix
                else (404, b"")
            )
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if response_body.startswith(b"<") else "application/json")
            self.end_headers()
            self.wfile.write(response_body)

        do_GET = do_POST = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()


def test_accepting_twice_in_the_first_minute_equals_accepting_once(page, open_live_page, simulated_incident):
    accepted_once, accepted_twice = (restore_worker(*simulated_incident[0]) for _ in range(2))
    while not any(verdict.drift and verdict.metric == "novelty" for verdict in accepted_once.report.drift.verdicts):
        for worker in (accepted_once, accepted_twice):
            worker.advance_to(worker.report.clock + MINUTE_MS)
    accepted_once.engine.accept_drift({"model": "als", "surface": "home"})

    address = open_live_page(accepted_twice, "#model=als&surface=home")
    post_urls = []
    page.on("request", lambda request: request.method == "POST" and post_urls.append(request.url))
    find_button(page, "Accept as normal").click()
    find_button(page, "Accept").dblclick()
    expect(find_button(page, "Undo acceptance")).to_be_visible()
    assert len(post_urls) == 1
    assert send_request(address, "/api/accept", ACCEPT_ALS_BODY, JSON_HEADERS)[0] == 200

    for worker in (accepted_once, accepted_twice):
        worker.advance_to(worker.report.clock + 2 * HOUR_MS)
    assert accepted_twice.report.drift == accepted_once.report.drift
    assert all(incident.accepted for verdict in accepted_twice.report.drift.verdicts for incident in verdict.incidents)
    page.clock.run_for(5000)
    expect(page.locator("#clock")).to_contain_text("01:4")
    expect(page.locator("h1")).to_have_text("No drift")


def test_an_acceptance_is_marked_and_undone_with_the_keyboard_alone(page, open_live_page, worker):
    open_live_page(worker)
    press_tab_until_focused(page, find_button(page, "Accept as normal"))
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(page.locator("h1")).to_have_text(NOVELTY_IS_DOWN)
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("No drift")
    expect(page.locator("#acceptance")).to_contain_text("Accepted as normal on 1 Jan 00:00 UTC")
    expect(page.locator(".main-chart svg .accepted")).to_have_count(1)
    expect(page.locator("#incidents")).to_contain_text("accepted")

    expect(find_button(page, "Undo acceptance")).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(NOVELTY_IS_DOWN)
    expect(find_button(page, "Undo acceptance")).to_have_count(0)
    expect(page.locator(".main-chart svg .accepted")).to_have_count(0)  # The incident is open again.

    press_tab_until_focused(page, find_button(page, "7d"))
    page.keyboard.press("Space")
    press_tab_until_focused(page, page.locator(".main-chart .plot"))
    page.keyboard.press("End")
    expect(page.locator(".tooltip")).to_contain_text("1 Jan 2026 00:00 UTC")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".tooltip")).to_contain_text("31 Dec 2025")
    assert page.url.endswith("#model=als&surface=home&view.range=7d")


def test_the_page_works_behind_a_proxy_with_a_prefix_and_asks_for_the_token(page, open_live_page, worker):
    address = open_live_page(worker, "", Permission("0.0.0.0:6066", "sesame"))
    with run_proxy(address, "/teams/search") as url:
        page.goto(f"{url}/")
        expect(page.locator(".main-chart svg .band")).to_be_visible()
        find_button(page, "Accept as normal").click()
        page.get_by_label("token").fill("wrong")
        find_button(page, "Accept").click()
        expect(page.locator("#confirm-error")).to_contain_text("not the worker's token")
        assert fetch_novelty_verdict(address)["drift"] == -1
        page.get_by_label("token").fill("sesame")
        find_button(page, "Accept").click()
        expect(page.locator("h1")).to_have_text("No drift")
        find_button(page, "Undo acceptance").click()
        find_button(page, "Undo").click()
        expect(page.locator("h1")).to_have_text(NOVELTY_IS_DOWN)
        page.get_by_label("Metric", exact=True).select_option("diversity")
        expect(page.locator("#plot-diversity .line")).to_be_visible()
        page.get_by_role("link", name="Metrics").click()
        expect(page).to_have_url(f"{url}/metrics")


def test_a_read_only_worker_shows_no_accept_button(page, open_live_page, worker):
    open_live_page(worker, "", Permission("0.0.0.0:6066"))
    expect(page.locator("#acceptance")).to_contain_text("STREAMER_ACCEPT_TOKEN")
    expect(page.locator("#acceptance button")).to_have_count(0)


def test_a_floor_breach_is_shown_and_cannot_be_accepted(page, open_live_page):
    worker = FakeWorker(
        None, Engine(Settings.parse(drift_floor="novelty=9")), simulator=Simulator(1, CLOCK_MS - 3 * HOUR_MS)
    )
    worker.advance_to(CLOCK_MS)
    address = open_live_page(worker, "#model=als&surface=home")
    expect(page.locator("#status-banner")).to_contain_text("Novelty is below its floor of 9.00")
    expect(page.locator("#status-banner")).not_to_contain_text("%")
    expect(page.locator("#acceptance")).to_contain_text("lower the setting drift_floor")
    expect(page.locator("#acceptance button")).to_have_count(0)
    expect(page.locator(".main-chart .reference-label", has_text="floor")).to_be_visible()
    error = CliRunner().invoke(cli, ["accept", "model=als", "--worker", address]).exception
    assert "below its floor of 9" in str(error)


def test_the_command_undoes_an_acceptance_once(address):
    def run_accept(*flags):
        return CliRunner().invoke(cli, ["accept", "model=als", "--worker", address, *flags])

    run_accept()
    assert "Undid" in run_accept("--undo").output
    assert (fetch_novelty_verdict(address)["drift"], fetch_novelty_verdict(address)["accepted_at"]) == (-1, None)
    assert "no acceptance to undo" in str(run_accept("--undo").exception)
