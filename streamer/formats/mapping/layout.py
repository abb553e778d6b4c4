"""Resolves a preset and the user's mapping settings, which override it, into the layout of one stream."""

import functools
import itertools
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import resources

from streamer.errors import SettingsError
from streamer.formats.mapping.paths import (
    ALL_ELEMENTS,
    CONSTANT_ROOT,
    VALUE_ROOT,
    Condition,
    FieldPath,
    format_paths,
    get_array_prefix,
    list_source_paths,
    parse_paths,
)
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS, VERSION
from streamer.settings import Settings

ARRAY_FIELDS = ("items", "ranks", "scores", "baseline_scores")
# The prefix of each stream's settings, as in `interaction_fields` and `list_filter`.
SETTING_PREFIXES = {INTERACTIONS: "interaction", RECOMMENDATIONS: "list"}

_COMMON_FIELDS = ("user_id", "item_id", "timestamp", "request_id")
_FIELDS_BY_STREAM = {
    INTERACTIONS: (*_COMMON_FIELDS, "event", "value"),
    RECOMMENDATIONS: (*_COMMON_FIELDS, *ARRAY_FIELDS, "rank", "score", "baseline_score", VERSION),
}
# The member names under which unmapped ranks are looked for: in an item's object, and next to the array of items.
_ITEM_RANK_NAMES = ("rank", "position", "index")
_RANK_ARRAY_NAMES = ("ranks", "positions", "rank", "position")
_EMPTY_LIST_PATH = (CONSTANT_ROOT, "[]")  # As an alternative path of `items`, it sets `is_missing_list_empty`.


@functools.cache
def load_presets() -> dict[str, Settings]:
    """Returns the settings of each preset in presets.toml, by name."""
    tables = tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))
    return {name: Settings.parse(**table) for name, table in tables.items()}


def get_preset_ignored_events(settings: Settings) -> set[str]:
    """Returns the event types that the preset ignores in addition to the user's `ignore_events`."""
    preset = load_presets().get(settings.format, settings)
    return set(preset.ignore_events) - set(load_presets()["native"].ignore_events)


def get_preset_padding(settings: Settings) -> set[str]:
    """Returns the placeholder ids that the preset removes from lists in addition to the user's `padding`."""
    preset = load_presets().get(settings.list_format or settings.format, settings)
    return set(preset.padding or ()) - set(load_presets()["native"].padding or ())


