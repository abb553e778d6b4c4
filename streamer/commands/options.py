"""Turns the settings into a command's flags, and lists in its help only the settings that the command uses."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from streamer.messages import format_flag
from streamer.settings import (
    SETTING_DECLARATIONS,
    SETTING_GROUPS,
    Settings,
    get_setting_names,
    get_variable_name,
    load_overrides,
)
from streamer.settings.values import Parser

FILES_HELP = "Give a file, a directory or a quoted glob of CSV, TSV, Parquet, JSON or JSON Lines. May be repeated."
_CONFIG_HELP = "A TOML file of settings. A STREAMER_<NAME> variable overrides the file, and a flag overrides both."
_VALUE_TYPES_HELP = (
    "A DURATION has a unit (500ms, 90s, 10m, 1h, 30d, 2w), and so has a SIZE (800MB, 4GiB). "
    "A TIME is ISO 8601 or an epoch number."
)
_MAX_FLAG_COLUMN_WIDTH = 42


class ParserType(click.ParamType):
    """Lets a command's own option use a setting's parser."""

    def __init__(self, parser: Parser[Any]) -> None:
        self.name = parser.value_type
        self._parser = parser

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parser(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class CommandWithSettings(click.Command):
    """A command that takes `--config` and a flag for every setting. Its callback gets them as one `settings` argument.

    The help lists the command's own options, then `common_settings`, and then `used_settings` by group. That holds
    groups and names of single settings, and `unused_settings` holds names to omit from those groups. Flags that are
    not listed are still accepted, so that one set of flags suits all commands. `defaults` overrides default values
    for this command, with raw values.

    A secret has no flag, and neither has a setting with the same name as one of the command's own options.
    """

    def __init__(
        self,
        *,
        used_settings: Collection[type | str],
        unused_settings: Collection[str] = (),
        common_settings: Sequence[str] = (),
        defaults: Mapping[str, str] | None = None,
        **command_arguments: Any,
    ) -> None:
        super().__init__(**command_arguments)
        self._common_settings = common_settings
        self._defaults = defaults or {}
        option_names = {option.name for option in self.params}
        used_names = {
            name
            for entry in used_settings
            for name in ([entry] if isinstance(entry, str) else get_setting_names(entry))
        }
        self.listed_settings = used_names - set(unused_settings) - option_names
        self._settings_with_flags = [
            name
            for name, declaration in SETTING_DECLARATIONS.items()
            if not declaration["secret"] and name not in option_names
        ]
        self.params += [
            click.Option(["--config"], type=Path, metavar="FILE", envvar="STREAMER_CONFIG", help=_CONFIG_HELP),
            *(
                click.Option([format_flag(name), name], hidden=True, multiple=True)
                for name in self._settings_with_flags
            ),
        ]

    def invoke(self, ctx: click.Context) -> Any:
        flags = {name: _merge_repeated_flag(name, ctx.params.pop(name)) for name in self._settings_with_flags}
        overrides = load_overrides(ctx.params.pop("config"), os.environ, flags)
        ctx.params["settings"] = Settings(**vars(Settings.parse(**self._defaults)) | overrides)
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        other_settings = self.listed_settings.difference(self._common_settings)
        sections = {"Common settings": self._common_settings} | {
            heading: [name for name in get_setting_names(group) if name in other_settings]
            for group, heading in SETTING_GROUPS.items()
        }
        for heading, names in sections.items():
            if names:
                with formatter.section(heading):
                    formatter.write_dl([self._format_help_row(name) for name in names], _MAX_FLAG_COLUMN_WIDTH)
        formatter.write_paragraph()
        formatter.write_text(_VALUE_TYPES_HELP)

    def _format_help_row(self, name: str) -> tuple[str, str]:
        declaration = SETTING_DECLARATIONS[name]
        if declaration["secret"]:
            return get_variable_name(name), f"{declaration['description']} It has no flag: set this variable."
        default = self._defaults.get(name, declaration["default"]) or "none"
        value_type = declaration["parse"].value_type
        return f"{format_flag(name)} {value_type}", f"{declaration['description']}  [default: {default}]"


def _merge_repeated_flag(name: str, values: tuple[str, ...]) -> str | None:
    """Returns the last value. Field mappings accumulate instead, so a suggested one can be appended to a command."""
    if not values:
        return None
    return ",".join(values) if name.endswith("fields") else values[-1]
