"""`streamer run`."""

import click

from streamer.commands.options import CommandWithSettings
from streamer.settings import SETTING_GROUPS, Settings


@click.command(
    cls=CommandWithSettings,
    used_settings=SETTING_GROUPS,
    unused_settings=["columns"],
    common_settings=[
        *("brokers", "interactions_topic", "recommendations_topic", "format", "fields", "labels"),
        *("history", "start_from", "state_dir", "listen"),
    ],
)
def run(settings: Settings) -> None:
    """Score lists from Kafka, and serve /metrics and a status page."""
    from streamer.worker.app import run_worker

    run_worker(settings)
