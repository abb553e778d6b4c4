"""Measures the commands that read files, as entire processes including startup."""

import shutil
import tempfile
from pathlib import Path

import orjson
import pyarrow.json
import pyarrow.parquet

from benchmarks.speed.options import Options
from benchmarks.speed.processes import STREAMER_COMMAND, Cost, compute_median_cost, run_command
from benchmarks.speed.results import Result, print_results
from benchmarks.speed.workloads import STREAMS, Workload
from tests.kafka_broker import KafkaBroker

# Display name: the subcommand, the suffix of the input files, then any flags.
_CASES = {
    "`replay`, JSON Lines": ("replay", "jsonl"),
    "`replay`, Parquet": ("replay", "parquet"),
    "`replay --report --scores`, Parquet": ("replay", "parquet", "--report=report.html", "--scores=scores.parquet"),
    "`backfill`, Parquet": ("backfill", "parquet"),
    "`check`, JSON Lines": ("check", "jsonl"),
}
_SCALES = (1, 0.002)  # relative to the plain log


def write_input_files(directory: Path, workload: Workload) -> None:
    """Writes `<stream>.jsonl` and `<stream>.parquet` for each stream."""
    for chunk in workload.generate_chunks():
        with (directory / f"{chunk.stream}.jsonl").open("ab") as file:
            file.writelines(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE) for message in chunk.messages)
    for stream in STREAMS:
        table = pyarrow.json.read_json(directory / f"{stream}.jsonl")
        pyarrow.parquet.write_table(table, directory / f"{stream}.parquet")


def run_on_files(directory: Path, subcommand: str, suffix: str, *flags: str) -> Cost:
    """Runs `streamer <subcommand>` on the input files in `directory`, starting from no saved state."""
    shutil.rmtree(directory / "streamer-state", ignore_errors=True)
    input_flags = [f"--{stream}={stream}.{suffix}" for stream in STREAMS]
    cost, _ = run_command(*STREAMER_COMMAND, subcommand, *input_flags, *flags, cwd=directory)
    return cost


def measure_file_commands(_kafka: KafkaBroker, options: Options) -> None:
    results = []
    for scale in _SCALES:
        workload = Workload(seed=options.seed).scale(options.scale * scale)
        with tempfile.TemporaryDirectory() as directory:
            write_input_files(Path(directory), workload)
            for name, arguments in _CASES.items():
                cost = compute_median_cost(run_on_files(Path(directory), *arguments) for _ in range(options.run_count))
                results.append(Result(f"{name}, {workload.message_count:,} messages", workload.message_count, cost))
    print_results(results)
