from contextlib import closing

import pytest

from tests.offline.commands import load_expected_scores
from tests.worker.harness import KafkaTestHarness, read_json_lines


@pytest.fixture
def harness(kafka, new_topic, tmp_path):
    with closing(KafkaTestHarness(kafka, new_topic, tmp_path)) as harness:
        yield harness


@pytest.fixture(scope="session")
def movietweetings(data):
    """The events of both streams in timestamp order, and the expected scores."""
    directory = data / "movietweetings"
    events = read_json_lines(directory / "interactions.jsonl.gz") + read_json_lines(
        directory / "recommendations.jsonl.gz"
    )
    return sorted(events, key=lambda event: event["timestamp"]), load_expected_scores(directory)
