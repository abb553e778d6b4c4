"""Reads the catalogue from a file, from rows in memory or from the records of a compacted topic."""

import functools
import logging
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import RaggedArray, compute_offsets
from streamer.columnar.hashing import compute_fingerprints
from streamer.errors import MissingColumnError, MissingHeaderError, NoValidRowsError
from streamer.formats.decoding.catalogue_entries import CatalogueEntryReader, PathsByField
from streamer.formats.decoding.decoder import parse_key_or_header
from streamer.formats.errors import WRONG_TYPE, RowErrors, summarize_rejections
from streamer.formats.frames import convert_batch_to_rows
from streamer.formats.inference.column_names import format_column_names
from streamer.formats.mapping.paths import KEY_ROOT, VALUE_ROOT, format_paths
from streamer.formats.mapping.rows import Rows
from streamer.formats.scanning.parsing import parse_messages
from streamer.formats.scanning.records import Record
from streamer.formats.values import raw
from streamer.formats.values.raw import get_child
from streamer.messages import Suggestion, UserMessage
from streamer.model.events import CatalogueEntries
from streamer.settings import Settings

log = logging.getLogger(__name__)

_HEAD_CHARACTERS = 4096
_MOVIELENS_COLUMNS = ("item_id", "title", "tags")

type WarningHandler = Callable[[str], object]


class _DecodedChunk(NamedTuple):
    entries: CatalogueEntries  # those of the valid rows
    rejections: list[tuple[int, str]]  # the row number and the cause of each rejected row


def read_file(
    settings: Settings, extra_columns: Collection[str] = (), warn: WarningHandler = log.warning
) -> CatalogueEntries | None:
    """Reads the files that the `catalogue` setting names, if it is set. Also keeps those `extra_columns` that exist.

    Raises InputError if no entry can be used.
    """
    CatalogueEntryReader(settings, extra_columns)  # An invalid mapping raises even if there is no catalogue file.
    if not settings.catalogue:
        return None
    with tempfile.TemporaryDirectory() as temporary_directory:
        from streamer.formats.files.opening import find_files  # It loads Arrow, which only a catalogue needs.

        paths = find_files(settings.catalogue, Path(temporary_directory))
        decode_chunks = functools.partial(_decode_files, paths, settings)
        return _read_catalogue(decode_chunks, settings, extra_columns, settings.catalogue, warn)


def read_batches(
    batches: Iterable[Any],
    settings: Settings,
    extra_columns: Collection[str],
    source: str,
    warn: WarningHandler,
    is_frame: bool = False,
) -> CatalogueEntries:
    """Reads Arrow RecordBatches or lists of dicts. With `is_frame`, cells are parsed as those of a text file are."""
    batches = list(batches)

    def decode_chunks(reader: CatalogueEntryReader) -> Iterator[_DecodedChunk]:
        first_row_number = 1
        for batch in batches:
            row_numbers = range(first_row_number, first_row_number + len(batch))
            yield _decode_batch(batch, row_numbers, reader, settings, source, is_frame)
            first_row_number = row_numbers.stop

    return _read_catalogue(decode_chunks, settings, extra_columns, source, warn)


def read_records(
    records: Sequence[Record], settings: Settings, extra_columns: Collection[str] = ()
) -> CatalogueEntries:
    """A record replaces its item's entry, and a tombstone removes it. An invalid record is logged and ignored."""
    reader = CatalogueEntryReader(settings, extra_columns, infers_tags=False)
    row_errors = RowErrors()
    keys = [parse_key_or_header(record.key) for record in records]
    values = parse_messages([record.value or None for record in records], row_errors)
    messages, is_item = _flatten_messages([{} if value is None else value for value in values], settings, row_errors)
    paths = reader.resolve_paths(sorted({*_collect_field_names(messages), *_collect_key_field_names(keys)}))
    # A tombstone has only its key. That is the id itself, or an object that holds the id as a value would.
    paths["item_id"] += [*((KEY_ROOT, *path[1:]) for path in paths["item_id"] if path[0] == VALUE_ROOT), (KEY_ROOT,)]
    entries = reader.read_entries(
        Rows({(VALUE_ROOT,): messages, (KEY_ROOT,): keys}, np.arange(len(records))), paths, row_errors
    )
    if causes := [error.cause for index, error in row_errors.items() if is_item[index]]:
        log.warning("%d records of %s were rejected, as in: %s", len(causes), settings.catalogue_topic, causes[0])
    return entries[row_errors.compute_valid_mask(len(entries)) & is_item]


