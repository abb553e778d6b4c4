"""Decides under which settings a checkpoint may be restored, and how much of it.

The *fixed settings* are those that give the saved state its meaning. A checkpoint records their values.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from streamer.columnar.serialization import Chunks
from streamer.engine.metrics.plan import FIXED_SETTINGS
from streamer.errors import StateError
from streamer.event_time.reorder_buffer import BufferCheckpoint
from streamer.messages import Suggestion
from streamer.model.events import STREAMS, RecommendationBatch
from streamer.settings import Settings
from streamer.settings.values import SECOND_MS

log = logging.getLogger(__name__)
_TOPIC_SETTINGS = ("interactions_topic", "recommendations_topic")


def get_fixed_settings(settings: Settings, include_topics: bool) -> dict[str, Any]:
    """Returns the values to record in a checkpoint, by setting name."""
    names = (*_TOPIC_SETTINGS, *FIXED_SETTINGS) if include_topics else FIXED_SETTINGS
    return {name: _normalize_setting(settings, name) for name in names}


def apply_saved_settings(settings: Settings, saved_settings: Mapping[str, Any]) -> Settings:
    """Returns `settings` with the fixed settings replaced by the values that a checkpoint has recorded."""
    overrides: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in saved_settings.items()
    }
    return replace(settings, **overrides)


def check_changed_settings(settings: Settings, saved_settings: Mapping[str, Any]) -> set[str]:
    """Returns the names of the fixed settings that differ from `saved_settings`.

    Raises StateError if there are any and `settings.keep_history` is false.
    """
    changes = {}
    for name, saved_value in saved_settings.items():
        value = _normalize_setting(settings, name)
        if value != saved_value:
            changes[name] = f"{name} was {_format_setting(name, saved_value)} and is {_format_setting(name, value)}"
    description = "; ".join(changes.values())
    if changes and not settings.keep_history:
        raise StateError(
            t"the state in {settings.state_dir} was saved under other settings: {description}. Set them back, or use "
            t"another state_dir, or start once with {Suggestion('keep_history', 'true')}, which keeps the interaction "
            t"history and resets the aggregates and drift baselines."
        )
    if changes:
        log.warning(
            "%s: keeping the interaction history, and resetting the aggregates and drift baselines", description
        )
    return set(changes)


def adapt_buffer_checkpoint(checkpoint: BufferCheckpoint, changed_settings: Collection[str]) -> BufferCheckpoint:
    """Returns the part of the reorder buffer's checkpoint that is still valid after `changed_settings` have changed."""
    if "labels" in changed_settings:  # The waiting lists carry the old labels.
        checkpoint = replace(checkpoint, lists=Chunks([RecommendationBatch.empty()]))
    if any(name in changed_settings for name in _TOPIC_SETTINGS):
        # A new topic is read from its beginning, and may duplicate events that are already in the state.
        checkpoint = replace(checkpoint, start_timestamps=dict.fromkeys(STREAMS, checkpoint.watermark))
    return checkpoint


def _normalize_setting(settings: Settings, name: str) -> Any:
    """Returns the setting's value as JSON holds it. Of the lists, only `labels` has a significant order."""
    value = getattr(settings, name)
    if isinstance(value, tuple):
        return list(value) if name == "labels" else sorted(value)
    return value


def _format_setting(name: str, value: Any) -> str:
    if isinstance(value, list):
        return ",".join(value) or "empty"
    if name == "feedback_window":
        return f"{value / SECOND_MS:g}s"
    return "not set" if value is None else str(value)
