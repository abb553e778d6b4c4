"""Starts Apache Kafka, installs the peers, and prints medians. Requires Linux, Java and Maven."""

import argparse
import tempfile

from benchmarks.speed import drain, features, files, live
from benchmarks.speed.options import Options
from streamer.worker.precompile import precompile
from tests.kafka_broker import KafkaBroker

PARTS = {
    "peers": drain.compare_with_peers,
    "variants": drain.measure_variants,
    "threads": drain.measure_thread_balance,
    "tenfold": drain.measure_tenfold_workload,
    "steady": live.measure_steady_state,
    "starting": live.measure_startup,
    "files": files.measure_file_commands,
    "features": features.measure_features,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--runs", type=int, default=Options.run_count, help="repetitions of each measurement")
    parser.add_argument("--scale", type=float, default=Options.scale, help="multiplies the message and user counts")
    parser.add_argument("--seed", type=int, default=Options.seed)
    parser.add_argument("--rich", action="store_true", help="in `peers`, use large messages like a web tracker's")
    parser.add_argument("--plot", metavar="FILE.svg", help="in `peers`, write a bar chart to this file")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown_parts)}")
    options = Options(
        run_count=arguments.runs,
        scale=arguments.scale,
        seed=arguments.seed,
        has_tracker_fields=arguments.rich,
        plot_path=arguments.plot,
    )

    precompile()
    for name in arguments.parts or PARTS:
        print(f"\n{name}\n", flush=True)
        with tempfile.TemporaryDirectory() as directory, KafkaBroker(directory, quick_start=False) as kafka:
            PARTS[name](kafka, options)


if __name__ == "__main__":
    main()
