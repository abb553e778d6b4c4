"""Runs the commands of docs/shipping.md, and checks what the guide says about their output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

pytestmark = pytest.mark.slow


GUIDE = (Path(__file__).parents[1] / "docs" / "shipping.md").read_text(encoding="utf-8")


def run_script(script, directory):
    """Returns the words of each output line. A script must exit with 1 if it has the comment `# fails`, else with 0."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(["sh", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == (1 if "# fails" in script else 0), process.stderr
    return [line.split() for line in process.stdout.splitlines()]


def test_command_output_matches_the_guide(tmp_path):
    scripts = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
    _, requirement_output, by_activity_output, _ = [run_script(script, tmp_path) for script in scripts]

    for quoted_line in re.search(r"```text\n(.*?)```", GUIDE, re.DOTALL)[1].splitlines():
        assert quoted_line.split() in requirement_output
    assert (tmp_path / "report.html").exists()

    # A row of the comparison table reads: model, activity level, metric, change, low, "to", high, verdict.
    comparison_rows = [row for row in by_activity_output if row[:1] == ["explorer"] and "to" in row]
    verdicts = {(level, metric): verdict for _, level, metric, *_, verdict in comparison_rows}
    assert verdicts["regular", "serendipity"] == "higher"
    hit_rate_changes = [
        (float(change), level) for _, level, metric, change, *_ in comparison_rows if metric == "hit_rate"
    ]
    _, worst_level = min(hit_rate_changes)
    assert worst_level == "new"

    item_columns = pyarrow.parquet.read_schema(tmp_path / "items.parquet").names
    assert {"rank", "item_id", "novelty", "relevant"} <= set(item_columns)
