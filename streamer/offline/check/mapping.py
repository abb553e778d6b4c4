"""Searches for the settings under which most of a sample can be read, and saves them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from streamer.errors import OutputError, StreamerError
from streamer.formats.inference.column_names import fit_to_keys
from streamer.formats.mapping.layout import SETTING_PREFIXES, Layout, load_presets
from streamer.formats.mapping.paths import VALUE_ROOT, format_paths
from streamer.formats.values import raw
from streamer.messages import Suggestion
from streamer.offline.check.sample import Sample
from streamer.settings import SETTING_DECLARATIONS, Settings, get_setting_names
from streamer.settings.reading import FileSettings, ReadingSettings

type Sampler = Callable[[Settings, int], Sample]  # Reads a sample of the given size under the given settings.

_TRIAL_SAMPLE_SIZE = 5000
_MAX_SUGGESTION_COUNT = 4
_SAVED_SETTINGS = (
    *get_setting_names(ReadingSettings),
    *get_setting_names(FileSettings),
    "labels",
    "interactions_topic",
    "recommendations_topic",
)


class _Trial(NamedTuple):
    score: tuple[int, int]  # The count of streams with an accepted event, then the count of accepted events.
    sample: Sample | None  # None if reading raised an error.


def apply_suggestion(settings: Settings, suggestion: Suggestion) -> Settings:
    """Returns the settings with the suggested value. A field mapping is merged into the existing one."""
    value = SETTING_DECLARATIONS[suggestion.setting]["parse"](suggestion.value)
    if isinstance(value, dict):
        value = getattr(settings, suggestion.setting) | value
    return replace(settings, **{suggestion.setting: value})


def search_suggestions(sampler: Sampler, settings: Settings) -> list[Suggestion]:
    """Returns suggestions that, applied in order, each make more of the sample readable.

    The search is greedy. Its candidates are the presets, the suggestions of rejected rows, and field name aliases.
    """
    suggestions: list[Suggestion] = []
    trial = _run_trial(sampler, settings)
    while len(suggestions) < _MAX_SUGGESTION_COUNT and not (trial.sample and _is_mostly_accepted(trial.sample)):
        candidates = [Suggestion("format", name) for name in load_presets() if name != settings.format]
        if trial.sample:
            candidates += _find_candidates(trial.sample, settings)
        trials = {candidate: _run_trial(sampler, apply_suggestion(settings, candidate)) for candidate in candidates}
        best_candidate = max(trials, key=lambda candidate: trials[candidate].score)
        if trials[best_candidate].score <= trial.score:
            break
        trial = trials[best_candidate]
        settings = apply_suggestion(settings, best_candidate)
        suggestions.append(best_candidate)
    return suggestions


def _is_mostly_accepted(sample: Sample) -> bool:
    return all(sample.stats[stream].accepted_count > sample.stats[stream].rejected_count for stream in sample.streams)


def _run_trial(sampler: Sampler, settings: Settings) -> _Trial:
    try:
        sample = sampler(settings, _TRIAL_SAMPLE_SIZE)
    except StreamerError:
        return _Trial((0, 0), None)
    accepted_counts = [stats.accepted_count for stats in sample.stats.values()]
    return _Trial((sum(map(bool, accepted_counts)), sum(accepted_counts)), sample)


def _find_candidates(sample: Sample, settings: Settings) -> Iterator[Suggestion]:
    for stream, stats in sample.stats.items():
        for cause in stats.rejection_causes.values():
            if len(cause.example.suggestions) == 1:  # Only the user can choose among several.
                yield from cause.example.suggestions
        # The file reader has already tried the aliases. The worker's decoder never does.
        if sample.is_from_kafka and (mapping := _map_aliases(sample, stream, settings)):
            yield Suggestion(f"{SETTING_PREFIXES[stream]}_fields", mapping)


def _map_aliases(sample: Sample, stream: str, settings: Settings) -> str:
    """Returns a mapping such as "user_id=userId" for the fields that the messages have under an alias, or ""."""
    columns = [rows[stream].read_column([(VALUE_ROOT,)]) for _, rows in sample.parsed if stream in rows]
    keys = {key for column in columns for row in raw.to_list(column or []) if isinstance(row, dict) for key in row}
    layout = Layout.from_settings(settings, stream)
    fitted_layout = fit_to_keys(layout, sorted(keys))
    configured_paths = layout.fields | layout.labels
    return ",".join(
        f"{name}={format_paths(*(path for path in paths if path != (VALUE_ROOT, name)))}"
        for name, paths in (fitted_layout.fields | fitted_layout.labels).items()
        if paths != configured_paths[name]
    )


def add_inferred_mappings(sample: Sample, settings: Settings) -> Settings:
    """Returns settings that state what the file reader has inferred, so that the worker reads the same fields."""
    for stream in sample.streams:
        used_paths: dict[str, dict[Any, None]] = {}  # An ordered set of paths for each field.
        for reader, rows in sample.parsed:
            if not len(rows.get(stream, ())):
                continue
            for name, paths in (reader.layouts[stream].fields | reader.layouts[stream].labels).items():
                used_paths.setdefault(name, {}).update(
                    {path: None for path in paths if rows[stream].compute_presence_mask([path]).any()}
                )
        layout = Layout.from_settings(settings, stream)
        configured_paths = layout.fields | layout.labels
        mapping = {
            name: format_paths(*paths)
            for name, paths in used_paths.items()
            if paths.keys() - set(configured_paths[name])
        }
        setting = f"{SETTING_PREFIXES[stream]}_fields"
        settings = replace(settings, **{setting: getattr(settings, setting) | mapping})
    return replace(settings, time_format=sample.time_format or settings.time_format)


def save_settings(settings: Settings, path: Path) -> None:
    """Writes the input settings that are not at their defaults as TOML. The rest of an existing file is kept."""
    try:
        document = tomlkit.parse(path.read_text(encoding="utf-8-sig") if path.exists() else "")
        defaults = Settings()
        for name in _SAVED_SETTINGS:
            value = getattr(settings, name)
            if value == getattr(defaults, name):
                continue
            if name not in document or SETTING_DECLARATIONS[name]["parse"](document.unwrap()[name]) != value:
                document[name] = _convert_to_toml(value)
        path.write_text(tomlkit.dumps(document), encoding="utf-8")
    except (OSError, ValueError) as error:
        raise OutputError(f"cannot write the settings to {path}: {getattr(error, 'strerror', error)}") from None


def _convert_to_toml(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return value if isinstance(value, dict | float) else str(value or "")