@dataclass(frozen=True)
class Layout:
    """The alternative paths of each field and label of one stream, and the filter that selects its messages."""

    stream: str
    fields: dict[str, tuple[FieldPath, ...]]
    labels: dict[str, tuple[FieldPath, ...]]
    item_labels: dict[str, tuple[FieldPath, ...]]
    conditions: tuple[Condition, ...]  # A message must satisfy all of these.
    user_mapped: frozenset[str]  # The names of the fields and labels that the user mapped.
    needs_rank: bool  # Whether a row with one item and no rank is rejected, instead of being read as a list fragment.
    has_ranks: bool  # Whether the input is known to have a rank field.
    is_missing_list_empty: bool = False  # Whether a row with neither `items` nor `item_id` is an empty list.

    @classmethod
    def from_settings(cls, settings: Settings, stream: str) -> Layout:
        """Raises SettingsError if the preset is unknown or the mapping is invalid."""
        is_list_stream = stream == RECOMMENDATIONS
        preset_name = (settings.list_format if is_list_stream else None) or settings.format
        if preset_name not in load_presets():
            raise SettingsError(
                f"{preset_name!r} is not a format: choose from {', '.join(load_presets())}, or map fields"
            )
        labels = tuple(settings.labels) if is_list_stream else ()
        item_labels = tuple(settings.item_labels) if is_list_stream else ()
        all_fields = (*_FIELDS_BY_STREAM[INTERACTIONS], *_FIELDS_BY_STREAM[RECOMMENDATIONS])
        _check_mapped_names("fields", settings.fields, (*all_fields, *settings.labels, *settings.item_labels))
        fields_setting = f"{SETTING_PREFIXES[stream]}_fields"
        stream_mapping = getattr(settings, fields_setting)
        _check_mapped_names(fields_setting, stream_mapping, (*_FIELDS_BY_STREAM[stream], *labels, *item_labels))
        return _build_layout(
            stream,
            preset_name,
            mapping_items=tuple((settings.fields | stream_mapping).items()),
            filter_expressions=tuple(getattr(settings, f"{SETTING_PREFIXES[stream]}_filter")),
            labels=labels,
            item_labels=item_labels,
            stream_maps_item_id="item_id" in stream_mapping,
        )

    @functools.cached_property
    def event_arrays(self) -> tuple[FieldPath, ...]:
        """The paths of the arrays whose elements are separate events, because scalar fields are mapped into them.

        Several arrays of scalars are parallel: an event has one element of each. Raises SettingsError if there are
        several arrays of objects that are not nested in each other.
        """
        scalar_fields = [paths for field, paths in self.fields.items() if field not in ARRAY_FIELDS]
        if self.stream == RECOMMENDATIONS and self.needs_rank and "rank" not in self.user_mapped:
            scalar_fields.remove(self.fields["item_id"])  # The `fields` setting maps it only for interactions.
        scalar_fields += self.labels.values()
        scalar_fields += [condition.paths for condition in self.conditions if condition.values is not None]
        sources_by_field = [[source for path in paths for source in list_source_paths(path)] for paths in scalar_fields]
        _check_object_arrays_are_nested(self.stream, sources_by_field)
        sources = itertools.chain.from_iterable(sources_by_field)
        array_paths = (path[: index + 1] for path in sources for index, step in enumerate(path) if step is ALL_ELEMENTS)
        return tuple(dict.fromkeys(array_paths))

    @property
    def infers_ranks(self) -> bool:
        """Whether neither the user nor the preset maps `ranks`."""
        return (VALUE_ROOT, "ranks") in self.fields.get("ranks", ()) and "ranks" not in self.user_mapped

    @functools.cached_property
    def candidate_rank_paths(self) -> tuple[FieldPath, ...]:
        """The paths at which unmapped ranks are looked for: in each item's object, or in an array next to the items."""
        candidates: list[FieldPath] = []
        for item_path in self.fields["items"] if self.infers_ranks else ():
            if item_path[0] != VALUE_ROOT:
                continue
            if ALL_ELEMENTS in item_path[:-1] and isinstance(item_path[-1], str):
                item_objects = (item_path[:-1], get_array_prefix(item_path))
                candidates += [(*item_object, name) for item_object in item_objects for name in _ITEM_RANK_NAMES]
            items_array = get_array_prefix(item_path)[:-1] or item_path
            if enclosing_object := items_array[:-1]:
                candidates += [(*enclosing_object, name) for name in _RANK_ARRAY_NAMES]
        return tuple(path for path in dict.fromkeys(candidates) if path not in self.fields["ranks"])

    @functools.cached_property
    def paths(self) -> list[FieldPath]:
        """Every path that decoding may read."""
        return [*self.mapped_paths, *self.candidate_rank_paths]

    @functools.cached_property
    def mapped_paths(self) -> list[FieldPath]:
        """The source paths of all fields, labels and conditions."""
        path_groups = (
            *self.fields.values(),
            *self.labels.values(),
            *self.item_labels.values(),
            *(condition.paths for condition in self.conditions),
        )
        return [source for paths in path_groups for path in paths for source in list_source_paths(path)]

    @functools.cached_property
    def without_version(self) -> Layout:
        """This layout without the field `version`, which must not affect whether input is valid. A label remains."""
        return replace(self, fields={field: paths for field, paths in self.fields.items() if field != VERSION})

    def __hash__(self) -> int:
        return hash((self.stream, *self.fields.values()))

    def format_field_paths(self, field: str) -> str:
        """Returns the paths of `field` in mapping syntax. Omits the default path, its name, if there are others."""
        paths = self.fields[field]
        non_default_paths = [path for path in paths if path != (VALUE_ROOT, field)]
        return format_paths(*(non_default_paths or paths))

    def describe_field(self, field: str) -> str:
        """Returns `field` for an error message, followed by its paths if those differ from its name."""
        location = self.format_field_paths(field)
        return field if location == field else f"{field} (at {location})"


