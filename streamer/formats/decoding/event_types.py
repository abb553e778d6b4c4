"""Maps an interaction's event type to its kind and outcomes. Matching ignores case: `Click` and `CLICK` are `click`."""

import unicodedata

import numpy as np

from streamer.columnar.columns import Array
from streamer.errors import SettingsError
from streamer.formats.mapping.layout import get_preset_ignored_events
from streamer.formats.values.labels import Categorical
from streamer.model.events import ERASURE, IRRELEVANT, RELEVANT
from streamer.settings import Settings

IGNORED = 255  # The kind of an event that the reader drops. The engine never receives it.


class EventClassifier:
    def __init__(self, settings: Settings) -> None:
        """Raises SettingsError if an outcome is defined by an event type that is ignored or is an erasure."""
        self._default_kind = RELEVANT if settings.relevant_events is None else IRRELEVANT
        event_types_by_kind = {  # A later entry overrides an earlier one, and all override the preset.
            RELEVANT: settings.relevant_events or (),
            ERASURE: settings.erasure_events,
            IGNORED: settings.ignore_events,
        }
        self._kinds_by_event_type = dict.fromkeys(
            map(_normalize_event_type, get_preset_ignored_events(settings)), IGNORED
        )
        for kind, event_types in event_types_by_kind.items():
            self._kinds_by_event_type |= dict.fromkeys(map(_normalize_event_type, event_types), kind)
        self._event_types_by_outcome = {
            name: set(map(_normalize_event_type, outcome.events)) for name, outcome in settings.outcomes.items()
        }
        for name, outcome in settings.outcomes.items():
            for event_type in outcome.events:
                if self.classify_event(event_type) in (IGNORED, ERASURE):
                    raise SettingsError(
                        f"the outcome {name} needs {event_type}, which is in ignore_events or erasure_events, "
                        "or which the format skips"
                    )

    def classify_event(self, event_type: str) -> int:
        """Returns RELEVANT, IRRELEVANT, ERASURE or IGNORED."""
        return self._kinds_by_event_type.get(_normalize_event_type(event_type), self._default_kind)

    def classify_column(self, event_types: Categorical) -> Array:
        """Returns the kind of each row."""
        return np.array(list(map(self.classify_event, event_types.categories)), np.uint8)[event_types.codes]

    def compute_outcome_masks(self, event_types: Categorical) -> dict[str, Array]:
        """Returns, for each outcome's name, a mask of the rows that count toward it."""
        categories = list(map(_normalize_event_type, event_types.categories))
        return {
            name: np.array([category in outcome_event_types for category in categories], bool)[event_types.codes]
            for name, outcome_event_types in self._event_types_by_outcome.items()
        }


def _normalize_event_type(event_type: str) -> str:
    return unicodedata.normalize("NFKC", event_type).casefold()
