"""Tests what the page displays in headless Chromium: staleness, the URL state, plots, captions and tables."""

import re
import signal
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from streamer.engine.metrics import METRICS
from streamer.model.drift import DriftReport
from streamer.model.report import Difference
from streamer.settings.values import MINUTE_MS
from tests.web.fakes import ALS, CLOCK_MS, REPORT, TRENDING, FakeWorker, make_firing_verdict, make_segment
from tests.worker.harness import KafkaTestHarness, generate_events

ALS_NAME = "model als · surface home"
NUMBER_PATTERN = r"−?\d[\d,]*\.?\d*"


def parse_numbers(text):
    return [float(match.replace("−", "-").replace(",", "")) for match in re.findall(NUMBER_PATTERN, text)]


def find_pressed_button(page, group):
    return page.get_by_role("group", name=group, exact=True).locator("[aria-pressed=true]")


def test_selected_text_stays_selected_and_hides_no_new_incident(page, open_live_page):
    worker = FakeWorker(replace(REPORT, drift=DriftReport(REPORT.drift.verdicts[2:])))
    open_live_page(worker)
    page.locator("#checks dt", has_text="Matched a list").select_text()
    worker.report = REPORT
    page.clock.run_for(5000)
    expect(page.locator("h1")).to_contain_text("Novelty is down")
    assert page.evaluate("getSelection().toString()") == "Matched a list"


@pytest.mark.parametrize(
    ("problem", "samples", "headline"),
    [
        ("no response from Kafka", {}, "The metric values were last updated at 1 Jan 00:00 UTC"),
        (None, {"catching_up": {(): 1}}, "The worker is catching up, and has reached 1 Jan 00:00 UTC"),
    ],
)
def test_stale_data_is_described_in_the_past_tense(page, open_live_page, worker, problem, samples, headline):
    open_live_page(worker)
    expect(page.locator("h1")).to_contain_text("Novelty is down")
    worker.health_problem = problem
    worker.metric_samples = samples
    page.clock.run_for(5000)
    expect(page.locator("h1")).to_have_text(headline)
    expect(page.locator("#status-banner")).to_contain_text("At that time: Novelty was down")
    expect(page.locator("#status-banner")).not_to_contain_text(" is down")


def test_the_headline_says_when_a_real_broker_stopped_answering(page, kafka, new_topic, tmp_path):
    with closing(KafkaTestHarness(kafka, new_topic, tmp_path)) as harness:
        harness.create_topics().send_events(generate_events(400))
        worker = harness.create_worker().start()
        worker.wait_until(lambda: worker.sum_series("lists_total"), "lists to be scored")
        page.goto(f"http://{worker.address}/")
        kafka.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#status-banner")).to_contain_text("No response from Kafka")
            expect(page.locator("h1")).to_have_text(
                re.compile(r"The metric values were last updated at \d+ \w+ \d\d:\d\d UTC")
            )
        finally:
            kafka.process.send_signal(signal.SIGCONT)
        expect(page.locator("h1")).not_to_contain_text("last updated")


def test_the_url_restores_the_full_view(page, open_live_page, worker):
    open_live_page(worker)
    page.get_by_role("button", name="7d").click()
    page.get_by_role("group", name="Window").get_by_role("button", name="1h").click()
    page.locator("#segments").get_by_text("explorer").click()
    expect(page.locator("#detail h2")).to_contain_text("explorer")
    page.get_by_label("Metric", exact=True).select_option("hit_rate")
    page.get_by_label("Beside").select_option(label=ALS_NAME)
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator("#detail h2")).to_contain_text("explorer")
    expect(find_pressed_button(page, "Range")).to_have_text("7d")
    expect(find_pressed_button(page, "Window")).to_have_text("1h")
    expect(page.locator("#plot-hit_rate .line")).to_have_count(2)
    expect(page.locator(".main-chart .legend")).to_contain_text(ALS_NAME)


def test_a_link_selects_its_segment_or_reports_it_missing(page, open_live_page, worker):
    address = open_live_page(worker, "#surface=home&model=explorer")
    expect(page.locator("#detail h2")).to_have_text("model explorer · surface home")
    page.goto(f"http://{address}/#model=mf&surface=home")
    expect(page.locator("#detail")).to_contain_text("There is no segment model mf · surface home")
    expect(page.locator("#detail figure")).to_have_count(0)
    page.goto(f"http://{address}/#population&view.metric=gone")
    expect(page.locator("#detail h2")).to_have_text("Population")
    expect(page.locator("#detail")).to_contain_text("names the metric gone")


def test_every_metric_has_a_plot_and_a_description_in_a_narrow_viewport(page, open_live_page, worker):
    page.set_viewport_size({"width": 390, "height": 800})
    open_live_page(worker)
    metric_select = page.get_by_label("Metric", exact=True)
    als = worker.report.segments[0]
    metric_names = metric_select.locator("option").evaluate_all("options => options.map((option) => option.value)")
    assert set(metric_names) >= als.rolling["24h"].keys()
    for name in metric_names:
        metric_select.select_option(name)
        expect(page.locator(f".main-chart #plot-{name} .line.main-series")).to_have_attribute("d", re.compile("L"))
        glossary_text = page.locator(".main-chart .glossary").inner_text()
        metric = METRICS[name]
        assert all(text in glossary_text for text in (metric.description, metric.unit, metric.higher_means))


