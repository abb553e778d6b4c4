"""The files that a replay writes. Each is written under a temporary name, and published once the replay succeeds."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from streamer.engine.metrics.plan import MetricPlan
from streamer.errors import OutputError
from streamer.formats.output.scores import (
    OutputColumns,
    build_arrow_table,
    build_output_columns,
    encode_json_objects,
    split_into_blocks,
)
from streamer.model.report import Scores
from streamer.settings import Settings

_CODEC_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_DESCRIPTOR_BY_PATH = {"/dev/stdout": 1, "/dev/fd/1": 1, "/dev/stderr": 2, "/dev/fd/2": 2}
_MIN_TABLE_ROW_COUNT = 2**14  # Smaller Parquet row groups are slow to write and to read.


class OutputFile:
    """The destination that a flag such as `--scores` names. The path `-` is standard output."""

    def __init__(self, flag: str, path: Path) -> None:
        self.flag = flag
        self.path = Path("/dev/stdout") if str(path) == "-" else path.expanduser()
        # A standard stream, a pipe or a device cannot be replaced by a rename, so the content is copied to it.
        self.is_stream = str(self.path) in _DESCRIPTOR_BY_PATH or (self.path.exists() and not self.path.is_file())
        self.codec = _CODEC_BY_SUFFIX.get(path.suffix.lower())
        self.format_suffix = (path.with_suffix("") if self.codec else path).suffix.lower()  # .csv for a.csv.gz
        directory = Path(tempfile.gettempdir()) if self.is_stream else self.path.resolve().parent
        self.temporary_path = directory / f".streamer-{secrets.token_hex(8)}.partial"

    @contextmanager
    def translate_io_errors(self) -> Iterator[None]:
        """Converts an OSError to an OutputError that names the flag and the path."""
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise OutputError(f"cannot write {self.flag} to {self.path}: {cause}") from None

    def open_stream(self) -> Any:
        """Truncates the temporary file, and returns an Arrow output stream that compresses with `codec`."""
        return pa.output_stream(self.temporary_path.open("wb"), compression=self.codec)

    def write_bytes(self, content: bytes) -> None:
        with self.translate_io_errors(), self.open_stream() as stream:
            stream.write(content)

    def publish_file(self) -> None:
        """Renames the temporary file to `path`, or appends its content to `path` if that is a stream."""
        if not self.is_stream:
            self.temporary_path.replace(self.path.resolve())
            return
        # A standard stream is written through its descriptor. If it is redirected to a file and were opened again, it
        # would have two offsets, and later output would overwrite this content.
        descriptor = _DESCRIPTOR_BY_PATH.get(str(self.path))
        with (
            self.temporary_path.open("rb") as source,
            open(descriptor or self.path, "ab", closefd=descriptor is None) as destination,
        ):
            shutil.copyfileobj(source, destination)


@contextmanager
def open_outputs(
    paths_by_flag: Mapping[str, Path | None], input_paths: Sequence[Path]
) -> Iterator[dict[str, OutputFile]]:
    """Yields the outputs by flag, and publishes them if the block raises no exception.

    Raises OutputError on entry if a path is not writable, or is a directory, an input or another output.
    """
    outputs = {flag: OutputFile(flag, path) for flag, path in paths_by_flag.items() if path}
    used_paths = {path.resolve(): "an input" for path in input_paths}  # The values are descriptions for the error.
    try:
        for flag, output in outputs.items():
            resolved_path = output.path.resolve()
            if resolved_path.is_dir() or (resolved_path in used_paths and not output.is_stream):
                description = used_paths.get(resolved_path, "a directory")
                raise OutputError(f"{flag} names {output.path}, which is {description}")
            used_paths[resolved_path] = f"the file of {flag}"
            with output.translate_io_errors():
                # The temporary file of a stream is in a shared directory, so other users must not read it.
                output.temporary_path.touch(0o600 if output.is_stream else 0o666, exist_ok=False)
                if resolved_path.is_file() and not output.is_stream:
                    shutil.copymode(resolved_path, output.temporary_path)
        yield outputs
        for output in outputs.values():
            with output.translate_io_errors():
                output.publish_file()
    finally:
        for output in outputs.values():
            if output.temporary_path.exists():
                output.temporary_path.unlink()


class ScoreWriter:
    """A ScoreSink that writes JSON Lines, unless the output's name ends in .parquet, .pq, .csv or .tsv."""

    def __init__(self, output: OutputFile, settings: Settings, is_per_item: bool) -> None:
        self.is_per_item = is_per_item
        self._output = output
        self._settings = settings
        self._stream: Any = None
        self._table_writer: Any = None  # Arrow's Parquet or CSV writer; None for JSON Lines
        self._buffered_scores: list[Scores] = []
        self._buffered_row_count = 0

    def start_run(self, plan: MetricPlan) -> None:
        self.close()
        self._plan = plan
        empty_scores = Scores.empty(len(plan.served.columns), len(plan.settling.columns))
        schema = build_arrow_table(self._build_columns(empty_scores)).schema
        suffix = self._output.format_suffix
        with self._output.translate_io_errors():
            self._stream = self._output.open_stream()
            if suffix in (".parquet", ".pq"):
                label_columns = [*self._settings.labels, *(self._settings.item_labels if self.is_per_item else ())]
                self._table_writer = pyarrow.parquet.ParquetWriter(self._stream, schema, use_dictionary=label_columns)
            elif suffix in (".csv", ".tsv"):
                delimiter = "," if suffix == ".csv" else "\t"
                self._stream.write(f"{delimiter.join(schema.names)}\n".encode())
                options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
                self._table_writer = pyarrow.csv.CSVWriter(self._stream, schema, write_options=options)

    def write_scores(self, scores: Scores) -> None:
        with self._output.translate_io_errors():
            if self._table_writer is None:
                for block in split_into_blocks(scores, self.is_per_item):
                    self._stream.write(encode_json_objects(self._build_columns(scores[block]), b"\n").values)
                return
            self._buffered_scores.append(scores)
            self._buffered_row_count += int(scores.items.offsets[-1]) if self.is_per_item else len(scores)
            if self._buffered_row_count >= _MIN_TABLE_ROW_COUNT:
                self._flush_table()

    def close(self) -> None:
        """Writes the buffered scores, and then closes the table writer and the stream, even if a write fails."""
        with self._output.translate_io_errors(), ExitStack() as stack:
            for resource in (self._stream, self._table_writer):
                if resource is not None:
                    stack.callback(resource.close)
            try:
                self._flush_table()
            finally:
                self._table_writer = self._stream = None

    def _flush_table(self) -> None:
        buffered_scores = self._buffered_scores
        self._buffered_scores = []
        self._buffered_row_count = 0
        if buffered_scores:
            table = build_arrow_table(self._build_columns(Scores.concat(buffered_scores)))
            if isinstance(self._table_writer, pyarrow.csv.CSVWriter):
                table = pa.table(list(map(_escape_csv_formulas, table.columns)), table.schema.names)
            self._table_writer.write_table(table)

    def _build_columns(self, scores: Scores) -> OutputColumns:
        return build_output_columns(scores, self._plan, self._settings, self.is_per_item)


def _escape_csv_formulas(column: Any) -> Any:
    """Prefixes an apostrophe to the strings that a spreadsheet would evaluate as formulas.

    Those start with =, +, -, @, a tab or a carriage return. A negative integer is left unchanged.
    """
    if column.type != pa.string():
        return column
    escaped_column = pc.replace_substring_regex(column, r"^(\s*[-=+@]|[\t\r])", r"'\1")
    is_negative_integer = pc.match_substring_regex(column, r"^-\d+$")
    return pc.if_else(is_negative_integer, column, escaped_column)
