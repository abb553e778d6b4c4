from typing import NamedTuple

import pytest

from streamer.settings.values import HOUR_MS
from streamer.simulator import MODELS, NoveltyShift, Simulator, encode_messages
from tests.formats.messages import START_MS


class IncidentLog(NamedTuple):
    incident_start: int
    incident_end: int
    input_flags: list  # --interactions and --recommendations, each with its file


@pytest.fixture(scope="session")
def incident_log(tmp_path_factory):
    """A simulated log of 42 hours, in which the first model's novelty drops for one hour on the second day."""
    start = START_MS + 36 * HOUR_MS
    end = start + HOUR_MS
    simulator = Simulator(0, START_MS, incidents=[NoveltyShift(start, -0.4, end=end, model=MODELS[0].name)])
    directory = tmp_path_factory.mktemp("incident")
    input_flags = []
    for stream, batch in zip(
        ("interactions", "recommendations"), simulator.advance(START_MS + 42 * HOUR_MS), strict=True
    ):
        (directory / stream).write_bytes(b"\n".join(encode_messages(batch)))
        input_flags += [f"--{stream}", directory / stream]
    return IncidentLog(start, end, input_flags)
