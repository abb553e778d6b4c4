"""Runs the scripts in peers/, each in its library's environment, and reads the data set that they are given."""

import gzip
import json
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.environments import ensure_environment

_ENVIRONMENT_FACTORIES = {
    "rectools": partial(ensure_environment, "rectools", "rectools==0.19.0"),
    # Recommenders depends on several deep-learning and notebook stacks that its metrics do not use.
    "recommenders": partial(
        ensure_environment, "recommenders", "pandas<3", "scikit-learn", without_dependencies=("recommenders==1.2.1",)
    ),
    "evidently": partial(ensure_environment, "evidently", "evidently==0.7.23", "pandas<3"),
}


def run_peer_script(library: str, *arguments: str) -> Any:
    """Runs `peers/with_<library>.py`, which reads CSV files, and returns the JSON value that it prints."""
    script = Path(__file__).parent / "peers" / f"with_{library}.py"
    interpreter = _ENVIRONMENT_FACTORIES[library]()
    # DO_NOT_TRACK disables Evidently's telemetry.
    environment = os.environ | {"DO_NOT_TRACK": "1", "PYTHONWARNINGS": "ignore"}
    process = subprocess.run([interpreter, script, *arguments], env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(process.stdout)


def read_movietweetings(data_directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the interactions and the recommendation lists, with string ids."""

    def read_stream(stream: str) -> pd.DataFrame:
        path = data_directory / "movietweetings" / f"{stream}.jsonl.gz"
        if not path.exists():
            raise SystemExit(f"{path} does not exist: DATA must be the directory that contains movietweetings/")
        return pd.DataFrame(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))

    return read_stream("interactions"), read_stream("recommendations")


def explode_lists(lists: pd.DataFrame) -> pd.DataFrame:
    """Returns one row per listed item, with its `item_id` and its `rank` from 1."""
    rows = lists.explode("items").rename(columns={"items": "item_id"})
    return rows.assign(rank=rows.groupby(level=0).cumcount() + 1).reset_index(drop=True)
