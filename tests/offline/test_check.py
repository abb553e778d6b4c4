"""`streamer check` reports each problem in a log with the setting that fixes it."""

import json

import pytest
from click.testing import CliRunner

from streamer.cli import cli
from tests.offline.commands import make_small_log, run_cli, write_json_lines

INTERACTIONS, LISTS = make_small_log()


def transform_field(log, field, transform):
    return [event | {field: transform(event[field])} if field in event else event for event in log]


@pytest.fixture
def write_inputs(tmp_path):
    """A function that writes the two logs, and returns the flags that name them."""

    def write_inputs(interactions, lists):
        interactions_path = write_json_lines(tmp_path / "clicks", interactions)
        lists_path = write_json_lines(tmp_path / "lists", lists)
        return ["--interactions", str(interactions_path), "--recommendations", str(lists_path)]

    return write_inputs


def test_a_valid_log_needs_no_change(write_inputs):
    clicks = [event for event in INTERACTIONS if "request_id" in event]
    output = run_cli(
        "check", *write_inputs(transform_field(clicks, "timestamp", lambda timestamp: timestamp // 1000), LISTS)
    )
    for expected_text in (
        "epoch seconds 100.0%",
        "epoch milliseconds 100.0%",
        "100.0% credits a list",
        "Nothing to change",
    ):
        assert expected_text in output
    assert "users: 100.0% of the 40 in the lists" in output


@pytest.mark.parametrize(
    ("interactions", "expected_warning"),
    [
        (transform_field(INTERACTIONS, "item_id", str.upper), "item ids do not match"),
        (transform_field(INTERACTIONS, "user_id", str.upper), "user ids do not match"),
        (transform_field(INTERACTIONS, "request_id", str.upper), "map request_id"),
        (transform_field(INTERACTIONS, "timestamp", lambda timestamp: timestamp + 3_600_000), "raise feedback_window"),
        (
            transform_field(INTERACTIONS, "timestamp", lambda timestamp: timestamp - 3_700_000),
            "over an hour before their list",
        ),
        (transform_field(INTERACTIONS, "timestamp", lambda timestamp: timestamp - 10**9), "do not overlap in time"),
        (INTERACTIONS[::2] + INTERACTIONS[1::2], "set lateness to"),
        ([event | {"event": "ad_impression"} for event in INTERACTIONS], "add it to ignore_events"),
        ([*INTERACTIONS, INTERACTIONS[0] | {"timestamp": "soon"}], "unreadable_time: set time_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_problem_is_reported_with_its_setting(write_inputs, interactions, expected_warning):
    warnings = [line for line in run_cli("check", *write_inputs(interactions, LISTS)).splitlines() if "warning" in line]
    assert any(expected_warning in line for line in warnings), warnings


def test_a_click_that_names_its_list_may_have_an_earlier_timestamp(write_inputs):
    clicks = [event for event in INTERACTIONS if "request_id" in event]
    output = run_cli(
        "check", *write_inputs(transform_field(clicks, "timestamp", lambda timestamp: timestamp - 3_000_000), LISTS)
    )
    assert "of 300 relevant interactions" in output
    assert "100.0% credits the list that it names" in output
    assert "Nothing to change" in output


@pytest.mark.parametrize(
    ("delay_minutes", "expected_text"),
    [(20, "are late. They still count"), (90, "so far out of order that they are dropped")],
)
def test_late_lists_get_a_warning_only_beyond_an_hour(write_inputs, delay_minutes, expected_text):
    order = sorted(range(len(LISTS)), key=lambda index: index + delay_minutes * (index % 10 == 0))
    output = run_cli("check", *write_inputs(INTERACTIONS, [LISTS[index] for index in order]))
    assert expected_text in output
    assert ("warning" in output) == (delay_minutes > 60)


def test_a_preset_is_suggested_and_the_check_fails(write_inputs):
    lists = [message | {"event": "ranking", "items": [{"id": item} for item in message["items"]]} for message in LISTS]
    clicks = [{"event": "interaction", "user": "u", "item": "i", "timestamp": lists[0]["timestamp"]}]
    result = CliRunner().invoke(cli, ["check", *write_inputs(clicks, lists)])
    assert "give --format metarank" in result.output
    assert str(result.exception) == "no recommendations could be read"


def test_topics_are_sampled_if_no_file_is_named(kafka, new_topic):
    clicks_topic = new_topic("clicks")
    lists_topic = new_topic("lists", partitions=3)
    kafka.produce(clicks_topic, [*(json.dumps(event).encode() for event in INTERACTIONS), b"junk"])
    kafka.produce(lists_topic, [json.dumps(event).encode() for event in LISTS])
    flags = ["--interactions-topic", clicks_topic, "--recommendations-topic", lists_topic]
    output = run_cli("check", "--brokers", kafka.address, *flags)
    assert "interactions: 900 accepted, 1 rejected" in output
    assert f"({clicks_topic}[0], offset 900)" in output
    assert "recommendations: 300 accepted" in output
    assert "items: 100.0% of the 60" in output
