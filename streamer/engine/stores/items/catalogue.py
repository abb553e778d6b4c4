"""The item catalogue: each item's title, tags, embedding and other attributes.

Invariants:

- The catalogue assigns its own item codes, because an item stays in it after leaving the history. Code 0 has no data.
- The catalogue is not saved and has no event time. A list is scored with the catalogue's contents at scoring time.

Layout: titles, tags and embeddings are each an `ItemArrays`, indexed by catalogue code.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, StringArray, compute_offsets, ensure_capacity
from streamer.engine.memory.id_table import IdTable
from streamer.model.events import CatalogueEntries

_MIN_GARBAGE_COUNT = 1024  # Fewer unused elements than this are not worth a compaction.


class ItemArrays(NamedTuple):
    """A variable-length row for each item, at `values[starts[code] : starts[code] + lengths[code]]`.

    Rows are appended. A replaced row stays in `values` until half of that array is garbage.
    """

    starts: Array
    lengths: Array
    values: Array
    used_length: int  # of `values`, including garbage

    @classmethod
    def make_empty(cls, dtype: type[np.generic]) -> ItemArrays:
        return cls(np.zeros(1, np.int64), np.zeros(1, np.int64), np.empty(0, dtype), 0)

    def replace_rows(self, codes: Array, rows: RaggedArray[Array], code_limit: int) -> ItemArrays:
        """Returns the arrays with `rows` stored under `codes`. May modify `self`, which must not be used again."""
        used_length = self.used_length + len(rows.values)
        starts = ensure_capacity(self.starts, code_limit)
        lengths = ensure_capacity(self.lengths, code_limit)
        values = ensure_capacity(self.values, used_length)
        starts[codes] = self.used_length + rows.offsets[:-1]
        lengths[codes] = rows.lengths
        values[self.used_length : used_length] = rows.values
        updated = ItemArrays(starts, lengths, values, used_length)
        return updated if used_length <= 2 * lengths.sum() + _MIN_GARBAGE_COUNT else updated._compact()

    def _compact(self) -> ItemArrays:
        starts, lengths, values, used_length = self
        live_codes = np.flatnonzero(lengths)
        live_codes = live_codes[np.argsort(starts[live_codes])]
        # The cumulative sum of this difference array is 1 inside a live row and 0 elsewhere.
        boundaries = np.zeros(used_length + 1, np.int8)
        boundaries[starts[live_codes]] += 1
        boundaries[starts[live_codes] + lengths[live_codes]] -= 1
        values = values[:used_length][boundaries[:-1].cumsum(dtype=np.int8) > 0]
        starts[live_codes] = compute_offsets(lengths[live_codes])[:-1]
        return ItemArrays(starts, lengths, values, len(values))


class Catalogue:
    def __init__(self) -> None:
        self.item_ids = IdTable()
        self.tag_names = IdTable()
        self.tags = ItemArrays.make_empty(np.int32)
        self.embeddings = ItemArrays.make_empty(np.float32)
        # Distances use the embeddings of this dimension. If it is 0, they use tags.
        self.embedding_dimension = 0
        self.version = 0  # incremented by each update
        self._titles = ItemArrays.make_empty(np.uint8)  # UTF-8, each followed by a terminator byte
        self._item_count = 0
        self._attributes: dict[str, Array] = {}  # Python objects, by column name and catalogue code
        self._column_cache: dict[str, Array] = {}  # `_attributes` as numbers or strings, converted on first use

    def __len__(self) -> int:
        return self._item_count

    @property
    def has_content(self) -> bool:
        """Whether any item may have tags or an embedding."""
        return bool(self.tags.used_length or self.embeddings.used_length)

    def update(self, entries: CatalogueEntries) -> None:
        """Inserts or replaces the items of `entries`. If an item has several entries, the last one wins."""
        codes, rows_from_end = np.unique(self.item_ids.intern_ids(entries.item)[::-1], return_index=True)
        if len(codes) < len(entries):
            entries = entries[len(entries) - 1 - rows_from_end]
        else:
            codes = self.item_ids.find_codes(entries.item)
        code_limit = self.item_ids.code_limit
        self.tags = self.tags.replace_rows(codes, self._encode_tags(entries), code_limit)
        self.embeddings = self.embeddings.replace_rows(codes, entries.embedding, code_limit)
        self._titles = self._titles.replace_rows(codes, entries.title, code_limit)
        for name in self._attributes.keys() | entries.attributes.arrays.keys():
            old_values = self._attributes.get(name, np.empty(0, object))
            padding = np.full(max(code_limit - len(old_values), 0), None)
            self._attributes[name] = np.concatenate([old_values, padding])
            self._attributes[name][codes] = entries.attributes.arrays.get(name)
        self._column_cache.clear()
        self.version += 1
        self._free_unused_codes()
        self._select_embedding_dimension()

    def translate_item_codes(self, items: Array, item_ids: IdTable) -> Array:
        """Translates `items`, which are codes in the engine's `item_ids`, into catalogue codes."""
        is_used = np.zeros(items.max(initial=0) + 1, bool)
        is_used[items] = True
        distinct_items = np.flatnonzero(is_used)
        catalogue_codes = np.empty(len(is_used), np.int32)
        catalogue_codes[distinct_items] = self.item_ids.find_codes(item_ids.get_ids(distinct_items))
        return catalogue_codes.take(items)

    def get_column(self, name: str) -> Array | None:
        """Returns a column by catalogue code: floats with NaN for missing values if it is numeric, else objects."""
        if name in self._attributes and name not in self._column_cache:
            self._column_cache[name] = _convert_column(self._attributes[name])
        return self._column_cache.get(name)

    def get_attribute_values(self, name: str, codes: Array) -> list[Any]:
        """Returns the unconverted values of attribute `name` for `codes`, with None for a missing value."""
        return list(self._attributes[name][codes]) if name in self._attributes else [None] * len(codes)

    def get_titles(self, item_ids: Sequence[str]) -> list[str | None]:
        starts, lengths, utf8_bytes, _ = self._titles
        return [
            utf8_bytes[starts[code] : starts[code] + lengths[code]][:-1].tobytes().decode() or None
            for code in self.item_ids.find_codes(StringArray.from_strings(item_ids)).tolist()
        ]

    def _encode_tags(self, entries: CatalogueEntries) -> RaggedArray[Array]:
        """Returns each entry's distinct tag codes, in ascending order."""
        entry_rows = np.repeat(np.arange(len(entries)), entries.tags.lengths)
        row_tag_pairs = np.unique(entry_rows << 32 | self.tag_names.intern_ids(entries.tags.values))
        tag_counts = np.bincount(row_tag_pairs >> 32, minlength=len(entries))
        return RaggedArray(compute_offsets(tag_counts), row_tag_pairs % 2**32)

    def _free_unused_codes(self) -> None:
        """Counts the items that have data, and frees the item and tag codes if over half of them are unused."""
        tag_counts, dimensions, title_lengths = (
            arrays.lengths[: self.item_ids.code_limit] for arrays in (self.tags, self.embeddings, self._titles)
        )
        has_data = (tag_counts > 0) | (dimensions > 0) | (title_lengths > 1)
        for values in self._attributes.values():
            has_data |= np.not_equal(values[: len(has_data)], None)  # type: ignore[call-overload]
        self._item_count = int(np.count_nonzero(has_data))
        if len(self.item_ids) > 2 * self._item_count + _MIN_GARBAGE_COUNT:
            self.item_ids.retain_codes(has_data)
        if len(self.tag_names) > 2 * self.tags.used_length + _MIN_GARBAGE_COUNT:
            self.tag_names.retain_codes(np.bincount(self.tags.values[: self.tags.used_length], minlength=1) > 0)

    def _select_embedding_dimension(self) -> None:
        """Selects the most common dimension, unless more than twice as many items have tags.

        Using the mode lets a topic migrate to new embeddings, and one bad entry changes nothing.
        """
        dimensions = self.embeddings.lengths
        item_counts = np.bincount(dimensions[dimensions > 0], minlength=1)
        tagged_item_count = np.count_nonzero(self.tags.lengths)
        self.embedding_dimension = int(item_counts.argmax()) if 2 * item_counts.max() >= tagged_item_count else 0


def _convert_column(values: Array) -> Array:
    """Returns `values` as floats if all are numeric, or else as objects with "" instead of None."""
    with suppress(TypeError, ValueError):
        return values.astype(np.float64)
    return np.where(np.equal(values, None), "", values)  # type: ignore[call-overload]
