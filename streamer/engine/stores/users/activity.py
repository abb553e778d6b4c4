"""Computes the `user_activity` label from the number of items that a list's user has seen."""

import numpy as np

from streamer.columnar.columns import Array, StringArray
from streamer.columnar.hashing import encode_dictionary
from streamer.model.events import LABEL_SEPARATOR

# The minimum number of seen items for each activity level.
ACTIVITY_THRESHOLDS = {"new": 0, "light": 1, "regular": 5, "heavy": 50}


def fill_activity_label(labels: StringArray, label_index: int, seen_item_counts: Array) -> StringArray:
    """Returns `labels` with each row's value at `label_index` replaced by the activity level of the row's user."""
    distinct_labels, codes = encode_dictionary(labels)
    combinations = [
        LABEL_SEPARATOR.join([*values[:label_index], level, *values[label_index + 1 :]])
        for values in (joined_values.split(LABEL_SEPARATOR) for joined_values in distinct_labels)
        for level in ACTIVITY_THRESHOLDS
    ]
    level_indices = np.searchsorted(list(ACTIVITY_THRESHOLDS.values()), seen_item_counts, "right") - 1
    return StringArray.from_strings(combinations)[codes * len(ACTIVITY_THRESHOLDS) + level_indices]