def _collect_key_field_names(keys: list[Any]) -> list[str]:
    """Returns the field names of those record keys that are JSON objects."""
    json_keys = [key for key in keys if isinstance(key, str) and key.startswith("{")]
    return _collect_field_names([key for key in parse_messages(json_keys, RowErrors()) if key])


def _collect_field_names(messages: list[Any]) -> list[str]:
    return sorted(map(str, set().union(*messages)))


def _flatten_messages(values: list[Any], settings: Settings, row_errors: RowErrors) -> tuple[list[Any], Any]:
    """Returns each value as a flat object, and a mask of those that describe an item and not another Metarank event."""
    invalid_indices = [index for index, value in enumerate(values) if not isinstance(value, Mapping)]
    row_errors.add(invalid_indices, WRONG_TYPE, "the item is not an object")
    messages = [value if isinstance(value, Mapping) else {} for value in values]
    if settings.format != "metarank":
        return messages, np.ones(len(messages), bool)
    event_types = get_child(messages, "event") or [None] * len(messages)
    is_item = np.array([event_type in (None, "item") for event_type in event_types], bool)
    return list(map(_flatten_metarank_fields, messages)), is_item


def _flatten_metarank_fields(message: Any) -> Any:
    """Metarank writes an item's fields as an array of objects with a name and a value."""
    fields = message["fields"] if isinstance(message.get("fields"), list) else ()
    return {str(field.get("name")): field.get("value") for field in fields if isinstance(field, dict)} | dict(message)


def _decode_files(paths: list[Path], settings: Settings, reader: CatalogueEntryReader) -> Iterator[_DecodedChunk]:
    # These imports load Arrow, which a worker without a catalogue does not need.
    from streamer.formats.files.header import find_configured_delimiter
    from streamer.formats.files.opening import open_file
    from streamer.formats.files.tables import DELIMITED, read_chunks

    for path in paths:
        with open_file(path) as file:
            head = ""
            if not file.is_parquet:
                with file.open_text(settings.encoding) as text:
                    head = text.read(_HEAD_CHARACTERS)
        is_movielens = re.match(r"\s*\w+::", head) and find_configured_delimiter(head, settings) in (None, "::")
        columns = settings.catalogue_columns or (_MOVIELENS_COLUMNS if is_movielens else ())
        file_settings = replace(settings, columns=columns, delimiter="::" if is_movielens else settings.delimiter)
        try:
            for kind, chunk in read_chunks(path, file_settings, reader.find_recognized_columns):
                decoded = _decode_batch(chunk.rows, chunk.row_numbers, reader, settings, str(path), kind == DELIMITED)
                parse_errors = [(row_number, error.cause) for row_number, error in chunk.row_errors]
                yield _DecodedChunk(decoded.entries, sorted(decoded.rejections + parse_errors))
        except MissingHeaderError:
            raise MissingHeaderError(
                t"the catalogue {path} has no header with a known column name. Map the names, as in "
                t"{Suggestion('catalogue_fields', 'item_id=COLUMN,tags=COLUMN')}, or give "
                t"{Suggestion('catalogue_columns', ','.join(_MOVIELENS_COLUMNS))}"
            ) from None


def _decode_batch(
    batch: Any, row_numbers: Any, reader: CatalogueEntryReader, settings: Settings, source: str, is_text: bool
) -> _DecodedChunk:
    """`batch` is an Arrow RecordBatch or parsed objects."""
    row_errors = RowErrors()
    if isinstance(batch, raw.PythonColumn):
        messages, is_item = _flatten_messages(raw.to_list(batch), settings, row_errors)
        rows = Rows({(VALUE_ROOT,): messages}, np.arange(len(batch)))
        paths = reader.resolve_paths(_collect_field_names(messages))
    else:
        is_item = np.ones(len(batch), bool)
        rows = convert_batch_to_rows(batch)
        paths = _resolve_column_paths(reader, batch.schema.names, settings, source)
    entries = reader.read_entries(rows, paths, row_errors, is_text)
    rejections = [
        (int(row_numbers[index]), error.cause) for index, error in sorted(row_errors.items()) if is_item[index]
    ]
    return _DecodedChunk(entries[row_errors.compute_valid_mask(len(entries)) & is_item], rejections)


def _resolve_column_paths(
    reader: CatalogueEntryReader, column_names: list[str], settings: Settings, source: str
) -> PathsByField:
    """Returns each field's paths that exist in a table. Raises MissingColumnError if a required field has none."""
    paths = reader.resolve_paths(column_names)
    column_steps = [(name,) for name in column_names]
    for field in ("item_id", "title", "tags", "embedding", "published"):
        is_user_mapped = field in settings.catalogue_fields
        existing_paths = [path for path in paths[field] if path[0] != VALUE_ROOT or path[1:2] in column_steps]
        if not existing_paths and (field == "item_id" or (paths[field] and is_user_mapped)):
            description = f"{field} at {format_paths(*paths[field])}" if paths[field] else field
            raise MissingColumnError(
                t"{source} has no column for {description}; it has {format_column_names(column_names)}. "
                t"Map it with {Suggestion('catalogue_fields', f'{field}=COLUMN')}"
            )
        paths[field] = existing_paths if is_user_mapped else existing_paths[:1]
    return paths


