"""`streamer check`."""

from pathlib import Path

import click

from streamer.commands.options import FILES_HELP, CommandWithSettings
from streamer.settings import Settings
from streamer.settings.reading import FileSettings, ReadingSettings, RegistrySettings
from streamer.settings.service import KafkaSettings, SecuritySettings


@click.command(
    cls=CommandWithSettings,
    used_settings=[
        *(KafkaSettings, SecuritySettings, RegistrySettings, ReadingSettings, FileSettings),
        *("labels", "max_segments", "feedback_window", "feedback_grace", "lateness"),
    ],
    common_settings=["brokers", "interactions_topic", "recommendations_topic", "format", "fields", "labels"],
)
@click.option("--interactions", multiple=True, metavar="FILE", help=f"The logged interactions. {FILES_HELP}")
@click.option("--recommendations", multiple=True, metavar="FILE", help="The served lists, given in the same way.")
@click.option(
    "--sample",
    type=click.IntRange(1),
    default=50_000,
    show_default=True,
    help="About how many messages to read: the latest of each topic, or the first of each stream's files.",
)
@click.option(
    "--write", type=Path, metavar="FILE", help="Save the inferred mapping in this settings file, new or existing."
)
def check(
    settings: Settings, interactions: tuple[str, ...], recommendations: tuple[str, ...], sample: int, write: Path | None
) -> None:
    """Show how the input is read, and which settings to change.

    If you name no files, it reads a sample of the Kafka topics.
    """
    from streamer.offline.check.findings import check_input

    check_input(settings, interactions, recommendations, sample, write)
