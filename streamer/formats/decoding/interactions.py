"""Reads rows as interactions."""

import numpy as np

from streamer.columnar.columns import Array, NamedColumns
from streamer.formats.decoding.event_types import EventClassifier
from streamer.formats.decoding.fields import FieldReader
from streamer.formats.errors import MISSING_FIELD, RowErrors
from streamer.model.events import ERASURE, IRRELEVANT, OUTCOME_PREFIX, RELEVANT, InteractionBatch


def read_interactions(
    fields: FieldReader, kinds: Array, classifier: EventClassifier, min_value: float | None
) -> InteractionBatch:
    """Returns an interaction for every row, including the invalid ones, which are added to `fields.errors`.

    `kinds` has the kind of each row's event type. It is modified: a row with a value below `min_value` is irrelevant.
    """
    layout = fields.layout
    errors = fields.errors
    event_types = fields.rows.read_categorical(layout.fields["event"])
    event_types.report_errors("event", errors)
    outcome_masks = classifier.compute_outcome_masks(event_types)
    extra_columns = {OUTCOME_PREFIX + name: mask for name, mask in outcome_masks.items()}
    if outcome_masks:
        is_outcome = np.any(list(outcome_masks.values()), axis=0)
        value_errors = RowErrors()
        extra_columns["value"] = np.nan_to_num(fields.read_numbers("value", value_errors), posinf=0, neginf=0)
        errors.update({row: error for row, error in value_errors.items() if is_outcome[row]})
    if min_value is not None:
        kinds[(fields.read_numbers("value", errors) < min_value) & (kinds == RELEVANT)] = IRRELEVANT
    user_ids = fields.read_ids("user_id")
    item_ids = fields.read_ids("item_id")
    request_ids = fields.read_ids("request_id")
    has_user_id = user_ids.is_present
    has_item_id = item_ids.is_present
    has_request_id = request_ids.is_present
    if not has_item_id.all():
        errors.add(~has_item_id & (kinds != ERASURE), MISSING_FIELD, f"{layout.describe_field('item_id')} is missing")
    if not has_user_id.all():
        user_field = layout.describe_field("user_id")
        errors.add(~has_user_id & (kinds == ERASURE), MISSING_FIELD, f"{user_field} is missing in an erasure")
        errors.add(~has_user_id & ~has_request_id, MISSING_FIELD, f"{user_field} is missing, and so is request_id")
    timestamps = fields.read_timestamps(has_request_id)
    return InteractionBatch(timestamps, user_ids, item_ids, request_ids, kinds, NamedColumns(extra_columns))
