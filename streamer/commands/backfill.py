"""`streamer backfill`."""

import click

from streamer.commands.options import FILES_HELP, CommandWithSettings, ParserType
from streamer.settings import Settings
from streamer.settings.analysis import AnalysisSettings
from streamer.settings.drift import DriftSettings
from streamer.settings.launch import LaunchSettings
from streamer.settings.reading import FileSettings, ReadingSettings
from streamer.settings.scoring import ScoringSettings
from streamer.settings.values import parse_timestamp
from streamer.settings.zones import localize_timestamp


@click.command(
    cls=CommandWithSettings,
    used_settings=[
        ReadingSettings,
        FileSettings,
        ScoringSettings,
        DriftSettings,
        AnalysisSettings,
        LaunchSettings,
        "start_from",
        "state_dir",
    ],
    unused_settings=["catalogue_topic"],
    common_settings=["format", "fields", "labels", "history", "state_dir"],
)
@click.option(
    "--interactions", multiple=True, required=True, metavar="FILE", help=f"The logged interactions. {FILES_HELP}"
)
@click.option(
    "--recommendations",
    multiple=True,
    metavar="FILE",
    help="The served lists. With them, drift detection starts with its baselines.",
)
@click.option(
    "--until",
    type=ParserType(parse_timestamp),
    help="Use only events before this time. `run` reads the rest from Kafka.",
)
@click.option("--replace", is_flag=True, help="Replace any state that is already in state_dir.")
def backfill(
    settings: Settings,
    interactions: tuple[str, ...],
    recommendations: tuple[str, ...],
    until: int | None,
    replace: bool,
) -> None:
    """Build the saved state from exported files.

    Then `run` starts with a history, even if Kafka no longer holds it.
    """
    from streamer.offline.backfill import backfill_state
    from streamer.runtime.warmup import tune_interpreter

    tune_interpreter()
    backfill_state(
        settings, interactions, recommendations, until and localize_timestamp(until, settings.input_timezone), replace
    )
