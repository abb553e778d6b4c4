"""If a program is installed but broken, its tests are skipped. In CI, a skipped test fails the run."""

import os
import subprocess
import sys

import pytest

from tests.kafka_broker import check_broker_prerequisites
from tests.tools import ROOT, find_compose_command, find_program


@pytest.fixture
def install_program(tmp_path, monkeypatch):
    """A function that adds a script to an otherwise empty PATH, and returns its path. The cache is empty too."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def install_program(name, script, interpreter="/bin/sh"):
        (tmp_path / name).write_text(f"#!{interpreter}\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return install_program


def test_the_first_program_that_works_is_used(install_program):
    install_program("chromium", "echo a library is missing >&2; exit 127")
    install_program("browser", "", interpreter="/absent")
    with pytest.raises(pytest.skip.Exception, match=r"library is missing; browser does not run.*other is not install"):
        find_program("chromium", "browser", "other")
    working_path = install_program("other", "echo 1.0")
    assert find_program("chromium", "browser", "other") == working_path


def test_compose_needs_version_2_as_a_plugin_or_as_a_program(install_program):
    install_program("docker", "echo unknown command >&2; exit 1")
    install_program("docker-compose", "echo docker-compose version 1.29.2, build unknown")
    with pytest.raises(pytest.skip.Exception, match=r"unknown command; Compose 2 or later is needed.*1\.29"):
        find_compose_command()
    working_path = install_program("docker-compose", "echo Docker Compose version dev")
    assert find_compose_command() == [working_path]


def test_kafka_needs_a_recent_java_and_a_maven_that_can_download(install_program):
    install_program("java", "echo 'openjdk version \"11.0.2\"' >&2")
    assert "Java 17 or later" in check_broker_prerequisites()
    install_program("java", "echo 'openjdk version \"21.0.2\"' >&2")
    assert "mvn is not installed" in check_broker_prerequisites()
    install_program("mvn", '[ "$1" = --version ] || { echo no network; exit 1; }')
    assert "no network" in check_broker_prerequisites()


@pytest.mark.slow
def test_a_skip_fails_the_run_in_ci(install_program):
    install_program("docker", "echo unknown command >&2; exit 1")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/deploy/test_files.py", "-k", "compose"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"CI": "true"})
    assert process.returncode == 1
    assert "nothing may skip in CI" in process.stdout
    assert "unknown command" in process.stdout
