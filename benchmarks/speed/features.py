"""Measures the CPU overhead of each optional feature in `streamer run`, `streamer replay` and the Python API."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

import streamer
from benchmarks.markdown import print_row
from benchmarks.speed import late_lists
from benchmarks.speed.drain import drain_topics
from benchmarks.speed.files import run_on_files, write_input_files
from benchmarks.speed.options import Options
from benchmarks.speed.workloads import STREAMS, Workload, load_kafka
from tests.kafka_broker import KafkaBroker

_SCALES = (0.04, 0.4)  # relative to the plain log
_BRAND_COUNT = 300
_CUSTOM_METRIC_SOURCE = '''
import streamer

@streamer.metric(unit="share", higher_means="more rare items near the top")
def rare_top_share(items):
    """Share of items that are among the first two and known to under three users."""
    return (items.rank <= 2) & (items.popularity < 3)
'''


class _Feature(NamedTuple):
    """The arguments that enable a feature in each interface; None where the interface lacks the feature."""

    run_flags: list[str] | None
    replay_flags: list[str] | None
    score_settings: dict[str, Any] | None

    @classmethod
    def from_settings(cls, **settings: Any) -> _Feature:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        return cls(flags, flags, settings)


def _set_up_features(directory: Path, workload: Workload, output_topic: str) -> dict[str, _Feature]:
    """Writes the files that the features need to `directory`, and returns the features by display name."""
    metric_path = directory / "custom_metric.py"
    metric_path.write_text(_CUSTOM_METRIC_SOURCE)
    catalogue_path = directory / "items.parquet"
    catalogue = {
        "item_id": [f"i{index}" for index in range(workload.item_count)],
        "brand": [f"b{index % _BRAND_COUNT}" for index in range(workload.item_count)],
    }
    pyarrow.parquet.write_table(pyarrow.table(catalogue), catalogue_path)
    return {
        "a custom metric": _Feature.from_settings(metric_modules=metric_path),
        "outcomes": _Feature.from_settings(outcomes="click=click:7d"),
        "item labels": _Feature.from_settings(catalogue=catalogue_path, item_labels="brand"),
        "list scores": _Feature([f"--scores-topic={output_topic}"], ["--scores=out.parquet"], None),
        "item scores": _Feature([f"--item-scores-topic={output_topic}"], ["--item-scores=out.parquet"], None),
        "the report": _Feature(None, ["--report=report.html"], None),
    }


def _measure_best(run_count: int, measure: Callable[..., float], *arguments: Any) -> float:
    """Returns the minimum of `run_count` calls of `measure(*arguments)`."""
    return min(measure(*arguments) for _ in range(run_count))


def _print_feature_overheads(
    kafka: KafkaBroker, workload: Workload, topic_prefix: str, directory: Path, run_count: int
) -> None:
    topics = load_kafka(kafka, topic_prefix, workload)
    output_topic = f"{topic_prefix}-output"
    kafka.create_topic(output_topic, workload.partition_count)
    write_input_files(directory, workload)
    features = _set_up_features(directory, workload, output_topic)
    tables = [pyarrow.parquet.read_table(directory / f"{stream}.parquet") for stream in STREAMS]

    def measure_run(flags: list[str]) -> float:
        return drain_topics(kafka, topics, workload, *flags).cost.cpu_seconds

    def measure_replay(flags: list[str]) -> float:
        return run_on_files(directory, "replay", "parquet", *flags).cpu_seconds

    def measure_score(settings: dict[str, Any]) -> float:
        start_cpu_seconds = time.process_time()
        streamer.score(*tables, **settings)
        return time.process_time() - start_cpu_seconds

    def measure_interfaces(feature: _Feature) -> list[float]:
        """Returns the CPU seconds of each interface, or 0 where the interface lacks `feature`."""
        return [
            0 if arguments is None else _measure_best(run_count, measure, arguments)
            for measure, arguments in zip((measure_run, measure_replay, measure_score), feature, strict=True)
        ]

    baselines = measure_interfaces(_Feature.from_settings())
    print_row("none", f"{workload.message_count:,}", *(f"{cpu_seconds:.2f} s" for cpu_seconds in baselines))
    for name, feature in features.items():
        ratios = [
            f"{cpu_seconds / baseline:.2f}" if cpu_seconds else ""
            for cpu_seconds, baseline in zip(measure_interfaces(feature), baselines, strict=True)
        ]
        print_row(name, f"{workload.message_count:,}", *ratios)


def _print_late_list_overhead(kafka: KafkaBroker, workload: Workload, run_count: int) -> None:
    def measure_ratio(measure: Callable[..., float]) -> str:
        late_seconds = _measure_best(run_count, partial(measure, workload, has_late_lists=True))
        on_time_seconds = _measure_best(run_count, partial(measure, workload, has_late_lists=False))
        return f"{late_seconds / on_time_seconds:.2f}"

    worker_ratio = measure_ratio(partial(late_lists.measure_worker, kafka))
    evaluator_ratio = measure_ratio(late_lists.measure_evaluator)
    print_row("one list in ten is late", f"{workload.message_count:,}", worker_ratio, "", evaluator_ratio)


def measure_features(kafka: KafkaBroker, options: Options) -> None:
    """Prints the CPU time with each feature, as a multiple of the CPU time without it."""
    print("| Feature | Messages | `run` | `replay` | `score`, or the Evaluator |\n|---|--:|--:|--:|--:|")
    for scale in _SCALES:
        workload = Workload(seed=options.seed).scale(options.scale * scale)
        with tempfile.TemporaryDirectory() as directory:
            _print_feature_overheads(kafka, workload, f"features-{scale}", Path(directory), options.run_count)
        _print_late_list_overhead(kafka, workload, options.run_count)
