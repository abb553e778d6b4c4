"""Runs the CLI in the test's process, and builds and checks the logs that it reads and writes."""

import gzip
import json
import random

import pytest
from click.testing import CliRunner

from streamer.cli import cli
from streamer.settings.values import MINUTE_MS, SECOND_MS
from tests.formats.messages import START_MS

_USER_COUNT = 40
_ITEM_COUNT = 60
_SCORE_TOLERANCE = 1e-6


def run_cli(*arguments):
    """Runs a command and returns its output. A StreamerError propagates to the caller."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streamer.runtime.warmup.tune_interpreter", lambda: None)
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write_json_lines(path, messages):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(message) + "\n" for message in messages))
    return path


def read_json_lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(map(json.loads, file))


def load_expected_scores(directory):
    """Loads a data set's scores, which an independent implementation computed.

    `serendipity_discounted` is omitted, because that implementation uses the linear scale.
    """
    additions = {row["request_id"]: row for row in read_json_lines(directory / "expected-additions.jsonl.gz")}
    rows = [row | additions[row["request_id"]] for row in read_json_lines(directory / "expected.jsonl.gz")]
    return [{name: value for name, value in row.items() if name != "serendipity_discounted"} for row in rows]


def make_small_log(list_count=300, seed=0):
    """Returns interactions and lists.

    The lists are a minute apart. Each is followed by a click on its third item and by two unrelated interactions.
    """
    rng = random.Random(seed)
    interactions = []
    lists = []
    for index in range(list_count):
        request_id = f"r{index}"
        timestamp = START_MS + index * MINUTE_MS
        user_id = f"u{rng.randrange(_USER_COUNT)}"
        items = [f"i{item}" for item in rng.sample(range(_ITEM_COUNT), 5)]
        model = rng.choice(["als", "popular"])
        lists.append(
            {"request_id": request_id, "user_id": user_id, "timestamp": timestamp, "model": model, "items": items}
        )
        interactions.append(
            {"user_id": user_id, "item_id": items[2], "timestamp": timestamp + 5 * SECOND_MS, "request_id": request_id}
        )
        for delay_ms in (10 * SECOND_MS, MINUTE_MS):
            other_user_id = f"u{rng.randrange(_USER_COUNT)}"
            item_id = f"i{rng.randrange(_ITEM_COUNT)}"
            interactions.append({"user_id": other_user_id, "item_id": item_id, "timestamp": timestamp + delay_ms})
    return interactions, lists


def assert_scores(rows, expected_rows):
    """Asserts that both have the same lists, in any order, and that each field of `expected_rows` matches."""
    assert sorted(row["request_id"] for row in rows) == sorted(row["request_id"] for row in expected_rows)
    rows_by_request_id = {row["request_id"]: row for row in rows}
    for expected in expected_rows:
        actual = rows_by_request_id[expected["request_id"]]
        mismatches = [name for name, value in expected.items() if not _is_equal_or_close(actual[name], value)]
        assert not mismatches, (mismatches, expected, actual)


def _is_equal_or_close(actual, expected):
    are_floats = isinstance(actual, float) and isinstance(expected, float)
    return actual == expected or (are_floats and abs(actual - expected) <= _SCORE_TOLERANCE)
