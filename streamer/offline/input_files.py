"""Resolves a command's file arguments, and groups the files by the streams that they contain."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from streamer.formats.files.event_files import EventFiles
from streamer.formats.files.opening import find_files
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS
from streamer.settings import Settings
from streamer.wall_time import get_wall_time_ms


@contextmanager
def open_input_files(
    settings: Settings, interaction_patterns: Sequence[str], recommendation_patterns: Sequence[str]
) -> Iterator[list[EventFiles]]:
    """Yields one EventFiles for each combination of streams, so that a file with both streams is read once.

    A pattern is anything that `find_files` accepts. The temporary files that it creates are deleted on exit.
    """
    with tempfile.TemporaryDirectory(prefix="streamer-") as temporary_directory:
        paths_by_pattern = {
            pattern: find_files(pattern, Path(temporary_directory))
            for pattern in {*interaction_patterns, *recommendation_patterns}
        }
        # The keys are resolved paths, because two patterns may spell one file differently.
        files_by_resolved_path: dict[Path, tuple[Path, frozenset[str]]] = {}
        for stream, patterns in ((INTERACTIONS, interaction_patterns), (RECOMMENDATIONS, recommendation_patterns)):
            for pattern in patterns:
                for path in paths_by_pattern[pattern]:
                    _, streams = files_by_resolved_path.get(path.resolve(), (path, frozenset()))
                    files_by_resolved_path[path.resolve()] = path, streams | {stream}

        paths_by_streams: dict[frozenset[str], list[Path]] = {}
        for path, streams in files_by_resolved_path.values():
            paths_by_streams.setdefault(streams, []).append(path)
        now = get_wall_time_ms()
        yield [EventFiles(paths, settings, streams, now) for streams, paths in paths_by_streams.items()]
