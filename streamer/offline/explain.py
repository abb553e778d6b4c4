"""`streamer explain`: scores one list against a worker's latest snapshot, item by item."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import orjson

from streamer.errors import InputError, SettingsError, StateError
from streamer.fleet.home import peek_at_fleet
from streamer.formats.frames import DictDecoder
from streamer.model.events import MIN_TIMESTAMP, RECOMMENDATIONS, RecommendationBatch
from streamer.model.explanation import Explanation
from streamer.offline.printer import Printer
from streamer.runtime.compatibility import apply_saved_settings
from streamer.runtime.engines import build_engine
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots.directory import SnapshotDirectory
from streamer.wall_time import format_timestamp


def explain_from_snapshot(
    settings: Settings, user_id: str | None, item_ids: Sequence[str], labels: Mapping[str, str], as_json: bool
) -> None:
    """Prints the scores that the list would have if it were served at the snapshot's watermark.

    The state directory is neither locked nor modified, so its worker may be running.
    """
    directory = SnapshotDirectory(settings.state_dir)
    checkpoint = directory.peek_checkpoint() or peek_at_fleet(directory.path)
    if checkpoint is None:
        raise StateError(f"there is no snapshot in {settings.state_dir}: pass the worker's directory as --state-dir")
    settings = replace(apply_saved_settings(settings, checkpoint.settings), catalogue_topic=None)
    for name in labels.keys() - set(settings.labels):
        raise SettingsError(f"--label names {name}, which is not among labels: {', '.join(settings.labels)}")

    with Runner(build_engine(settings)) as runner:
        runner.restore(checkpoint, min(checkpoint.engine.stores.pair_sample, settings.pair_sample))
        watermark = runner.buffer.watermark
        if watermark == MIN_TIMESTAMP:
            raise StateError(f"the snapshot in {settings.state_dir} was saved before the worker applied any event")
        explanation = runner.explain_list(_decode_list(settings, user_id, item_ids, labels, watermark))

    if as_json:
        sys.stdout.buffer.write(orjson.dumps(explanation, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    else:
        _print_explanation(explanation, watermark)


def _decode_list(
    settings: Settings, user_id: str | None, item_ids: Sequence[str], labels: Mapping[str, str], timestamp: int
) -> RecommendationBatch:
    """Decodes the arguments as a native message. The worker's format and field mapping do not apply."""
    message = {**labels, "user_id": user_id, "items": list(item_ids), "timestamp": timestamp}
    decoder = DictDecoder(Settings(labels=settings.labels), frozenset([RECOMMENDATIONS]))
    decoded = decoder.decode([message], timestamp)
    if decoded.rejections:
        raise InputError(t"the list cannot be read: {decoded.rejections[0].cause}")
    return decoded.lists


def _print_explanation(explanation: Explanation, watermark: int) -> None:
    printer = Printer()
    printer.print_line(
        f"as of {format_timestamp(watermark)}, with {explanation.users:,} users and {explanation.known_items:,} items; "
        f"this user's profile has {len(explanation.profile)} items"
    )
    printer.print_line()
    for line in str(explanation).split("\n"):
        printer.print_line(line)
