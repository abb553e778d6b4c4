"""Finds and runs the external programs that tests need. If a program is missing or broken, its tests are skipped."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_PROBE_TIMEOUT_SECONDS = 60
_MAX_QUOTED_CHARACTERS = 200
_DEFAULT_REQUIREMENT = "a version that works"


def find_unusable_reason(*command, output_pattern="", requirement=_DEFAULT_REQUIREMENT):
    """Returns None if `command` succeeds and its output matches `output_pattern`, and otherwise the reason.

    `requirement` describes, for that reason, the version that the pattern accepts.
    """
    if not shutil.which(command[0]):
        return f"{command[0]} is not installed"
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{command[0]} does not run: {error}"
    output = " ".join((process.stdout + process.stderr).split())
    excerpt = output[:_MAX_QUOTED_CHARACTERS]
    if process.returncode:
        return f"`{' '.join(command)}` fails with status {process.returncode}: {excerpt}"
    return None if re.search(output_pattern, output) else f"{requirement} is needed, but found: {excerpt}"


def find_program(*names):
    """Returns the path of the first of these programs that works, or skips the test."""
    return _find_usable_command([[name] for name in names], "--version")[0]


def find_compose_command():
    """Returns the command for Docker Compose, or skips the test. Docker may be installed without Compose."""
    commands = [["docker", "compose"], ["docker-compose"]]
    # Version 1 prints its name as "docker-compose". The version number is unreliable, because some builds print "dev".
    return _find_usable_command(commands, "version", "Docker Compose version", "Compose 2 or later")


def _find_usable_command(commands, version_argument, output_pattern="", requirement=_DEFAULT_REQUIREMENT):
    """Returns the first of `commands` that works, with the full path of its program, or skips the test."""
    reasons = []
    for name, *arguments in commands:
        reason = find_unusable_reason(
            name, *arguments, version_argument, output_pattern=output_pattern, requirement=requirement
        )
        if not reason:
            return [shutil.which(name), *arguments]
        reasons.append(reason)
    return pytest.skip("; ".join(reasons))


def run_program(*command, stdin=None):
    """Runs `command` in the repository's root, asserts that it succeeds, and returns its standard output."""
    process = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
