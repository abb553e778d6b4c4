"""`streamer accept`."""

import os

import click

from streamer.errors import ServiceError

_TIMEOUT_SECONDS = 60  # longer than the worker takes to apply and save a change, or to give up
_MAX_ERROR_BYTES = 300


@click.command()
@click.argument("labels", nargs=-1, metavar="[LABEL=VALUE]...")
@click.option("--metric", help="Accept the change only in this metric, or in population.  [default: all]")
@click.option("--all", "all_segments", is_flag=True, help="Accept the change in every segment.")
@click.option("--undo", is_flag=True, help="Revert the latest acceptance, and restore the previous baseline.")
@click.option(
    "--worker",
    default="127.0.0.1:6066",
    envvar="STREAMER_LISTEN",
    show_default=True,
    metavar="ADDRESS",
    help="The worker's host:port or URL.",
)
@click.option(
    "--token-file",
    envvar="STREAMER_ACCEPT_TOKEN_FILE",
    metavar="FILE",
    help="A file that holds the worker's token, if that is not in STREAMER_ACCEPT_TOKEN.",
)
def accept(
    labels: tuple[str, ...], metric: str | None, all_segments: bool, undo: bool, worker: str, token_file: str | None
) -> None:
    """Tell a running worker to treat a change as normal.

    This ends the drift alert of the segments that you name. For example: streamer accept model=als surface=home
    """
    if invalid_labels := [label for label in labels if "=" not in label]:
        raise click.UsageError(f"{invalid_labels[0]!r} is not LABEL=VALUE, such as model=als")
    if bool(labels) == all_segments and metric != "population":
        raise click.UsageError("name the segments, such as model=als, or give --all")
    payload = {"labels": dict(label.split("=", 1) for label in labels), "metric": metric}
    verdict_count, still_firing = _post_acceptance(worker, payload, undo, token_file)
    action = "Undid the latest acceptance" if undo else "Accepted the present level as normal"
    click.echo("\n".join([f"{action} for {verdict_count} verdict{'' if verdict_count == 1 else 's'}.", *still_firing]))


def _post_acceptance(worker: str, payload: object, undo: bool, token_file: str | None) -> tuple[int, list[str]]:
    """Returns the number of verdicts that were changed, and a sentence for each incident that could not be ended."""
    import json
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    from streamer.web.permission import TOKEN_HEADER, read_token

    token = read_token(os.environ.get("STREAMER_ACCEPT_TOKEN") or None, token_file)
    base_url = worker if worker.startswith(("http://", "https://")) else f"http://{worker}"
    try:
        url = f"{base_url.rstrip('/')}/api/{'undo' if undo else 'accept'}"
        request = Request(url, json.dumps(payload).encode(), {"Content-Type": "application/json"})
        if token:
            request.add_unredirected_header(TOKEN_HEADER, token)
        with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            result = json.load(response)
        return int(result["undone" if undo else "accepted"]), result.get("still_firing", [])
    except HTTPError as error:
        raise ServiceError(f"{worker} refused: {error.read(_MAX_ERROR_BYTES).decode(errors='replace')}") from None
    except (OSError, HTTPException, ValueError, KeyError) as error:
        cause = getattr(error, "reason", error)
        raise ServiceError(f"no worker answers at {worker} ({cause}): give its address with --worker") from None
