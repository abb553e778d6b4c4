"""`streamer demo`."""

import click

from streamer.commands.options import CommandWithSettings
from streamer.settings import Settings
from streamer.settings.analysis import AnalysisSettings
from streamer.settings.drift import DriftSettings
from streamer.settings.scoring import ScoringSettings, WatermarkSettings

_DEFAULTS = {"lateness": "2s", "feedback_window": "1m", "feedback_grace": "5s", "control": "trending"}


@click.command(
    cls=CommandWithSettings,
    used_settings=[ScoringSettings, WatermarkSettings, DriftSettings, AnalysisSettings, "listen"],
    unused_settings=["labels", "catalogue_topic"],
    defaults=_DEFAULTS,
)
@click.option(
    "--seed", type=click.IntRange(0), default=1, show_default=True, help="The random seed of the simulated traffic."
)
def demo(settings: Settings, seed: int) -> None:
    """Watch a simulated shop in which one model fails. It needs no Kafka.

    The demo has its own broker and state directory, so it ignores the settings for Kafka, formats and labels.
    """
    from streamer.demo.app import run_demo

    run_demo(settings, seed, _DEFAULTS)
