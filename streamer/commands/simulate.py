"""`streamer simulate`."""

from pathlib import Path

import click

from streamer.commands.options import CommandWithSettings, ParserType
from streamer.settings import Settings
from streamer.settings.service import KafkaSettings, SecuritySettings
from streamer.settings.values import parse_duration


@click.command(cls=CommandWithSettings, used_settings=[KafkaSettings, SecuritySettings, "outage_timeout"])
@click.option(
    "--lists-per-minute",
    type=click.IntRange(1, 1_000_000),
    default=60,
    show_default=True,
    help="The average number of lists to write each minute.",
)
@click.option(
    "--backlog",
    type=ParserType(parse_duration),
    default="0",
    help="First write traffic for this much past time, such as 2d.",
)
@click.option(
    "--incident-after",
    type=ParserType(parse_duration),
    help="After this long, one model starts to serve only bestsellers.",
)
@click.option(
    "--incident-for",
    type=ParserType(parse_duration),
    default="30m",
    show_default=True,
    help="How long that incident lasts.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=1, show_default=True, help="The random seed of the simulated traffic."
)
@click.option("--mix", is_flag=True, help="Write to the topics even if they hold real messages.")
@click.option(
    "--folder",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the backlog to two files in this directory instead of to Kafka, and stop.",
)
def simulate(
    settings: Settings,
    lists_per_minute: int,
    backlog: int,
    incident_after: int | None,
    incident_for: int,
    seed: int,
    mix: bool,
    output_directory: Path | None,
) -> None:
    """Write a simulated shop's traffic to Kafka until you stop it. Missing topics are created."""
    from streamer.demo import log_files, simulation
    from streamer.simulator import TrafficProfile

    incident = None if incident_after is None else (incident_after, incident_for)
    shape = TrafficProfile(lists_per_minute=lists_per_minute)
    if output_directory is None:
        simulation.simulate(settings, seed, shape, backlog, incident, mix)
    elif not backlog:
        raise click.UsageError("say how much traffic to write to the directory, as in --backlog 1d")
    else:
        paths = log_files.write_log(output_directory, seed, shape, backlog, incident)
        click.echo(f"wrote {' and '.join(map(str, paths))}")
