"""Detects the format of a file, and reads it as chunks of rows."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from streamer.formats import limits
from streamer.formats.files.delimited import read_delimited
from streamer.formats.files.header import ColumnSelector, detect_header
from streamer.formats.files.json_text import is_json, read_json, read_lines
from streamer.formats.files.opening import Chunk, OpenFile, open_file
from streamer.formats.scanning import snowplow
from streamer.settings import Settings

# The file formats.
JSON, DELIMITED, PARQUET = "JSON", "delimited text", "Parquet"

_HEAD_CHARACTERS = 2**16
_CHUNK_CELL_COUNT = 2**19
_PEEK_DIVISOR = 256
_CHARACTERS_PER_CELL = 6  # An estimate.
_MIN_CELLS_PER_PARQUET_ROW = 8  # Limits the row count of a chunk from a narrow table.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_chunks(
    path: Path, settings: Settings, select_columns: ColumnSelector, peek: bool = False, all_columns: bool = False
) -> Iterator[tuple[str, Chunk]]:
    """Yields the file's format with each chunk. With `peek`, chunks are small.

    In a table, the columns that `select_columns` omits are null, unless `all_columns` is set.
    """
    cell_count = _CHUNK_CELL_COUNT // _PEEK_DIVISOR if peek else _CHUNK_CELL_COUNT
    select_read_columns: ColumnSelector = set if all_columns else select_columns
    with open_file(path) as file:
        if file.is_parquet:
            yield from ((PARQUET, chunk) for chunk in _read_parquet(file, select_read_columns, cell_count))
            return
        with file.open_text(settings.encoding) as text:
            head = text.read(_HEAD_CHARACTERS) + text.readline(limits.MAX_MESSAGE_BYTES)
            if snowplow.is_enriched_tsv(head):
                yield from ((JSON, chunk) for chunk in read_lines(file, text, head, snowplow.parse_event))
            elif is_json(head):
                yield from ((JSON, chunk) for chunk in read_json(file, text, head))
            elif head.strip():
                header = detect_header(path, head, settings, select_columns)
                selected_columns = select_read_columns(header.column_names)
                block_characters = _CHARACTERS_PER_CELL * cell_count
                chunks = read_delimited(file, text, head, header, selected_columns, settings, block_characters)
                yield from ((DELIMITED, chunk) for chunk in chunks)


def add_partition_columns(batch: Any, path: Path) -> Any:
    """Adds a column for each `column=value` directory in `path`. Spark and Hive omit such columns from the files."""
    for directory_name in path.parent.parts:
        column_name, equals_sign, encoded_value = directory_name.partition("=")
        if equals_sign and column_name not in batch.schema.names:
            value = None if encoded_value == _HIVE_NULL else unquote(encoded_value)
            batch = batch.append_column(column_name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
    return batch


def _read_parquet(file: OpenFile, select_columns: ColumnSelector, cell_count: int) -> Iterator[Chunk]:
    with tempfile.TemporaryFile() as decompressed:
        if file.is_compressed:  # Parquet needs random access.
            shutil.copyfileobj(file.content, decompressed)
        source = decompressed if file.is_compressed else file.content
        parquet = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        names = parquet.schema_arrow.names
        metadata = parquet.metadata
        selected = select_columns(names)
        # Spark and Hive store UTC in the legacy type INT96, but Arrow reads that type as having no time zone.
        utc_columns = {column.path for column in parquet.schema if column.physical_type == "INT96"} & selected
        rows_read = 0
        for group_index in range(metadata.num_row_groups):
            batch_size = _compute_batch_size(metadata.row_group(group_index), cell_count)
            for batch in parquet.iter_batches(batch_size, [group_index], sorted(selected), use_threads=False):
                batch.validate(full=True)  # A Parquet string may be invalid UTF-8.
                columns = {name: batch[name] if name in selected else pa.nulls(len(batch)) for name in names}
                columns |= {name: batch[name].cast(pa.timestamp(batch[name].type.unit, "UTC")) for name in utc_columns}
                row_numbers = rows_read + 1 + np.arange(len(batch))
                rows_read += len(batch)
                yield Chunk(pa.record_batch(columns), row_numbers, [], rows_read / metadata.num_rows)


def _compute_batch_size(row_group: Any, cell_count: int) -> int:
    """Returns the row count at which the largest column of `row_group` has about `cell_count` values."""
    max_value_count = max(row_group.column(index).num_values for index in range(row_group.num_columns))
    row_count = cell_count * row_group.num_rows // max(max_value_count, 1)
    return int(max(min(row_count, cell_count // _MIN_CELLS_PER_PARQUET_ROW), 1))
