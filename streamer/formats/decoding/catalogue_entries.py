"""Reads rows as catalogue entries."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamer.columnar.columns import Array, NamedColumns, RaggedArray, StringArray, compute_offsets
from streamer.errors import SettingsError
from streamer.formats import limits
from streamer.formats.decoding.elements import extract_ids
from streamer.formats.decoding.unparsed_syntax import check_ids_have_no_scores, compute_unparsed_syntax_mask
from streamer.formats.errors import MISSING_FIELD, WRONG_TYPE, RowErrors
from streamer.formats.mapping.aliases import FIELD_ALIASES, normalize_name
from streamer.formats.mapping.paths import ALL_ELEMENTS, VALUE_ROOT, FieldPath, parse_paths
from streamer.formats.mapping.rows import Rows
from streamer.formats.values import raw
from streamer.formats.values.cells import CellSplitter, replace_null_strings
from streamer.formats.values.ids import read_ids
from streamer.formats.values.labels import Categorical
from streamer.formats.values.numbers import read_numbers
from streamer.formats.values.numeric_ids import NumericIdNormalizer
from streamer.formats.values.raw import NOT_AN_ARRAY, Column
from streamer.formats.values.times import AMBIGUOUS_TIMESTAMP, TimeRules, read_timestamps
from streamer.model.events import ITEM_LABEL_PREFIX, CatalogueEntries
from streamer.settings import Settings
from streamer.settings.values import DAY_MS

type PathsByField = dict[str, list[FieldPath]]
type _NullReplacer = Callable[[Column | None], Any]

# The column names of each field, in order of preference, in lower case and without punctuation.
_FIELD_ALIASES = {
    "item_id": f"{FIELD_ALIASES['item_id']} id",
    "title": "title movietitle producttitle itemname productname name",
    "tags": "tags genres categories keywords labels tag genre category class",
    "embedding": "embedding embeddings vector emb factors",
    "published": "published publishedat publishedtime publishtime",
}
_DIMENSION_COLUMN = re.compile(r"(?:embedding|emb|vector|vec|dim|factor|e)?(\d{1,5})")
_EXTRA_COLUMN_PREFIX = "column "  # Distinguishes an extra column from a field of the same name.
_TAG_MEMBER_ALIASES = "name tag label genre category title description value id"  # For a tag that is an object.
_UNPARSED_TAGS_CAUSE = "tags is in a syntax that cannot be parsed: save the tags as JSON, or separated by |"
_NO_TAGS_PLACEHOLDER = "(no genres listed)"  # MovieLens writes this for an item without tags.
_TAG_SEPARATORS = "|;,"  # In order of preference. A space is excluded, because a tag may contain one.
_MIN_SEPARATOR_FREQUENCY_RATIO = 1 / 4  # Relative to the most frequent separator.


class CatalogueEntryReader:
    """Reads the entries of one file, frame or batch of records."""

    def __init__(self, settings: Settings, extra_columns: Collection[str] = (), infers_tags: bool = True) -> None:
        """`extra_columns` are read as attributes. With `infers_tags`, a tag may be inside an object or a pair.

        Raises SettingsError if catalogue_fields is invalid.
        """
        self._extra_columns = extra_columns
        self._infers_tags = infers_tags
        self._item_labels = settings.item_labels
        self._time_rules = TimeRules.from_settings(settings)
        self._null_values = settings.null_values
        self._tag_separator = settings.tag_separator  # If it is not set, it is detected from the rows.
        self._id_normalizer = NumericIdNormalizer(settings.id_spelling)
        self._mapped_paths = _parse_catalogue_fields(settings)

    def resolve_paths(self, column_names: Sequence[str]) -> PathsByField:
        """Returns the alternative paths of each field, item label and extra column.

        The key `dimensions` has the columns of an embedding that is stored as one column per dimension.
        """
        columns_by_alias = {normalize_name(name): name for name in reversed(column_names)}
        paths_by_field: PathsByField = {
            field: [(VALUE_ROOT, columns_by_alias[alias]) for alias in aliases.split() if alias in columns_by_alias]
            for field, aliases in _FIELD_ALIASES.items()
        }
        for prefix, names in ((_EXTRA_COLUMN_PREFIX, self._extra_columns), (ITEM_LABEL_PREFIX, self._item_labels)):
            for name in names:
                column_name = name if name in column_names else columns_by_alias.get(normalize_name(name))
                if column_name:
                    paths_by_field[prefix + name] = [(VALUE_ROOT, column_name)]
        paths_by_field |= self._mapped_paths
        # Without an id column, numeric column names are probably a row of data and not a header.
        has_id_column = any(path[1:2] == (name,) for path in paths_by_field["item_id"] for name in column_names)
        has_embedding_field = bool(paths_by_field["embedding"]) or "embedding" in self._mapped_paths
        dimension_columns = _find_dimension_columns(column_names) if has_id_column and not has_embedding_field else []
        return paths_by_field | {"dimensions": [(VALUE_ROOT, name) for name in dimension_columns]}

    def find_recognized_columns(self, column_names: Sequence[str]) -> set[str]:
        """Returns those of `column_names` that would be read."""
        all_paths = [path for paths in self.resolve_paths(column_names).values() for path in paths]
        return {str(path[1]) for path in all_paths if path[1:]} & set(column_names)

    def read_entries(
        self, rows: Rows, paths_by_field: PathsByField, errors: RowErrors, is_text: bool = False
    ) -> CatalogueEntries:
        """Returns an entry for every row, including the invalid ones, which are added to `errors`.

        `is_text` is for a text file, where every cell is a string and `null_values` applies.
        """
        replace_nulls = partial(self._replace_nulls, is_text=is_text)
        id_column = replace_nulls(rows.read_column(paths_by_field["item_id"]))
        if id_column is not None:
            id_column = self._id_normalizer.normalize_ids(id_column, "item_id", errors, is_text)
        item_ids = read_ids(id_column, len(rows), "item_id", errors)
        errors.add(~item_ids.is_present, MISSING_FIELD, "item_id is missing")
        titles = _read_titles(rows, paths_by_field["title"])
        tags = self._read_tags(rows, paths_by_field["tags"], replace_nulls, errors)
        embeddings = _read_embeddings(rows, paths_by_field, replace_nulls, errors)
        attributes = self._read_attributes(rows, paths_by_field, replace_nulls)
        return CatalogueEntries(item_ids, titles, tags, _normalize_embeddings(embeddings, errors), attributes)

    def _replace_nulls(self, column: Column | None, is_text: bool) -> Any:
        return replace_null_strings(column, self._null_values) if is_text and column is not None else column

    def _read_tags(
        self, rows: Rows, paths: list[FieldPath], replace_nulls: _NullReplacer, errors: RowErrors
    ) -> RaggedArray[StringArray]:
        if not self._tag_separator and paths and str(paths[0][-1]).endswith(":token_seq"):
            self._tag_separator = " "  # RecBole separates the tokens of such a column with spaces.
        arrays = rows.read_arrays(paths, lambda column: self._split_tag_column(replace_nulls(column)))
        if arrays and self._infers_tags:
            arrays = extract_ids(*arrays, _TAG_MEMBER_ALIASES, "tags", paths[0], errors)
            if not any(ALL_ELEMENTS in path for path in paths):
                check_ids_have_no_scores(*arrays, "tags", paths[0])
        if arrays:
            _reject_unparsed_tags(*arrays, errors)
        offsets, row_indices, elements = _index_elements(len(rows), arrays, "tags", errors)
        element_errors = RowErrors()
        raw_tags = read_ids(elements, len(elements), "a tag", element_errors).tolist()
        errors.add_element_errors(element_errors, row_indices)
        tags = [unicodedata.normalize("NFC", tag.strip()) for tag in raw_tags]
        is_kept = np.array([tag not in ("", _NO_TAGS_PLACEHOLDER) for tag in tags], bool)
        return RaggedArray(compute_offsets(is_kept)[offsets], StringArray.from_strings(tags)[is_kept])

    def _read_attributes(self, rows: Rows, paths_by_field: PathsByField, replace_nulls: _NullReplacer) -> NamedColumns:
        """Returns the extra columns, the item labels and `published` as object arrays. None is a missing value."""
        attributes = {}
        for field, paths in paths_by_field.items():
            if (
                field.startswith(_EXTRA_COLUMN_PREFIX)
                and (column := replace_nulls(rows.read_column(paths))) is not None
            ):
                name = field.removeprefix(_EXTRA_COLUMN_PREFIX)
                attributes[name] = np.fromiter(raw.to_list(column), object, len(rows))
        for field, paths in paths_by_field.items():
            if field.startswith(ITEM_LABEL_PREFIX):
                categories, codes, _ = Categorical.from_column(replace_nulls(rows.read_column(paths)), len(rows))
                attributes[field] = np.array([category or None for category in categories], object)[codes]
        published_column = replace_nulls(rows.read_column(paths_by_field["published"]))
        if published_column is not None:
            timestamps = read_timestamps(published_column, len(rows), self._time_rules).timestamps
            # A flag or a year would be parsed as a timestamp on the first day of 1970.
            is_invalid = (timestamps <= AMBIGUOUS_TIMESTAMP) | (abs(timestamps) < DAY_MS)
            attributes["published"] = np.where(is_invalid, None, timestamps)  # type: ignore[call-overload]
        return NamedColumns(attributes)

    def _split_tag_column(self, column: Column) -> tuple[Array, Column]:
        """A table keeps the first separator that is detected in it, but each message may use a different one."""
        if isinstance(column, list):
            return raw.flatten_elements([self._split_tag_cell(cell) for cell in column])
        if raw.is_arrow_string(column):
            self._tag_separator = self._tag_separator or _detect_tag_separator(column)
            return CellSplitter(self._tag_separator or _TAG_SEPARATORS[0], has_phrases=True).split_column(column)
        is_arrow_list = hasattr(column.type, "value_field")
        return raw.flatten_elements(column) if is_arrow_list else self._split_tag_column(raw.to_list(column))

    def _split_tag_cell(self, cell: Any) -> Any:
        if isinstance(cell, set | frozenset):
            return list(cell)
        if type(cell) in (int, float):
            return [cell]
        if not isinstance(cell, str):
            return cell
        present_separators = (separator for separator in _TAG_SEPARATORS if separator in cell)
        separator = self._tag_separator or next(present_separators, _TAG_SEPARATORS[0])
        return CellSplitter(separator, has_phrases=True).parse_cell(cell)


def _parse_catalogue_fields(settings: Settings) -> PathsByField:
    valid_fields = (*_FIELD_ALIASES, *settings.item_labels)
    paths_by_field: PathsByField = {}
    for field, expression in settings.catalogue_fields.items():
        if field not in valid_fields:
            raise SettingsError(f"catalogue_fields names {field!r}: choose from {', '.join(valid_fields)}")
        try:
            paths = list(parse_paths(expression))
        except ValueError as error:
            raise SettingsError(f"catalogue_fields gives {field} as {expression!r}: {error}") from None
        paths_by_field[field if field in _FIELD_ALIASES else ITEM_LABEL_PREFIX + field] = paths
    return paths_by_field


def _find_dimension_columns(column_names: Sequence[str]) -> list[str]:
    """Returns the columns named like `emb_0`, `emb_1`, in order, if several are numbered consecutively from 0 or 1."""
    names_by_index = {
        int(match[1]): name for name in column_names if (match := _DIMENSION_COLUMN.fullmatch(normalize_name(name)))
    }
    indices = sorted(names_by_index)
    is_consecutive = len(indices) > 1 and indices[-1] - indices[0] < len(indices) and indices[0] <= 1
    return [names_by_index[index] for index in indices] if is_consecutive else []


def _detect_tag_separator(column: Column) -> str | None:
    """Returns the first of _TAG_SEPARATORS that is frequent in `column`. A rare one is part of a tag."""
    _, compute = raw.import_arrow()
    cell_counts = {separator: compute.match_substring(column, separator).true_count for separator in _TAG_SEPARATORS}
    threshold = max(cell_counts.values()) * _MIN_SEPARATOR_FREQUENCY_RATIO
    return next((separator for separator, cell_count in cell_counts.items() if cell_count > threshold), None)


def _reject_unparsed_tags(lengths: Array, elements: Column, errors: RowErrors) -> None:
    """Rejects the rows whose tags have leftover syntax, if most rows with tags do. A few such tags are valid."""
    is_unparsed = compute_unparsed_syntax_mask(elements)
    if is_unparsed.any():
        unparsed_rows = np.unique(np.repeat(np.arange(len(lengths)), lengths.clip(0))[is_unparsed])
        if len(unparsed_rows) > np.count_nonzero(lengths > 0) / 2:
            errors.add(unparsed_rows, WRONG_TYPE, _UNPARSED_TAGS_CAUSE)


def _read_titles(rows: Rows, paths: list[FieldPath]) -> StringArray:
    column = rows.read_column(paths)
    if column is None:
        return StringArray.make_missing(len(rows))
    return StringArray.from_strings(list(map(_format_title, raw.to_list(column))))


def _format_title(value: Any) -> str:
    if not isinstance(value, str | int):
        return ""
    return str(value)[: limits.MAX_LABEL_CHARACTERS].encode(errors="replace").decode().strip()


def _index_elements(
    row_count: int, arrays: tuple[Array, Column] | None, name: str, errors: RowErrors
) -> tuple[Array, Array, Column]:
    """Returns the offsets of `arrays`, each element's row index, and the elements. Adds non-arrays to `errors`."""
    lengths, elements = arrays or (np.zeros(row_count, np.int64), [])
    errors.add(lengths == NOT_AN_ARRAY, WRONG_TYPE, f"{name} is not an array")
    lengths = lengths.clip(0)
    return compute_offsets(lengths), np.repeat(np.arange(row_count), lengths), elements


