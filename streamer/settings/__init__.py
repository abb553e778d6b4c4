"""All settings. A flag overrides an environment variable, which overrides the settings file."""

import difflib
import inspect
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from streamer.errors import SettingsError
from streamer.messages import format_flag
from streamer.settings.analysis import AnalysisSettings
from streamer.settings.drift import DriftSettings
from streamer.settings.launch import MAX_SHADOW_OFFSET_MS, LaunchSettings
from streamer.settings.reading import FileSettings, ReadingSettings, RegistrySettings
from streamer.settings.scoring import ScoringSettings, WatermarkSettings
from streamer.settings.service import KafkaSettings, SecuritySettings, ServiceSettings
from streamer.settings.zones import localize_timestamp


@dataclass(frozen=True, kw_only=True)
class Settings(
    AnalysisSettings,
    DriftSettings,
    LaunchSettings,
    ReadingSettings,
    ScoringSettings,
    ServiceSettings,
    WatermarkSettings,
):
    def __post_init__(self) -> None:
        if isinstance(self.start_from, int):
            object.__setattr__(self, "start_from", localize_timestamp(self.start_from, self.input_timezone))

    @property
    def settle_delay_ms(self) -> int:
        """How long a list stays open, in milliseconds. A shadow list's feedback window may start after its time."""
        return self.feedback_window + max(self.feedback_grace, MAX_SHADOW_OFFSET_MS if self.shadow_models else 0)

    @classmethod
    def parse(cls, **raw_values: Any) -> Self:
        """Builds settings from raw values, as a user types them: `Settings.parse(history="7d", top_k=10)`."""
        return cls(**{name: _parse_setting(name, raw_value, name) for name, raw_value in raw_values.items()})


SETTING_DECLARATIONS = {field.name: field.metadata for field in fields(Settings)}
# The heading of each group in `--help`, in display order. A command names the groups that it uses.
SETTING_GROUPS: dict[type, str] = {
    KafkaSettings: "Kafka",
    ServiceSettings: "Worker and state",
    ReadingSettings: "Fields and events",
    FileSettings: "Text files",
    ScoringSettings: "Scoring",
    WatermarkSettings: "Watermark",
    DriftSettings: "Drift",
    AnalysisSettings: "Catalogue and A/B tests",
    LaunchSettings: "Outcomes, item groups and shadow models",
    RegistrySettings: "Schema Registry",
    SecuritySettings: "Kafka security",
}


def get_setting_names(group: type) -> list[str]:
    """Returns the names of the settings that `group` declares, without inherited ones."""
    return list(inspect.get_annotations(group))


def get_variable_name(name: str) -> str:
    return "STREAMER_" + name.upper()


def load_overrides(
    config: Path | None, environment: Mapping[str, str], flags: Mapping[str, str | None]
) -> dict[str, Any]:
    """Returns the parsed value of each setting that is set in the file `config`, in `environment` or in `flags`."""
    file_values = _read_config(config) if config else {}
    sources = {name: (raw_value, f"{name} in {config}") for name, raw_value in file_values.items()}
    for name in SETTING_DECLARATIONS:
        if get_variable_name(name) in environment:
            sources[name] = environment[get_variable_name(name)], get_variable_name(name)
        if flags.get(name) is not None:
            sources[name] = flags[name], format_flag(name)
    return {name: _parse_setting(name, raw_value, origin) for name, (raw_value, origin) in sources.items()}


def _read_config(config: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(config.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read the settings in {config}: {error}") from None


def _parse_setting(name: str, raw_value: Any, origin: str) -> Any:
    """`origin` names the key, variable or flag that `raw_value` came from, for the error message."""
    if name not in SETTING_DECLARATIONS:
        hint = "".join(
            f"; did you mean {match}?" for match in difflib.get_close_matches(name, SETTING_DECLARATIONS, n=1)
        )
        raise SettingsError(f"{origin} is not a setting{hint}")
    try:
        return SETTING_DECLARATIONS[name]["parse"](raw_value)
    except ValueError as error:
        shown_value = "not valid" if SETTING_DECLARATIONS[name]["secret"] else repr(raw_value)
        raise SettingsError(f"{origin} is {shown_value}: {error}") from None
