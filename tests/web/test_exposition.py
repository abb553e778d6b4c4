import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from streamer.engine.engine import Engine
from streamer.engine.metrics import METRICS
from streamer.errors import StreamerError
from streamer.formats.errors import KAFKA_REJECTION_REASONS
from streamer.settings import Settings
from streamer.web.exposition import render_exposition
from tests.tools import ROOT, find_program, run_program
from tests.web.fakes import ALL_SERIES_SAMPLES, ALS, REPORT, SAMPLES, make_drifting_report, make_segment


def scrape_samples(report):
    families = text_string_to_metric_families(render_exposition(report, {}).decode())
    return [sample for family in families for sample in family.samples]


def test_the_scrape_is_the_golden_one():
    assert render_exposition(REPORT, SAMPLES).decode() == Path(__file__).with_name("golden.prom").read_text()


def test_promtool_passes_every_series(engine):
    run_program(
        find_program("promtool"),
        "check",
        "metrics",
        stdin=render_exposition(engine.build_report(), ALL_SERIES_SAMPLES).decode(),
    )


def test_every_metric_value_of_a_report_is_exported_exactly(engine):
    report = engine.build_report()
    exported_values = {(sample.name, *sorted(sample.labels.items())): sample.value for sample in scrape_samples(report)}
    assert len(exported_values) == len(scrape_samples(report))
    assert {f"streamer_{name}" for name in report.metrics} <= {name for name, *_ in exported_values}
    for segment_report in report.segments:
        labels = sorted(segment_report.labels.items())
        for window, metric_values in segment_report.rolling.items():
            assert {
                name: exported_values[f"streamer_{name}", *labels, ("window", window)] for name in metric_values
            } == metric_values
        for name, total in segment_report.totals.items():
            assert (
                exported_values[f"streamer_list_{name}_sum", *labels],
                exported_values[f"streamer_list_{name}_count", *labels],
            ) == total


def test_no_label_contains_a_user_or_item_id(engine):
    values = {value for sample in scrape_samples(engine.build_report()) for value in sample.labels.values()}
    assert engine.build_report().drift.verdicts[0].incidents[0].cause.items
    assert not [value for value in values if re.match(r"item-|u-?\d", value)]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_value_has_no_sample(value):
    names = {sample.name for sample in scrape_samples(replace(REPORT, segments=(make_segment(ALS, value),)))}
    assert "streamer_serendipity" in names
    assert "streamer_novelty" not in names


@pytest.mark.parametrize("is_started", [False, True])
def test_before_any_event_there_are_counters_at_zero_and_no_metrics(is_started):
    exported = scrape_samples(Engine(Settings()).build_report() if is_started else None)
    assert not {sample.name.removeprefix("streamer_") for sample in exported} & {*METRICS, "drift"}
    zero_valued_names = [sample.name for sample in exported if sample.value == 0]
    assert zero_valued_names.count("streamer_rejected_total") == 2 * len(KAFKA_REJECTION_REASONS)
    assert zero_valued_names.count("streamer_late_total") == zero_valued_names.count("streamer_input_gaps_total") == 2


@given(st.text(st.sampled_from('a"\\\n {},=#é\u2028') | st.characters(codec="utf-8"), min_size=1, max_size=12))
def test_a_label_value_round_trips(text):
    models = {
        sample.labels["model"]
        for sample in scrape_samples(make_drifting_report({"model": text}))
        if "model" in sample.labels
    }
    assert models == {text}


def test_a_reserved_label_name_is_rejected_at_startup():
    builtin_labels = {
        name for sample in scrape_samples(REPORT) if "model" in sample.labels for name in sample.labels
    } - {*ALS, "version"}  # The field `version` may also be a label.
    assert "window" in builtin_labels
    for name in [*builtin_labels, "job", "instance", "severity", "user_id", "item_id"]:
        with pytest.raises(StreamerError, match=f"'{name}' is reserved"):
            Settings.parse(labels=f"model,{name}")


def test_the_manual_lists_every_series():
    manual = (ROOT / "docs/series.md").read_text()
    names = re.findall(r"^# TYPE streamer_(\w+)", render_exposition(REPORT, ALL_SERIES_SAMPLES).decode(), re.MULTILINE)
    non_metric_names = [name for name in names if name.removeprefix("list_") not in METRICS]
    assert [name for name in non_metric_names if f"`streamer_{name}`" not in manual] == []
