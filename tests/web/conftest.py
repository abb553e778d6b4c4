import copy
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from streamer.columnar.serialization import load_deferred
from streamer.engine.engine import Engine
from streamer.engine.timeline import Timeline
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS
from streamer.simulator import BestsellerFallback, Simulator
from streamer.web.page import render_page
from streamer.web.server import run_server
from streamer.web.status import build_status
from tests.tools import find_program
from tests.web.fakes import CLOCK_MS, FakeWorker

SETTINGS = Settings.parse(control="trending", fresh_for="1h")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def simulated_incident():
    """The arguments of `restore_worker` at the start of an incident, and again twenty minutes later."""
    engine = Engine(SETTINGS)
    incident_start = CLOCK_MS - 20 * MINUTE_MS
    simulator = Simulator(1, CLOCK_MS - 2 * DAY_MS, incidents=[BestsellerFallback(incident_start, model="als")])
    worker = FakeWorker(None, engine, simulator=simulator, timeline=Timeline(SETTINGS.windows))
    states = []
    for clocks in (
        [*range(CLOCK_MS - 2 * DAY_MS, incident_start, 2 * HOUR_MS), incident_start],
        range(incident_start + 5 * MINUTE_MS, CLOCK_MS + 1, 5 * MINUTE_MS),
    ):
        for clock in clocks:
            worker.advance_to(clock)
        states.append((load_deferred(engine.create_checkpoint()), copy.deepcopy(simulator), copy.copy(worker.timeline)))
    return states


def restore_worker(checkpoint, simulator, timeline):
    engine = Engine(SETTINGS)
    engine.restore(copy.deepcopy(checkpoint))
    return FakeWorker(engine.build_report(), engine, simulator=copy.deepcopy(simulator), timeline=copy.copy(timeline))


@pytest.fixture
def worker(simulated_incident):
    """A worker twenty minutes after the model als fell back to bestsellers."""
    return restore_worker(*simulated_incident[1])


@pytest.fixture
def engine(worker):
    return worker.engine


@pytest.fixture
def address(worker):
    with run_server("127.0.0.1:0", worker) as address:
        yield address


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium", "chromium-browser"))


@pytest.fixture
def page(browser):
    """A browser tab. The test fails on a script error or a violation of the Content Security Policy."""
    page = browser.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def open_live_page(page):
    """A function that serves a worker, opens its page with a fake browser clock, and returns the address."""
    with ExitStack() as stack:

        def open_live_page(worker, fragment="", *permission):
            address = stack.enter_context(run_server("127.0.0.1:0", worker, *permission))
            page.goto(f"http://{address}/{fragment}")
            return address

        page.clock.install()
        yield open_live_page


@pytest.fixture
def open_report_page(page, tmp_path):
    """A function that opens a standalone page for a report, with no plots."""

    def open_report_page(report, samples=None):
        text = render_page(build_status(report, samples or {}), {"traces": [], "details": []})
        path = tmp_path / "report.html"
        path.write_text(text, encoding="utf-8")
        page.goto(path.as_uri())

    return open_report_page
