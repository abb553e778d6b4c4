"""Runs input files through a new engine. `replay` and `backfill` share this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from rich.console import Console
from rich.progress import Progress

from streamer.engine.engine import Engine
from streamer.engine.metrics.plan import MetricPlan
from streamer.engine.timeline import Timeline
from streamer.formats.files.event_files import EventFiles
from streamer.model.drift import Alert
from streamer.model.events import RECOMMENDATIONS
from streamer.model.report import Scores, StepResult
from streamer.offline.input_stats import InputStats
from streamer.offline.source import FileSource, LateEventError
from streamer.offline.timeline_recorder import TimelineRecorder
from streamer.runtime.engines import build_engine
from streamer.runtime.input_counts import count_lists_dropped_after_decoding
from streamer.runtime.runner import Runner
from streamer.settings import Settings


class ScoreSink(Protocol):
    """Receives the scores of the lists as they settle."""

    is_per_item: bool  # The sink needs the scores of each listed item, which the engine keeps only on request.

    def start_run(self, plan: MetricPlan) -> None:
        """Is called before each attempt. Discards the scores that an earlier attempt wrote."""

    def write_scores(self, scores: Scores) -> None: ...


class FileRunResult(NamedTuple):
    runner: Runner  # Its executor is shut down, but it can still build reports and checkpoints.
    stats: InputStats
    alerts: list[Alert]
    timeline: Timeline | None  # None unless `record_timeline` was set.


def run_files(
    settings: Settings,
    inputs: Sequence[EventFiles],
    compute_final_watermark: Callable[[InputStats], int],
    *,
    settle_open_lists: bool,
    sinks: Sequence[ScoreSink] = (),
    record_timeline: bool = False,
) -> FileRunResult:
    """Applies the events before `compute_final_watermark(stats)`, and shows a progress bar on a terminal.

    With `settle_open_lists`, the lists that are still open at that watermark settle too. The first attempt scores
    while it reads. If the files are too far out of order for that, a second attempt reads all of them first.
    """

    def attempt_run(score_while_reading: bool) -> FileRunResult:
        alerts: list[Alert] = []

        def on_result(result: StepResult) -> None:
            alerts.extend(result.alerts)
            for scores in result.scores:
                for sink in sinks:
                    sink.write_scores(scores)

        engine: Engine = build_engine(settings, item_scores=any(sink.is_per_item for sink in sinks))
        recorder = TimelineRecorder(engine, lambda: source.stats[RECOMMENDATIONS]) if record_timeline else None
        with Runner(engine, listener=recorder) as runner:
            runner.on_result = on_result
            if isinstance(settings.start_from, int):
                runner.buffer.start_timestamps[RECOMMENDATIONS] = settings.start_from
            for sink in sinks:
                sink.start_run(runner.plan)
            source: FileSource = FileSource(inputs, score_while_reading, set_progress)
            source.apply_events(runner, compute_final_watermark, settle_open_lists)
            source.stats.add_dropped_lists(
                count_lists_dropped_after_decoding(runner.build_report(work_budget=0), runner.buffer)
            )
        return FileRunResult(runner, source.stats, alerts, recorder.timeline if recorder else None)

    with _show_progress_bar() as set_progress:
        with suppress(LateEventError):
            return attempt_run(score_while_reading=True)
        return attempt_run(score_while_reading=False)


@contextmanager
def _show_progress_bar() -> Iterator[Callable[[float], None]]:
    """Yields a function that sets the completed fraction, from 0 to 1."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4) as progress:
        task_id = progress.add_task("Scoring", total=1)
        yield lambda fraction: progress.update(task_id, completed=fraction)
