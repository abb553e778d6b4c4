"""`streamer backfill`: builds a snapshot from exported files, so that `run` starts with a history.

The cut-over is the snapshot's watermark. Earlier events come from the files, and `run` reads the others from Kafka.
"""

import functools
from collections.abc import Sequence

from streamer.errors import InputError, NoValidRowsError, StateError, StreamMismatchError
from streamer.model.events import INTERACTIONS
from streamer.offline.file_run import run_files
from streamer.offline.input_files import open_input_files
from streamer.offline.input_stats import InputStats
from streamer.offline.printer import Printer
from streamer.offline.summary import print_input_stats, print_join_warnings, print_report
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots.directory import SnapshotDirectory
from streamer.wall_time import format_timestamp, get_wall_time_ms


def backfill_state(
    settings: Settings,
    interaction_patterns: Sequence[str],
    recommendation_patterns: Sequence[str],
    until: int | None,
    replace_state: bool,
) -> None:
    """Applies the events before the cut-over, saves a snapshot in `settings.state_dir` and prints a summary.

    The cut-over is at most `until`. Existing state is an error unless `replace_state` is set, and is deleted only
    after the new snapshot has been written.
    """
    with (
        open_input_files(settings, interaction_patterns, recommendation_patterns) as inputs,
        SnapshotDirectory(settings.state_dir) as directory,
    ):
        if directory.full_snapshot_paths and not replace_state:
            raise StateError(f"{directory.path} already holds state. Use another state_dir, or pass --replace.")
        streams = frozenset(stream for files in inputs for stream in files.streams)
        now = get_wall_time_ms()
        max_cut_over = now if until is None else min(until, now)
        compute_cut_over = functools.partial(_compute_cut_over, streams, max_cut_over)
        runner, stats, alerts, _ = run_files(settings, inputs, compute_cut_over, settle_open_lists=False)
        cut_over = runner.buffer.watermark
        _check_input(stats, streams, cut_over)
        stats.check_join(runner.build_report(), settings)
        runner.buffer.reset_input()
        _save_snapshot(runner, directory)

    report = runner.build_report()
    printer = Printer()
    print_input_stats(printer, stats, streams)
    print_report(printer, report, alerts, settings)
    print_join_warnings(printer, stats, report)
    printer.print_line()
    printer.print_line(f"Saved the state in {directory.path}, with {report.open_lists:,} lists open.")
    printer.print_line(
        f"The cut-over is {format_timestamp(cut_over)}: streamer run takes events from then on from Kafka."
    )


def _compute_cut_over(streams: frozenset[str], max_cut_over: int, stats: InputStats) -> int:
    """Returns the last timestamp of the stream that ends first, or `max_cut_over` if that is earlier.

    An export may have only some of the events with its last timestamp, so `run` reads all of those from Kafka.
    """
    return min(max_cut_over, *(stats[stream].last_timestamp for stream in streams))


def _check_input(stats: InputStats, streams: frozenset[str], cut_over: int) -> None:
    """Raises InputError if a snapshot of this input would be empty or wrong."""
    for stream in sorted(streams):
        if not stats[stream].accepted_count:
            raise NoValidRowsError(f"the input holds no {stream}, so there is no last timestamp for the cut-over")
    if zone_offset := stats.zone_offset_detector.detect_offset():
        raise StreamMismatchError(t"nothing was saved, because {zone_offset.warning}")
    if stats[INTERACTIONS].first_timestamp >= cut_over:
        raise InputError(f"no interaction is earlier than the cut-over, {format_timestamp(cut_over)}")


def _save_snapshot(runner: Runner, directory: SnapshotDirectory) -> None:
    try:
        directory.write_checkpoint(runner.create_checkpoint())
        # If the new snapshot becomes corrupt, a restore must not fall back to the state that it replaced.
        directory.delete_snapshots(keep=directory.full_snapshot_paths[-1])
    except OSError as error:
        raise StateError(f"cannot save the state in {directory.path}: {error.strerror}") from None
