"""`streamer simulate --folder`: the demo's traffic as two files."""

from contextlib import ExitStack
from pathlib import Path

from streamer.demo.simulation import make_incidents
from streamer.errors import OutputError
from streamer.model.events import STREAMS
from streamer.settings.values import HOUR_MS, parse_timestamp
from streamer.simulator import Simulator, TrafficProfile, encode_messages

START_MS = parse_timestamp("2026-01-05T00:00:00Z")  # fixed, so that one seed always gives the same files.


def write_log(
    output_directory: Path, seed: int, shape: TrafficProfile, duration_ms: int, incident: tuple[int, int] | None
) -> list[Path]:
    """Writes one file for each stream, and returns the paths. Never overwrites a file, which might be a real log."""
    simulator = Simulator(seed, START_MS, shape, make_incidents(incident, START_MS))
    paths = [output_directory / f"{stream}.jsonl" for stream in STREAMS]
    for path in filter(Path.exists, paths):
        raise OutputError(f"{path} exists already: remove it, or name another directory")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("xb")) for path in paths]
            for elapsed_ms in [*range(HOUR_MS, duration_ms, HOUR_MS), duration_ms]:
                interactions, lists = simulator.advance(START_MS + elapsed_ms)
                for file, lines in zip(files, (encode_messages(interactions), encode_messages(lists)), strict=True):
                    file.writelines(line + b"\n" for line in lines)
    except OSError as error:
        raise OutputError(f"cannot write to {output_directory}: {error.strerror}") from None
    return paths