def test_captions_name_their_window_and_agree_with_their_plots(page, open_live_page, worker):
    open_live_page(worker, "#model=explorer&surface=home&view.range=2h")
    expect(page.locator(".main-chart svg .band")).to_be_visible()
    normal_charts = page.locator("figure", has=page.locator(".verdict", has_text="Normal")).all()
    assert len(normal_charts) >= 5
    for chart in normal_charts:
        caption = chart.locator("h3").inner_text()
        assert re.search(r"over the last \d+ (min|h)", caption)
        value = parse_numbers(caption)[0]
        band = parse_numbers(chart.locator(".verdict").inner_text())
        is_open_ended = caption.startswith("List length")  # Longer lists are never an incident.
        low, high = (*band, value) if is_open_ended else band
        assert low <= value <= high
        chart.locator(".plot").press("End")
        assert parse_numbers(chart.locator(".tooltip").inner_text())[-1 - len(band) :] == pytest.approx(
            [value, *band], abs=0.006
        )
        metric = METRICS[chart.locator(".plot").get_attribute("id").removeprefix("plot-")]
        ticks = parse_numbers(" ".join(chart.locator("text.y-tick").all_text_contents()))
        assert metric.low <= min(low, *ticks) <= max(high, *ticks) <= metric.high


def test_reference_labels_overlap_neither_the_line_nor_each_other(page, open_live_page, worker):
    open_live_page(worker)
    expect(page.locator(".main-chart .reference-label").nth(1)).to_be_visible()
    marker_box = page.locator(".main-chart svg circle").bounding_box()
    boxes = [label.bounding_box() for label in page.locator(".main-chart .reference-label").all()]
    assert all(box["x"] >= marker_box["x"] + marker_box["width"] for box in boxes)
    assert all(lower["y"] - upper["y"] >= 11 for lower, upper in pairwise(boxes))


def test_a_tooltip_survives_a_refresh(page, open_live_page, worker):
    open_live_page(worker)
    expect(page.locator(".main-chart svg .band")).to_be_visible()
    page.locator(".main-chart .plot").hover()
    worker.advance_to(CLOCK_MS + MINUTE_MS)
    page.clock.run_for(5000)
    expect(page.locator("#clock")).to_contain_text("00:01:00")
    expect(page.locator(".tooltip")).to_contain_text("Band")


@pytest.mark.parametrize("width", [390, 1280])
def test_long_names_and_values_are_not_clipped(page, open_live_page, worker, width):
    def lengthen_model_name(labeled):
        return replace(labeled, labels=labeled.labels | {"model": "two_tower_retrieval_" * 4 + labeled.labels["model"]})

    report = worker.report
    drift = DriftReport(tuple(map(lengthen_model_name, report.drift.verdicts)))
    segments, differences = (
        tuple(map(lengthen_model_name, objects)) for objects in (report.segments, report.differences)
    )
    page.set_viewport_size({"width": width, "height": 800})
    open_live_page(FakeWorker(replace(report, segments=segments, differences=differences, drift=drift)))
    page.get_by_text("All metrics").click()
    expect(page.locator("#segments a").first).to_contain_text("retrieval_als · surface home")
    expect(page.locator("#headline-metrics th")).to_contain_text(["Unseen share", "Repeat share"])
    clipped_texts = page.evaluate(
        """() => [...document.querySelectorAll("html, section, #segments, .wide-table, .subject-name, td")]
            .filter((box) => box.scrollWidth > box.clientWidth + 1 && box.clientWidth)
            .map((box) => box.textContent.slice(0, 80))"""
    )
    assert clipped_texts == []


def test_losses_and_gains_differ_in_color_and_a_column_has_one_number_format(page, open_report_page):
    values_by_metric = {"hit_rate": (-0.198, 0.2), "serendipity": (0.09, 0.01), "novelty": (-1e-6, 3.5)}
    differences = tuple(
        Difference(ALS, "trending", name, value, value - 0.001, value + 0.001, control, 200, 200)
        for name, (value, control) in values_by_metric.items()
    )
    open_report_page(replace(REPORT, metrics=METRICS, differences=differences))
    page.get_by_role("group", name="Metrics compared").get_by_role("button", name="All").click()
    expect(page.locator("#differences td[data-title=Relative]")).to_have_text(["−99.0%", "+900.0%", "0.0%"])
    expect(page.locator("#differences td[data-title=Difference]")).to_have_text(["−0.1980", "+0.0900", "0.0000"])
    expect(page.locator("#differences .colored.danger")).to_have_text("▼ lower: worse")
    expect(page.locator("#differences .colored.success")).to_have_text("▲ higher: better")
    expect(page.locator("#differences .glossary")).to_contain_text("Higher means more lists with a hit")


def test_segments_show_the_names_of_their_labels(page, open_report_page):
    open_report_page(replace(REPORT, segments=[make_segment({"slot": slot}, 2) for slot in "123"], drift=DriftReport()))
    expect(page.locator("#segments a")).to_have_text(["slot 1", "slot 2", "slot 3"])


def test_a_critical_incident_precedes_a_larger_warning_and_has_another_color(page, open_live_page):
    warning = make_firing_verdict(TRENDING)
    warning = replace(
        warning, value=0.1, severity="notice", incidents=(replace(warning.incidents[0], severity="notice"),)
    )
    open_live_page(FakeWorker(replace(REPORT, drift=DriftReport((warning, make_firing_verdict(ALS))))))
    expect(page.locator("#status-banner.danger h1")).to_have_text(f"Novelty is down 58% in {ALS_NAME}")
    expect(page.locator("#status-banner li:has(.warning)")).to_contain_text(
        "Warning: Novelty is down 98% in model trending"
    )
    expect(page.locator("#segments .colored")).to_have_text(["−58%critical", "−98%warning"])
