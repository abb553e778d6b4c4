"""Tests the status banner, the detail pane and the page's isolation, in headless Chromium."""

from dataclasses import replace

from playwright.sync_api import expect

from streamer.engine.metrics.plan import MetricPlan
from streamer.model.drift import DriftReport
from streamer.settings import Settings
from streamer.web.server import run_server
from tests.web.fakes import REPORT, FakeWorker, make_drifting_report, make_firing_verdict, make_segment


def assert_incident_is_shown(page):
    expect(page.locator("h1")).to_contain_text("Novelty is down")
    expect(page.locator("h1")).to_contain_text("model als · surface home")
    expect(page.locator(".cause")).to_contain_text("item-1")
    expect(page.locator("#detail .plot svg")).to_have_count(len(MetricPlan(Settings()).monitored_metrics))
    expect(page.locator("#status-banner.danger")).to_contain_text("Critical:")
    for selector in (".band", ".line", ".incident", ".reference"):
        assert page.locator(f".main-chart svg {selector}").first.bounding_box()["width"] > 20
    expect(page.locator("#side-by-side")).to_contain_text("Personalization")
    expect(page.locator("#differences")).to_contain_text("Compared with trending")
    expect(page.locator("#checks")).to_contain_text("Matched a list")


def test_the_live_page_shows_the_incident_and_loads_no_external_resource(page, address):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"http://{address}/")
    assert_incident_is_shown(page)
    page.locator("#segments").get_by_text("explorer").click()
    expect(page.locator("#detail h2")).to_have_text("model explorer · surface home")
    page.locator(".main-chart .plot").hover()
    expect(page.locator(".tooltip")).to_contain_text("Band")
    page.locator("#side-by-side").get_by_role("button", name="Novelty").click()
    expect(page.locator("#headline-metrics tbody a")).to_have_text(
        ["model explorer · surface home", "model trending · surface home", "model als · surface home"]
    )
    assert all(url.startswith(f"http://{address}/") for url in requests)


def test_a_cross_origin_page_cannot_accept(page, address, worker):
    with run_server("127.0.0.1:0", FakeWorker()) as other_address:
        page.goto(f"http://{other_address}/healthz")
        page.evaluate(
            """url => Promise.allSettled(["cors", "no-cors"].map((mode) => fetch(url,
                {method: "POST", mode, headers: {"Content-Type": "application/json"}, body: '{"labels": {}}'})))""",
            f"http://{address}/api/accept",
        )
    assert worker.engine.build_report().drift.verdicts[0].drift == -1


def test_the_page_tracks_the_worker_from_startup_to_shutdown(page, worker):
    report = worker.report
    worker.report = None
    worker.readiness_problem = "compiling"
    page.clock.install()
    with run_server("127.0.0.1:0", worker) as address:
        page.goto(f"http://{address}/")
        expect(page.locator("#status-banner")).to_contain_text("Compiling")
        worker.report = report
        worker.readiness_problem = None
        page.clock.run_for(5000)
        assert_incident_is_shown(page)
    page.clock.run_for(5000)
    expect(page.locator("h1")).to_have_text("The worker does not respond")


def test_labels_and_ids_are_not_parsed_as_html(page, open_report_page):
    markup = "</script><img src=x onerror=alert(1)><!--$initial_data &amp; #?=\u2028'\""
    open_report_page(make_drifting_report({"model": markup}, item=markup))
    page.locator("#segments a").click()
    for selector in ("h1", "#detail h2", ".cause", "#side-by-side", "#differences"):
        assert markup in page.locator(selector).text_content()
    assert page.locator("img").count() == 0


def test_the_drifting_segment_is_first_among_200(page, open_report_page):
    label_sets = [{"model": f"model-{index}", "surface": "home"} for index in range(200)]
    verdicts = [replace(REPORT.drift.verdicts[2], labels=labels) for labels in label_sets]
    verdicts[150] = make_firing_verdict(label_sets[150])
    report = replace(
        REPORT, segments=tuple(make_segment(labels, 3) for labels in label_sets), drift=DriftReport(tuple(verdicts))
    )
    open_report_page(report)
    expect(page.locator("#segments a").first).to_contain_text("model-150")
    expect(page.locator("#detail h2")).to_contain_text("model-150")
    page.get_by_label("Filter segments").fill("model-19")
    expect(page.locator("#segments a")).to_have_count(11)
    expect(page.locator("#headline-metrics tbody tr")).to_have_count(11)


def test_segments_that_drift_together_are_named_by_their_shared_labels(page, open_report_page):
    label_sets = [{"model": "als", "surface": surface, "country": "unknown"} for surface in ("cart", "home", "mail")]
    drift = DriftReport(tuple(map(make_firing_verdict, label_sets)))
    open_report_page(replace(REPORT, segments=[make_segment(labels, 2) for labels in label_sets], drift=drift))
    expect(page.locator("h1")).to_have_text("Novelty has drifted in 3 segments of model als")


def test_a_warning_has_the_warning_color_and_its_cause_uses_the_metric_unit(page, open_report_page):
    verdict = make_firing_verdict({"model": "als"})
    cause = replace(verdict.incidents[0].cause, from_items=-0.003, from_popularity=0.0, from_traffic=-0.001)
    overrides = {"value": 0.004, "expected": 0.008, "severity": "notice"}
    verdict = replace(
        verdict, metric="serendipity", incidents=(replace(verdict.incidents[0], cause=cause, **overrides),), **overrides
    )
    open_report_page(replace(make_drifting_report(verdict.labels), drift=DriftReport((verdict,))))
    expect(page.locator("#status-banner.warning")).to_contain_text("Warning: 0.0040 against an expected 0.0080")
    expect(page.locator(".cause")).to_contain_text("Change in serendipity")
    expect(page.locator(".cause tbody").first).to_have_text(
        "A change within the models−0.0030Traffic moved between models−0.0010"
    )


def test_an_input_problem_overrides_the_no_drift_headline(page, open_report_page):
    report_without_drift = replace(REPORT, drift=DriftReport(REPORT.drift.verdicts[2:]))
    open_report_page(report_without_drift, {"input_gaps_total": {("interactions",): 1}})
    expect(page.locator("h1")).to_have_text("Check the input")
