"""Selects the live files of a Delta Lake table, whose directory also holds the files of earlier versions."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import orjson
import pyarrow as pa
import pyarrow.parquet

from streamer.errors import UnreadableFileError

_EXPORT_SUGGESTION = "Export its rows to Parquet files"
_UNSUPPORTED_FORMATS_BY_MARKER = {".hoodie/hoodie.properties": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def filter_live_files(files: list[Path]) -> list[Path]:
    """Omits the files that a Delta Lake table has removed. Raises UnreadableFileError for other table formats."""

    @functools.cache
    def find_live_files(directory: Path) -> set[Path] | None:
        """Returns the live files of the table that contains `directory`, or None if there is no such table."""
        for marker, format_name in _UNSUPPORTED_FORMATS_BY_MARKER.items():
            if any(directory.glob(marker)):
                raise UnreadableFileError(
                    f"{directory} is an Apache {format_name} table, with obsolete rows. {_EXPORT_SUGGESTION}"
                )
        if (directory / "_delta_log").is_dir():
            return _replay_delta_log(directory)
        return None if directory == directory.parent else find_live_files(directory.parent)

    def is_live(file: Path) -> bool:
        live_files = find_live_files(file.absolute().parent)
        return live_files is None or file.resolve() in live_files

    return list(filter(is_live, files))


def _replay_delta_log(table: Path) -> set[Path]:
    """Returns the files of the latest version of the Delta Lake table in the directory `table`."""
    add_actions: dict[str, Any] = {}
    try:
        for actions in _read_actions_by_version(table / "_delta_log"):
            # One version may remove a file and add it again, with other rows marked as deleted.
            for action in actions:
                add_actions.pop((action.get("remove") or {}).get("path", ""), None)
            add_actions |= {action["add"]["path"]: action["add"] for action in actions if action.get("add")}
            if any(action.get("sidecar") for action in actions):
                raise ValueError("its checkpoint has sidecar files")
        if any(action.get("deletionVector") for action in add_actions.values()):
            raise ValueError("it marks deleted rows with deletion vectors")
        files = {(table / unquote(path)).resolve() for path in add_actions}
        if missing_files := [file for file in files if not file.is_file()]:
            raise ValueError(f"its file {missing_files[0]} is missing_files")
    except (OSError, ValueError, KeyError, AttributeError, pa.ArrowException) as error:
        raise UnreadableFileError(f"cannot read the Delta Lake table {table}: {error}. {_EXPORT_SUGGESTION}") from None
    return files


def _read_actions_by_version(log_directory: Path) -> Iterator[list[dict[str, Any]]]:
    """Yields the actions of the latest checkpoint, and then those of each later commit."""
    commits = {int(path.stem): path for path in log_directory.glob("*.json") if path.stem.isdigit()}
    checkpoints = sorted(log_directory.glob("*.checkpoint*.parquet"))
    checkpoint_version = int(checkpoints[-1].name.partition(".")[0]) if checkpoints else -1
    for part in log_directory.glob(f"{checkpoint_version:020}.checkpoint*.parquet"):
        columns = {"add", "sidecar"} & set(pyarrow.parquet.read_schema(part).names)
        yield pyarrow.parquet.read_table(part, columns=sorted(columns)).to_pylist()
    for version in range(checkpoint_version + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise ValueError(f"its log lacks version {version}")
        yield [orjson.loads(line) for line in commits[version].read_bytes().splitlines() if line.strip()]
