from dataclasses import replace

import pytest

from streamer.diagnostics.timezone.offset import ZoneOffset
from streamer.web.checks import build_checks
from tests.web.fakes import REPORT, SAMPLES


def list_problems(samples, report=REPORT):
    return [check.problem for check in build_checks(report, samples) if check.problem]


def test_a_small_rejected_count_is_shown_but_is_not_a_problem():
    assert list_problems(SAMPLES) == []
    assert {check.name: check.value for check in build_checks(REPORT, SAMPLES)}["Rejected: not json"] == "3"


@pytest.mark.parametrize(
    ("samples", "expected_text"),
    [
        ({"rejected_total": {("recommendations", "not_json"): 100}}, "20% of recommendations were rejected"),
        ({"dropped_lists_total": {(): 1}}, "over an hour late"),
        ({"stream_silence_seconds": {("interactions",): 600}}, "No interactions have arrived for 10 min"),
        ({"input_gaps_total": {("interactions",): 1}}, "deleted from Kafka"),
        ({"snapshot_failing": {(): 1}}, "cannot be saved"),
        ({"catching_up": {(): 1}}, "not current"),
        ({"fleet_partitions_missing": {(): 2}}, "waiting for a worker that does not respond"),
    ],
)
def test_each_problem_has_a_message(samples, expected_text):
    (problem,) = list_problems(samples)
    assert expected_text in problem


def test_silence_below_the_idle_timeout_is_not_a_problem():
    stream = ("interactions",)
    assert list_problems({"stream_silence_seconds": {stream: 600}, "stream_patience_seconds": {stream: 1800}}) == []


def test_mostly_unmatched_feedback_is_a_problem():
    (problem,) = list_problems({}, replace(REPORT, feedback=REPORT.feedback | {"found": 10}))
    assert "matches no list" in problem


def test_a_time_zone_offset_is_shown_under_its_stream_with_the_flag_that_fixes_it():
    zone_offset = ZoneOffset("recommendations", -5 * 3_600_000, "UTC-05:00", "America/New_York", is_repaired=False)
    [check] = [check for check in build_checks(REPORT, SAMPLES, zone_offset) if check.problem]
    assert (check.group, check.name, check.value) == ("Recommendations", "Time zone", "UTC-05:00")
    assert "--input-timezone America/New_York" in check.problem
