"""A stream in local time is detected quickly, and other clock errors give no false positive."""

import zoneinfo
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

import streamer
from streamer.diagnostics.timezone import sample as join_sample
from streamer.diagnostics.timezone.detector import ZoneOffsetDetector
from streamer.diagnostics.timezone.offset import ZoneOffset, map_leads_to_zones
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, STREAMS
from streamer.settings import Settings
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from tests.formats.messages import START_MS
from tests.formats.skewed_traffic import Traffic
from tests.offline import commands

with_and_without_request_ids = pytest.mark.parametrize("has_request_ids", [True, False])


def detect_offsets(rounds, is_finished_log=False, **settings):
    """Returns the detector's result after each round of batches, and at the end. A finished log has only the last."""
    detector = ZoneOffsetDetector(Settings.parse(**settings), is_finished_log)
    results = []
    for batches in rounds:
        for decoded, partition in batches:
            detector.add(decoded, partition)
        results.append(None if is_finished_log else detector.detect_offset())
    return [*results, detector.detect_offset()]


def detect_in_every_mode(traffic):
    """Returns the results when the traffic is read live, from a backlog and as a finished log."""
    live = traffic.iterate_live(round(traffic.duration_ms / 12))
    backlog = list(traffic.iterate_backlog(traffic.list_count // 10))
    return detect_offsets(live), detect_offsets(backlog), detect_offsets(backlog, is_finished_log=True)


@with_and_without_request_ids
@pytest.mark.parametrize(
    ("stream", "hours", "record_times", "utc_offset", "example_zone"),
    [
        (RECOMMENDATIONS, -5, "sent", "UTC-05:00", "America/New_York"),
        (RECOMMENDATIONS, 5.5, "none", "UTC+05:30", "Asia/Kolkata"),
        (INTERACTIONS, -3.5, "loaded", "UTC-03:30", "America/St_Johns"),
        (INTERACTIONS, 1, "none", "UTC+01:00", "Europe/Berlin"),
        (INTERACTIONS, 5.75, "loaded", "UTC+05:45", "Asia/Kathmandu"),
    ],
)
@pytest.mark.slow
def test_the_offset_is_detected_and_the_suggested_zone_removes_it(
    stream, hours, record_times, utc_offset, example_zone, has_request_ids
):
    offset_ms = round(hours * HOUR_MS)
    traffic = Traffic(
        local_streams=(stream,), offset_ms=offset_ms, record_times=record_times, has_request_ids=has_request_ids
    )
    for results in detect_in_every_mode(traffic):
        assert (
            set(results) - {None} == {results[-1]} == {ZoneOffset(stream, offset_ms, utc_offset, example_zone, False)}
        )
    assert not any(
        detect_offsets(traffic.iterate_backlog(2000, input_timezone=example_zone), input_timezone=example_zone)
    )


@with_and_without_request_ids
def test_a_high_rate_stream_is_detected_within_seconds(has_request_ids):
    traffic = Traffic(
        list_count=10_000,
        lists_per_second=1000,
        user_count=50_000,
        offset_ms=-8 * HOUR_MS,
        has_request_ids=has_request_ids,
    )
    assert detect_offsets(traffic.iterate_live(SECOND_MS))[-1].lead_ms == -8 * HOUR_MS


OTHER_FAULTS = {
    "lists in batches": {"shipping_period": (RECOMMENDATIONS, 2 * MINUTE_MS)},
    "clicks in batches": {"shipping_period": (INTERACTIONS, 5 * MINUTE_MS), "local_streams": (INTERACTIONS,)},
    "a host two minutes fast": {"host_skew": (RECOMMENDATIONS, 2 * MINUTE_MS)},
    "a host an hour fast": {"host_skew": (RECOMMENDATIONS, HOUR_MS)},
    "a host an hour slow": {"host_skew": (RECOMMENDATIONS, -HOUR_MS), "record_times": "sent"},
    "a host of clicks an hour fast": {"host_skew": (INTERACTIONS, HOUR_MS)},
    "a host of clicks an hour slow": {"host_skew": (INTERACTIONS, -HOUR_MS)},
    "wrong browser times": {"skewed_browser_share": 0.2, "local_streams": (INTERACTIONS,)},
    "an old log": {"record_times": "loaded", "lists_per_second": 0.01},
    "the same local time": {"local_streams": STREAMS, "offset_ms": 9 * HOUR_MS, "record_times": "sent"},
    "slow clicks": {"click_delay_ms": (20 * MINUTE_MS, 2 * HOUR_MS), "lists_per_second": 0.1},
    "few users and items": {"user_count": 40, "item_count": 60},
}


@with_and_without_request_ids
@pytest.mark.parametrize("fault", OTHER_FAULTS)
@pytest.mark.slow
def test_other_faults_are_not_detected_as_an_offset(fault, has_request_ids):
    assert not any(
        map(any, detect_in_every_mode(Traffic(list_count=2000, has_request_ids=has_request_ids, **OTHER_FAULTS[fault])))
    )


def merge_partitions(rounds):
    return [[(decoded, stream) for decoded, (stream, _) in batches] for batches in rounds]


@pytest.mark.parametrize("stream", STREAMS)
def test_one_shipper_with_a_wrong_clock_is_not_an_offset(stream):
    faults = {"host_skew": (stream, HOUR_MS), "shipping_period": (stream, 2 * MINUTE_MS)}
    traffic = Traffic(
        list_count=15_000, lists_per_second=50, click_delay_ms=(0, SECOND_MS), start=START_MS + SECOND_MS, **faults
    )
    assert not any(detect_offsets(merge_partitions(traffic.iterate_live(15 * SECOND_MS))))


def test_one_very_active_user_with_a_wrong_clock_is_not_an_offset():
    valid = Traffic(list_count=1000, click_delay_ms=(0, SECOND_MS))
    skewed_user = replace(valid, user_count=1, offset_ms=HOUR_MS, start=START_MS + DAY_MS)
    assert not any(
        detect_offsets(merge_partitions([*valid.iterate_live(MINUTE_MS), *skewed_user.iterate_live(MINUTE_MS)]))
    )


def test_a_small_majority_is_not_enough():
    valid = Traffic(
        list_count=8000, lists_per_second=8, click_delay_ms=(0, SECOND_MS), has_request_ids=False, user_count=10**6
    )
    shifted = replace(valid, seed=1, list_count=12_000, lists_per_second=12, offset_ms=HOUR_MS)
    rounds = zip(valid.iterate_live(200 * SECOND_MS), shifted.iterate_live(200 * SECOND_MS), strict=True)
    assert not any(
        detect_offsets(
            [*valid_batches, *((decoded, (key, "shifted")) for decoded, key in shifted_batches)]
            for valid_batches, shifted_batches in rounds
        )
    )


@with_and_without_request_ids
def test_streams_of_different_hours_that_share_keys_by_chance_have_no_offset(has_request_ids):
    earlier = Traffic(list_count=2000, user_count=100, item_count=100, has_request_ids=has_request_ids)
    later = replace(earlier, seed=1, start=earlier.start + 5 * HOUR_MS, lists_per_second=9)
    if has_request_ids:  # These are lists of a nightly batch, whose clicks come at any time of the day.
        earlier = later = replace(earlier, lists_per_second=1000, click_delay_ms=(5 * HOUR_MS, 5 * MINUTE_MS))
    rounds = [
        [(decoded, key) for batches in traffic.iterate_backlog(2000) for decoded, key in batches if key[0] == stream]
        for stream, traffic in zip(STREAMS, (later, earlier), strict=True)
    ]
    assert all(sum(len(decoded.get_events(key[0])) for decoded, key in batches) > 1000 for batches in rounds)
    assert not any(detect_offsets(rounds))


@with_and_without_request_ids
def test_the_detector_tracks_an_offset_that_begins_and_ends(has_request_ids):
    traffic = Traffic(
        list_count=6000,
        offset_ms=-HOUR_MS,
        offset_interval=(0.3, 0.7),
        click_delay_ms=(0, SECOND_MS),
        has_request_ids=has_request_ids,
    )
    results = [bool(offset) for offset in detect_offsets(traffic.iterate_live(30 * SECOND_MS))]
    assert results == [False] * 6 + [True] * 8 + [False] * 7


def test_a_finished_log_has_an_offset_if_most_of_it_does():
    traffic = Traffic(offset_ms=HOUR_MS, offset_interval=(0.1, 0.9), lists_per_second=0.01)
    assert detect_offsets(traffic.iterate_backlog(1000), is_finished_log=True)[-1].lead_ms == HOUR_MS


@pytest.mark.parametrize(("period_ms", "is_repaired"), [(0, True), (2 * MINUTE_MS, False)])
def test_record_timestamps_repair_the_offset_only_if_they_are_correct(period_ms, is_repaired):
    traffic = Traffic(offset_ms=9 * HOUR_MS, record_times="sent", shipping_period=(RECOMMENDATIONS, period_ms))
    assert detect_offsets(traffic.iterate_live(MINUTE_MS))[-1] == ZoneOffset(
        RECOMMENDATIONS,
        9 * HOUR_MS,
        "UTC+09:00",
        "Asia/Tokyo",
        is_repaired,
    )


def test_a_wrong_input_timezone_is_detected():
    rounds = Traffic().iterate_backlog(2000, input_timezone="Asia/Tokyo")
    assert detect_offsets(rounds, input_timezone="Asia/Tokyo")[-1] == ZoneOffset(
        RECOMMENDATIONS, -9 * HOUR_MS, "UTC", "UTC", False
    )


def test_two_different_local_times_get_a_different_warning():
    traffic = Traffic(local_streams=STREAMS, click_delay_ms=(2 * HOUR_MS, SECOND_MS), lists_per_second=0.1)
    assert "make one producer write its zone" in detect_offsets(traffic.iterate_backlog(2000))[-1].warning
    assert not any(detect_offsets(traffic.iterate_backlog(2000), feedback_window="3h"))


def test_nothing_is_sampled_while_every_timestamp_has_a_zone(monkeypatch):
    monkeypatch.delattr(join_sample.JoinSample, "add")
    assert not any(
        detect_offsets(
            Traffic(local_streams=(), click_delay_ms=(HOUR_MS, SECOND_MS), lists_per_second=0.1).iterate_backlog(10)
        )
    )


@with_and_without_request_ids
def test_a_small_sample_still_spans_the_offset(monkeypatch, has_request_ids):
    monkeypatch.setattr(join_sample, "MAX_ROW_COUNT", 8000)
    traffic = Traffic(
        list_count=30_000,
        lists_per_second=0.2,
        offset_ms=-9 * HOUR_MS,
        organic_clicks_per_list=0,
        has_request_ids=has_request_ids,
    )
    detector = ZoneOffsetDetector(Settings(), is_finished_log=False)
    for batches in traffic.iterate_backlog(500):
        for batch in batches:
            detector.add(*batch)
    assert detector.detect_offset().lead_ms == -9 * HOUR_MS
    for clicks, lists in (sample.get_rows() for sample in detector._samples):
        assert len(clicks) + len(lists) <= 8000
        assert not len(lists) or np.ptp(lists.timestamp) < DAY_MS


@pytest.mark.parametrize("timestamp", [START_MS, START_MS + 180 * DAY_MS])
def test_every_offset_in_use_has_an_example_zone(timestamp):
    instant = datetime.fromtimestamp(timestamp / SECOND_MS, UTC)
    zone_names = [name for name in zoneinfo.available_timezones() if "/" in name and not name.startswith("Etc")]
    offsets = {
        instant.astimezone(zoneinfo.ZoneInfo(name)).utcoffset().total_seconds() * SECOND_MS for name in zone_names
    }
    assert map_leads_to_zones(UTC, timestamp).keys() == offsets


def test_the_commands_report_the_offset_and_their_suggestion_corrects_the_metrics(tmp_path):
    def write_inputs(traffic):
        paths = [
            commands.write_json_lines(tmp_path / name, log)
            for name, log in zip(STREAMS, traffic.build_messages(), strict=True)
        ]
        return ["--interactions", paths[0], "--recommendations", paths[1]]

    expected_output = commands.run_cli("replay", *write_inputs(Traffic(list_count=1000, local_streams=())))
    flags = write_inputs(Traffic(list_count=1000, offset_ms=-5 * HOUR_MS))
    page = tmp_path / "page.html"
    metrics = tmp_path / "metrics"
    for command in (["check"], ["replay", "--report", page, "--metrics", metrics]):
        [warning] = [line for line in commands.run_cli(*command, *flags).splitlines() if "warning" in line]
        assert "recommendations are 5 h behind" in warning
        assert "UTC-05:00: give their producer's zone, as in --input-timezone America/New_York" in warning
    with pytest.raises(streamer.StreamerError, match=r"nothing was saved.*UTC-05:00"):
        commands.run_cli("backfill", *flags, "--state-dir", tmp_path / "state")
    assert "--input-timezone America/New_York" in page.read_text()
    assert 'zone="America/New_York"' in metrics.read_text()
    assert commands.run_cli("replay", *flags, "--input-timezone", "America/New_York") == expected_output
    assert "timezone" not in commands.run_cli("check", *flags, "--input-timezone", "America/New_York")


def test_the_python_api_warns():
    with pytest.warns(streamer.InputWarning, match="interactions are 5 h 30 min ahead of .* input_timezone"):
        streamer.score(
            *Traffic(list_count=1000, local_streams=(INTERACTIONS,), offset_ms=330 * MINUTE_MS).build_messages()
        )