def _read_catalogue(
    decode_chunks: Callable[[CatalogueEntryReader], Iterable[_DecodedChunk]],
    settings: Settings,
    extra_columns: Collection[str],
    source: str,
    warn: WarningHandler,
) -> CatalogueEntries:
    """Calls `decode_chunks` a second time if the input turns out to have one tag per row."""
    chunks = list(decode_chunks(CatalogueEntryReader(settings, extra_columns)))
    entries = _concat_entries(chunks, source)
    if _has_one_row_per_tag(entries):
        if entries.tags.lengths.max() > 1 and not settings.tag_separator:  # The guessed separator is part of a tag.
            reader = CatalogueEntryReader(replace(settings, tag_separator="\0"), extra_columns)
            entries = _concat_entries(list(decode_chunks(reader)), source)
        entries = _merge_rows_by_item(entries)
    _check_entries(entries, chunks, source, warn)
    return entries


def _summarize_rejections(chunks: list[_DecodedChunk]) -> UserMessage:
    return summarize_rejections([rejection for chunk in chunks for rejection in chunk.rejections], "in row")


def _concat_entries(chunks: list[_DecodedChunk], source: str) -> CatalogueEntries:
    if not any(len(chunk.entries) for chunk in chunks):
        summary = _summarize_rejections(chunks)
        raise NoValidRowsError(t"{source} holds no item that can be read{': ' if summary else ''}{summary}")
    return CatalogueEntries.concat([chunk.entries for chunk in chunks])


def _check_entries(entries: CatalogueEntries, chunks: list[_DecodedChunk], source: str, warn: WarningHandler) -> None:
    """Warns about unused rows and missing content. Raises MissingColumnError if the entries have only ids."""
    if not len(entries.tags.values) and not len(entries.embedding.values) and not entries.attributes.arrays:
        suggestion = Suggestion("catalogue_fields", "tags=COLUMN")
        message = UserMessage(t"{source} has neither tags nor embeddings: map them with {suggestion}")
        if not entries.title.is_present.any():
            raise MissingColumnError(message)
        warn(message)
    if rejected_count := sum(len(chunk.rejections) for chunk in chunks):
        warn(UserMessage(t"{rejected_count:,} rows of {source} were rejected: {_summarize_rejections(chunks)}"))
    dimensions = set(entries.embedding.lengths.tolist()) - {0}
    if len(dimensions) > 1:
        warn(f"{source} has embeddings of {len(dimensions)} lengths: all but the most frequent count as missing")


def _has_one_row_per_tag(entries: CatalogueEntries) -> bool:
    """Compares the count of rows that give their item another tag with the count of rows that have several tags."""
    items = compute_fingerprints(entries.item)
    tag_counts = entries.tags.lengths
    has_tags = tag_counts > 0
    if not has_tags.any() or len(np.unique(items)) == len(items):
        return False
    items = items[has_tags]
    first_tags = compute_fingerprints(entries.tags.values)[entries.tags.offsets[:-1][has_tags]]
    distinct_items, item_codes, row_counts = np.unique(items, return_inverse=True, return_counts=True)
    additional_tag_count = np.unique(np.stack([items, first_tags]), axis=1).shape[1] - len(distinct_items)
    has_several_tags = tag_counts[has_tags] > 1
    # A row that replaces an earlier one has several tags as often as any other row. If no row of a duplicated item
    # has several, they are unlikely to be replacements, and a quarter of the evidence is enough.
    may_be_replacements = has_several_tags[row_counts[item_codes] > 1].any()
    return bool(additional_tag_count >= has_several_tags.sum() / (1 if may_be_replacements else 4))


def _merge_rows_by_item(entries: CatalogueEntries) -> CatalogueEntries:
    """Returns the last entry of each item, with the tags of all its entries."""
    _, item_codes, row_counts = np.unique(compute_fingerprints(entries.item), return_inverse=True, return_counts=True)
    entries = entries[np.argsort(item_codes, kind="stable")]
    item_offsets = compute_offsets(row_counts)
    tags = RaggedArray(entries.tags.offsets[item_offsets], entries.tags.values)
    return replace(entries[item_offsets[1:] - 1], tags=tags)
