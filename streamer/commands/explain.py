"""`streamer explain`."""

import click

from streamer.commands.options import CommandWithSettings
from streamer.settings import Settings
from streamer.settings.analysis import AnalysisSettings
from streamer.settings.scoring import ScoringSettings


@click.command(
    cls=CommandWithSettings,
    used_settings=["state_dir", ScoringSettings, AnalysisSettings],
    unused_settings=[
        "catalogue_topic",
        "control",
        "variant_label",
        "windows",
        "max_segments",
        "feedback_window",
        "feedback_grace",
    ],
)
@click.option("--user", "--user-id", "user", metavar="ID", help="The user. Without one, the list is for a new visitor.")
@click.option("--items", metavar="ID,ID", help="The list's items, with commas between them.")
@click.option(
    "--label", "label_values", multiple=True, metavar="NAME=VALUE", help="A label of the list. May be repeated."
)
@click.option("--json", "as_json", is_flag=True, help="Print every value as JSON, instead of a table.")
@click.argument("more_items", nargs=-1, metavar="[ITEM]...")
def explain(
    settings: Settings,
    user: str | None,
    items: str | None,
    label_values: tuple[str, ...],
    as_json: bool,
    more_items: tuple[str, ...],
) -> None:
    """Show what a list would score for a user, item by item, from a worker's saved state.

    It only reads the latest snapshot, so the worker may be running. Give it the worker's settings.
    """
    from streamer.offline.explain import explain_from_snapshot

    item_ids = [*filter(None, map(str.strip, (items or "").split(","))), *more_items]
    if not item_ids:
        raise click.UsageError("name the list's items, as in --items a,b,c")
    labels = dict(assignment.partition("=")[::2] for assignment in label_values)
    explain_from_snapshot(settings, user, item_ids, labels, as_json)
