"""Assigns codes to item groups. A group is one value of one of the `item_labels`, such as a brand.

A group's code is never freed. Code 0 means no group.
"""

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, StringArray, ensure_capacity
from streamer.engine.memory.id_table import IdTable
from streamer.engine.stores.items.catalogue import Catalogue
from streamer.model.events import ITEM_LABEL_PREFIX, LABEL_SEPARATOR, UNKNOWN_LABEL

OTHER_GROUP = "other"
# Bounds the memory of a high-cardinality label. Beyond this count, new values map to OTHER_GROUP.
MAX_GROUPS = 200_000


class ItemGroups:
    def __init__(self, labels: tuple[str, ...], catalogue: Catalogue, item_ids: IdTable) -> None:
        self.labels = labels
        self.names = IdTable()  # A group's name is `label=value`.
        self._catalogue = catalogue
        self._item_ids = item_ids
        self._cached_groups = np.zeros((1, len(labels)), np.int32)  # [catalogue code, label]; 0 if not cached
        self._cached_version = catalogue.version

    def get_catalogue_groups(self, items: Array) -> Array:
        """Returns group codes by [item, label]. An item with no value in the catalogue is in the group `unknown`."""
        catalogue = self._catalogue
        catalogue_codes = catalogue.translate_item_codes(items, self._item_ids)
        if self._cached_version != catalogue.version:
            self._cached_groups[:] = 0
            self._cached_version = catalogue.version
        self._cached_groups = ensure_capacity(self._cached_groups, catalogue.item_ids.code_limit)
        uncached_codes = np.unique(catalogue_codes[self._cached_groups[catalogue_codes, 0] == 0])
        if len(uncached_codes):
            for label_index, label in enumerate(self.labels):
                values = [
                    value or UNKNOWN_LABEL
                    for value in catalogue.get_attribute_values(ITEM_LABEL_PREFIX + label, uncached_codes)
                ]
                self._cached_groups[uncached_codes, label_index] = self._encode_groups(label, values)
        return self._cached_groups.take(catalogue_codes, axis=0)

    def get_listed_item_groups(self, items: RaggedArray[Array], inline_labels: RaggedArray[StringArray]) -> Array:
        """Returns group codes by [listed item, label]. The lists' own `inline_labels` override the catalogue."""
        groups = self.get_catalogue_groups(items.values)
        if not inline_labels.values.is_present.any():
            return groups
        dictionary = IdTable()
        label_set_codes = dictionary.intern_ids(inline_labels.values)
        label_sets = [
            dict(pair.split("=", 1) for pair in text.split(LABEL_SEPARATOR) if pair)
            for text in dictionary.get_ids(np.arange(dictionary.code_limit)).tolist()
        ]
        labelled_rows = np.flatnonzero(np.repeat(inline_labels.lengths > 0, items.lengths))
        for label_index, label in enumerate(self.labels):
            codes_with_label = [code for code, label_set in enumerate(label_sets) if label in label_set]
            values = [label_sets[code][label] for code in codes_with_label]
            group_by_label_set = np.zeros(len(label_sets), np.int32)
            group_by_label_set[codes_with_label] = self._encode_groups(label, values)
            overrides = group_by_label_set.take(label_set_codes)
            groups[labelled_rows, label_index] = np.where(overrides, overrides, groups[labelled_rows, label_index])
        return groups

    def get_label_values(self, groups: Array) -> Array:
        """Returns the label value of each of `groups` as a Python string, which is empty for code 0."""
        distinct_groups, inverse = np.unique(groups, return_inverse=True)
        values = [name.partition("=")[2] for name in self.names.get_ids(distinct_groups).tolist()]
        return np.array(values, object).take(inverse)

    def _encode_groups(self, label: str, values: list[str]) -> Array:
        names = StringArray.from_strings([f"{label}={value}" for value in values])
        if len(self.names) < MAX_GROUPS:
            return self.names.intern_ids(names)
        codes = self.names.find_codes(names)
        return np.where(codes, codes, self.names.intern_ids(StringArray.from_strings([f"{label}={OTHER_GROUP}"])))
