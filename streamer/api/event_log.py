"""Decodes the arguments of `score` and `explain` into one event log.

The engine needs a timestamp for every event. In a train/test split, the lists and the test set get synthetic ones, so
that the training set comes first, the lists second and the test set last.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamer.api.adapters import convert_to_rows
from streamer.api.inputs import (
    CatalogueSource,
    TimestampLike,
    decode_rows,
    get_column_names,
    issue_warning,
    parse_settings,
)
from streamer.columnar.hashing import compute_fingerprints
from streamer.diagnostics.timezone.detector import detect_zone_offset
from streamer.errors import MissingColumnError, NoValidRowsError, StreamMismatchError
from streamer.formats.decoding.results import DecodedBatch
from streamer.formats.inference.column_names import has_column
from streamer.formats.inference.listed_values import check_listed_ids
from streamer.formats.mapping.layout import SETTING_PREFIXES, Layout
from streamer.messages import Suggestion
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, InteractionBatch, RecommendationBatch
from streamer.settings import Settings

_DEFAULT_TIMESTAMP_MS = 946_684_800_000  # 2000-01-01T00:00Z, for rows that have no timestamp


class EventLog(NamedTuple):
    settings: Settings
    interactions: InteractionBatch  # In a split, the training set and then the test set.
    decoded_lists: DecodedBatch
    list_rows: Any  # the frame or the dicts that `decoded_lists` was decoded from
    has_feedback: bool = True  # False for a training set without a test set
    has_zone_offset: bool = False


def read_event_log(
    interactions: Any,
    recommendations: Any,
    *,
    test: Any,
    users: Any,
    served_at: TimestampLike | None,
    catalogue: CatalogueSource | None,
    raw_settings: Mapping[str, Any],
) -> EventLog:
    """The arguments are those of `score`. Call it within `format_errors_with_keywords`."""
    settings = parse_settings(raw_settings, catalogue)
    interaction_rows, interaction_settings = convert_to_rows(interactions, INTERACTIONS, settings)
    list_rows, list_settings = convert_to_rows(recommendations, RECOMMENDATIONS, settings, users)
    interactions_have_timestamps = _has_timestamps(interaction_rows, INTERACTIONS, interaction_settings)
    lists_have_timestamps = _has_timestamps(list_rows, RECOMMENDATIONS, list_settings)
    has_any_timestamps = interactions_have_timestamps or (lists_have_timestamps and len(list_rows) > 0)
    is_split = test is not None or not has_any_timestamps

    if not is_split and not lists_have_timestamps and served_at is None:
        raise MissingColumnError(
            t"recommendations has no timestamps. Pass served_at= with the timestamp of all lists, or test= with the "
            t"interactions that came after them, or name the column with "
            t"{Suggestion('list_fields', 'timestamp=COLUMN')}"
        )
    needs_interaction_timestamps = test is None and (not is_split or served_at is not None)
    if needs_interaction_timestamps and not interactions_have_timestamps and len(interaction_rows):
        raise MissingColumnError(
            t"interactions has no column for timestamp. Name it with "
            t"{Suggestion('interaction_fields', 'timestamp=COLUMN')}, or pass the training set as interactions "
            t"and the test set as test="
        )

    if served_at is not None:
        list_settings = _map_constant_timestamp(list_settings, RECOMMENDATIONS, served_at)
    elif not lists_have_timestamps:
        list_settings = _map_constant_timestamp(list_settings, RECOMMENDATIONS)
    decoded_lists = decode_rows(list_rows, RECOMMENDATIONS, list_settings)
    check_listed_ids(decoded_lists.lists, list_settings, RECOMMENDATIONS)

    if not interactions_have_timestamps:
        interaction_settings = _map_constant_timestamp(interaction_settings, INTERACTIONS)
    try:
        decoded_interactions = decode_rows(interaction_rows, INTERACTIONS, interaction_settings)
    except NoValidRowsError as error:
        if test is None or not interactions_have_timestamps or "timestamp" not in error.invalid_fields:
            raise
        suggestion = Suggestion("interaction_fields", "timestamp=none")
        raise NoValidRowsError(
            t"{error.message}. A training set needs no timestamps: pass {suggestion}", error.invalid_fields
        ) from None

    log = EventLog(settings, decoded_interactions.interactions, decoded_lists, list_rows)
    if is_split:
        if "history" not in raw_settings:
            log = log._replace(settings=replace(settings, history=None))
        return _assign_split_timestamps(log, test, has_served_at=served_at is not None)
    zone_offset = detect_zone_offset(settings, decoded_interactions, decoded_lists)
    if zone_offset:
        issue_warning(zone_offset.warning)
    return log._replace(has_zone_offset=bool(zone_offset))


def _has_timestamps(rows: Any, stream: str, settings: Settings) -> bool:
    """Returns whether the rows have a timestamp column. A list without any field name is assumed to have one."""
    column_names = get_column_names(rows)
    has_unknown_schema = isinstance(rows, list) and not column_names
    return has_column(Layout.from_settings(settings, stream), "timestamp", column_names) or has_unknown_schema


def _map_constant_timestamp(
    settings: Settings, stream: str, timestamp: TimestampLike = _DEFAULT_TIMESTAMP_MS
) -> Settings:
    """Returns settings under which every row of `stream` has `timestamp`."""
    setting = f"{SETTING_PREFIXES[stream]}_fields"
    return replace(settings, **{setting: getattr(settings, setting) | {"timestamp": f"'{timestamp}'"}})


def _assign_split_timestamps(log: EventLog, test: Any, has_served_at: bool) -> EventLog:
    """Moves the lists to 1 ms after the training set, or to `served_at` if that is later. `test` follows 1 ms later."""
    training_set = log.interactions
    lists = log.decoded_lists.lists
    serving_timestamp = int(training_set.time.max(initial=_DEFAULT_TIMESTAMP_MS - 1)) + 1
    if has_served_at:  # The lists were decoded with that timestamp.
        serving_timestamp = max(serving_timestamp, int(lists.time.max(initial=0)))
    lists = replace(lists, time=np.full(len(lists), serving_timestamp))

    interactions = training_set
    if test is not None:
        test_rows, test_settings = convert_to_rows(test, INTERACTIONS, log.settings)
        test_settings = _map_constant_timestamp(test_settings, INTERACTIONS)
        test_set = decode_rows(test_rows, INTERACTIONS, test_settings, "test").interactions
        _check_test_set_ids(test_set, lists, training_set)
        test_set = replace(test_set, time=np.full(len(test_set), serving_timestamp + 1))
        interactions = InteractionBatch.concat([training_set, test_set])
    return log._replace(
        settings=replace(log.settings, feedback_window=max(log.settings.feedback_window, 1)),
        interactions=interactions,
        decoded_lists=log.decoded_lists._replace(lists=lists),
        has_feedback=test is not None,
    )


def _check_test_set_ids(test_set: InteractionBatch, lists: RecommendationBatch, training_set: InteractionBatch) -> None:
    """Detects a test set whose ids match nothing, which would give a precision of 0.

    Unmatched users raise StreamMismatchError. Unmatched items only cause a warning, because they may all be new.
    """
    if not len(test_set) or not len(lists):
        return
    is_joined_by_user = not test_set.request.is_present.any()
    if is_joined_by_user and not np.isin(compute_fingerprints(test_set.user), compute_fingerprints(lists.user)).any():
        examples = " and ".join(repr(user_ids[:1].tolist()[0]) for user_ids in (test_set.user, lists.user))
        raise StreamMismatchError(
            f"no user of test has a list: pass the same ids in both. Their first user ids are {examples}"
        )
    test_item_keys = compute_fingerprints(test_set.item)
    known_item_ids = lists.items.values, training_set.item
    if not any(np.isin(test_item_keys, compute_fingerprints(item_ids)).any() for item_ids in known_item_ids):
        first_item_id = test_set.item[:1].tolist()[0]
        issue_warning(f"no item of test is in a list or in the training set. Its first item id is {first_item_id!r}")
