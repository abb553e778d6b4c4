"""The `streamer` command."""

import logging
import os
import sys

import click

from streamer.commands import accept, backfill, check, demo, explain, replay, run, simulate
from streamer.errors import StreamerError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="recsys-streamer")
def cli() -> None:
    """Live novelty, serendipity and drift alerts for production recommenders."""


for command in (
    accept.accept,
    backfill.backfill,
    check.check,
    demo.demo,
    explain.explain,
    replay.replay,
    run.run,
    simulate.simulate,
):
    cli.add_command(command)


def main() -> None:
    # Nothing here needs the threads of OpenBLAS, and they use CPU time while they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("streamer").setLevel(logging.INFO)
    try:
        cli(prog_name="streamer")
    except StreamerError as error:
        sys.exit(f"streamer: {error}")
    except MemoryError as error:
        sys.exit(f"streamer: out of memory: {error}. Allow the process more memory, or shorten history.")
