"""A command's help lists its own options first, and then only the settings that it uses."""

import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from streamer.cli import cli
from streamer.commands.options import CommandWithSettings
from streamer.messages import format_flag
from streamer.settings import SETTING_DECLARATIONS, SETTING_GROUPS, get_setting_names, get_variable_name

COMMANDS_WITH_SETTINGS = {
    name: command for name, command in cli.commands.items() if isinstance(command, CommandWithSettings)
}


def list_help_entries(name):
    """Returns the flags and variables in the command's help, in their order."""
    result = CliRunner().invoke(cli, [name, "--help"])
    assert result.exit_code == 0
    return re.findall(r"^  (--[\w-]+|STREAMER_\w+)", result.output, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "first", "shown", "hidden"),
    [
        ("replay", "--interactions", "--history --encoding --start-from --control", "--sasl-username --lateness"),
        ("backfill", "--interactions", "--state-dir --fields", "--brokers --listen --schema-registry"),
        ("check", "--interactions", "--brokers --schema-registry --lateness", "--state-dir --history --drift-floor"),
        ("simulate", "--lists-per-minute", "--interactions-topic STREAMER_SASL_PASSWORD", "--format --history"),
        ("demo", "--seed", "--listen --windows", "--brokers --format --labels"),
        ("run", "--config", "--brokers --lateness --catalogue-topic", "--columns --sasl-password"),
    ],
)
def test_command_options_come_first_and_unused_settings_are_left_out(name, first, shown, hidden):
    listed = list_help_entries(name)
    assert listed[0] == first
    assert set(shown.split()) <= set(listed)
    assert not set(hidden.split()) & set(listed)
    assert not set(listed[: listed.index("--config")]) & set(map(format_flag, SETTING_DECLARATIONS))


def test_the_help_of_run_shows_value_types_and_starts_with_the_common_settings():
    help_text = CliRunner().invoke(cli, ["run", "--help"]).output
    value_types = dict(re.findall(r"^  (--[\w-]+) (\S+)", help_text, re.MULTILINE))
    assert list(value_types)[:3] == ["--config", "--brokers", "--interactions-topic"]
    assert "VALUE" not in value_types.values()
    assert value_types["--history"] == "DURATION|all"
    assert value_types["--keep-history"] == "true|false"
    assert value_types["--state-dir"] == "DIRECTORY"


def test_every_setting_is_in_one_group_and_in_some_help():
    assert sorted(name for group in SETTING_GROUPS for name in get_setting_names(group)) == sorted(SETTING_DECLARATIONS)
    listed = {entry for name in COMMANDS_WITH_SETTINGS for entry in list_help_entries(name)}
    assert [name for name in SETTING_DECLARATIONS if not {format_flag(name), get_variable_name(name)} & listed] == []
    assert all(command.listed_settings <= SETTING_DECLARATIONS.keys() for command in COMMANDS_WITH_SETTINGS.values())


@pytest.mark.parametrize("name", COMMANDS_WITH_SETTINGS)
def test_a_flag_that_is_not_listed_still_reaches_the_settings(name, monkeypatch):
    received = {}
    monkeypatch.setattr(COMMANDS_WITH_SETTINGS[name], "callback", received.update)
    flags = [
        f"{format_flag(setting)}={declaration['default']}"
        for setting, declaration in SETTING_DECLARATIONS.items()
        if not declaration["secret"]
    ]
    flags += ["--sasl-username=me", "--columns=a,b", *["--interactions=clicks.csv"] * (name in ("replay", "backfill"))]
    assert CliRunner().invoke(cli, [name, *flags]).exit_code == 0
    assert (received["settings"].sasl_username, received["settings"].columns) == ("me", ("a", "b"))


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "streamer", "replay", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imported
    assert not {"numpy", "numba", "pyarrow", "faust"} & set(imported)