def _read_embeddings(
    rows: Rows, paths_by_field: PathsByField, replace_nulls: _NullReplacer, errors: RowErrors
) -> RaggedArray[Array]:
    if dimension_paths := paths_by_field["dimensions"]:
        columns = [
            read_numbers(replace_nulls(rows.read_column([path])), len(rows), "the embedding", errors)
            for path in dimension_paths
        ]
        return RaggedArray(np.arange(len(rows) + 1) * len(columns), np.stack(columns, axis=1).ravel())
    arrays = rows.read_arrays(
        paths_by_field["embedding"], lambda column: CellSplitter(None).split_column(replace_nulls(column))
    )
    offsets, row_indices, elements = _index_elements(len(rows), arrays, "the embedding", errors)
    element_errors = RowErrors()
    numbers = read_numbers(elements, len(elements), "a value of the embedding", element_errors)
    errors.add_element_errors(element_errors, row_indices)
    return RaggedArray(offsets, numbers)


def _normalize_embeddings(embeddings: RaggedArray[Array], errors: RowErrors) -> RaggedArray[Array]:
    """Scales each embedding to unit length. One that is all zeros or all NaN has no direction, and becomes empty."""
    row_count = len(embeddings)
    row_indices = np.repeat(np.arange(row_count), embeddings.lengths)
    with np.errstate(over="ignore"):
        norms = np.sqrt(np.bincount(row_indices, embeddings.values**2, row_count))
    has_numbers = np.bincount(row_indices, ~np.isnan(embeddings.values), row_count) > 0
    errors.add(has_numbers & ~np.isfinite(norms), WRONG_TYPE, "the embedding has a missing or infinite value")
    has_direction = np.isfinite(norms) & (norms > 0)
    is_kept = has_direction[row_indices]
    unit_values = embeddings.values[is_kept] / norms[row_indices[is_kept]]
    return RaggedArray(compute_offsets(embeddings.lengths * has_direction), unit_values.astype(np.float32))
