"""`streamer replay`."""

from pathlib import Path

import click

from streamer.commands.options import FILES_HELP, CommandWithSettings
from streamer.messages import format_flag
from streamer.settings import Settings
from streamer.settings.analysis import AnalysisSettings
from streamer.settings.drift import DriftSettings
from streamer.settings.launch import LaunchSettings
from streamer.settings.reading import FileSettings, ReadingSettings
from streamer.settings.scoring import ScoringSettings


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
    ],
    unused_settings=["catalogue_topic"],
    common_settings=["format", "fields", "labels", "history", "control"],
)
@click.option(
    "--interactions", multiple=True, required=True, metavar="FILE", help=f"The logged interactions. {FILES_HELP}"
)
@click.option("--recommendations", multiple=True, metavar="FILE", help="The served lists, given in the same way.")
@click.option(
    "--scores", type=Path, metavar="FILE", help="Write each list's scores to a .jsonl, .csv or .parquet file."
)
@click.option("--item-scores", type=Path, metavar="FILE", help="Write a row for each listed item, in the same formats.")
@click.option("--metrics", type=Path, metavar="FILE", help="Write what /metrics would show at the end.")
@click.option("--alerts", type=Path, metavar="FILE", help="Write a JSON line each time drift starts or ends.")
@click.option("--report", type=Path, metavar="FILE", help="Write a report as one HTML file.")
@click.option(
    "--require",
    multiple=True,
    metavar="BOUND",
    help="Fail unless each variant's change from the control satisfies it, as in 'novelty>=-5%'. May be repeated.",
)
def replay(
    settings: Settings,
    interactions: tuple[str, ...],
    recommendations: tuple[str, ...],
    require: tuple[str, ...],
    **outputs: Path | None,
) -> None:
    """Score log files exactly as `run` would. The events may be in any order."""
    from streamer.offline.replay import replay_log
    from streamer.runtime.warmup import tune_interpreter

    tune_interpreter()
    replay_log(
        settings, interactions, recommendations, {format_flag(name): path for name, path in outputs.items()}, require
    )