@functools.lru_cache(64)
def _build_layout(
    stream: str,
    preset_name: str,
    mapping_items: tuple[tuple[str, str], ...],
    filter_expressions: tuple[str, ...],
    labels: tuple[str, ...],
    item_labels: tuple[str, ...],
    stream_maps_item_id: bool,
) -> Layout:
    """Takes the user's settings in hashable form. The result is cached, because each Python API call needs one."""
    preset = load_presets()[preset_name]
    fields_setting = f"{SETTING_PREFIXES[stream]}_fields"
    filter_setting = f"{SETTING_PREFIXES[stream]}_filter"
    user_mapping = dict(mapping_items)
    mapping = preset.fields | getattr(preset, fields_setting) | user_mapping
    try:
        paths = {name: parse_paths(expression) for name, expression in mapping.items()}
        conditions = tuple(map(Condition.parse, filter_expressions or getattr(preset, filter_setting)))
    except ValueError as error:
        raise SettingsError(f"in fields, {fields_setting} or {filter_setting}, {error}") from None
    is_missing_list_empty = _EMPTY_LIST_PATH in paths.get("items", ())[1:]
    if is_missing_list_empty:
        paths["items"] = tuple(path for path in paths["items"] if path != _EMPTY_LIST_PATH)
    # By default an item label is a member of the item's object, or else of the message.
    label_parents = [get_array_prefix(path) for path in paths.get("items", ()) if ALL_ELEMENTS in path[:-1]] + [
        (VALUE_ROOT,)
    ]
    # An item label that is named `version` has a value for each item, so it is not the list's version.
    field_names = [field for field in _FIELDS_BY_STREAM[stream] if field != VERSION or field not in item_labels]
    layout = Layout(
        stream,
        fields={field: paths.get(field, ((VALUE_ROOT, field),)) for field in field_names},
        labels={label: paths.get(label, ((VALUE_ROOT, label),)) for label in labels},
        item_labels={
            label: paths.get(label, tuple((*parent, label) for parent in label_parents)) for label in item_labels
        },
        conditions=conditions,
        user_mapped=frozenset(user_mapping) & {*field_names, *labels},
        needs_rank=not stream_maps_item_id and paths.get("rank") != (),
        has_ranks="rank" in user_mapping and bool(paths["rank"]),
        is_missing_list_empty=is_missing_list_empty,
    )
    _ = layout.event_arrays  # Raises now if the mapping is invalid.
    return layout


def collect_member_names(layouts: Iterable[Layout], root: str = VALUE_ROOT) -> list[str]:
    """Returns every member name in those paths of `layouts` that start at `root`."""
    paths = [path for layout in layouts for path in layout.paths if path[0] == root]
    return [step for path in paths for step in path[1:] if isinstance(step, str)]


def _check_mapped_names(setting: str, mapping: dict[str, str], valid_names: tuple[str, ...]) -> None:
    for name in mapping.keys() - set(valid_names):
        choices = ", ".join(dict.fromkeys(valid_names))
        raise SettingsError(f"{setting} maps {name!r}, which is not a field or a label: choose from {choices}")


def _check_object_arrays_are_nested(stream: str, sources_by_field: list[list[FieldPath]]) -> None:
    """Raises SettingsError if two fields are mapped into arrays of objects, and neither array contains the other."""
    arrays_by_field = [
        {get_array_prefix(path) for path in sources if ALL_ELEMENTS in path[:-1] and path[-1] is not ALL_ELEMENTS}
        for sources in sources_by_field
    ]
    for first_arrays, second_arrays in itertools.combinations(filter(None, arrays_by_field), 2):
        array_pairs = itertools.product(first_arrays, second_arrays)
        if not any(first[: len(second)] == second[: len(first)] for first, second in array_pairs):
            raise SettingsError(
                f"{SETTING_PREFIXES[stream]} fields are mapped into both {format_paths(*first_arrays)} "
                f"and {format_paths(*second_arrays)}: "
                "only one array of objects can contain the events; select an element of the other with [0] or "
                "[key=value]"
            )
