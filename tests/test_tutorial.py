"""Runs the `sh` blocks of docs/tutorial.md, and checks the output and the Prometheus configuration that it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools import ROOT, find_program

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")

pytestmark = pytest.mark.slow


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def test_the_replay_prints_the_alert_that_the_tutorial_shows(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "".join(find_code_blocks("sh"))
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment, text=True)
    [expected_alert] = find_code_blocks("text")
    assert expected_alert in output
    assert (tmp_path / "report.html").exists()


def test_the_prometheus_configuration_is_valid_and_loads_the_rules(tmp_path):
    [configuration] = find_code_blocks("yaml")
    (tmp_path / "prometheus.yml").write_text(configuration)
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    command = [find_program("promtool"), "check", "config", "prometheus.yml"]
    assert "1 rule files found" in subprocess.check_output(command, cwd=tmp_path, text=True)
