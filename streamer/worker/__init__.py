"""`streamer run`: Kafka in, /metrics out."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from streamer.engine.timeline import Timeline
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots.directory import SnapshotDirectory
from streamer.web.permission import Permission, read_token
from streamer.web.server import serve
from streamer.worker.app import run_worker
from streamer.worker.status import Status

log = logging.getLogger(__name__)


class _Interrupted(BaseException):
    pass


def run(
    settings: Settings,
    *,
    prepare: Callable[[Runner, Timeline], None] | None = None,
    on_listening: Callable[[str], None] | None = None,
) -> None:
    """Runs on the main thread until SIGTERM or SIGINT. `prepare` may fill a lone worker's state before it reads."""
    status = Status(Timeline(settings.windows))
    permission = Permission(settings.listen, read_token(settings.accept_token, settings.accept_token_file))
    with (
        suppress(_Interrupted),
        _stopping_on_signals(status),
        SnapshotDirectory(settings.state_dir) as folder,
        serve(settings.listen, status, permission) as address,
    ):
        if on_listening:
            on_listening(address)
        else:
            log.info("serving http://%s/", address)
        if permission.accepting == "off":
            log.warning("no change can be accepted as normal: set STREAMER_ACCEPT_TOKEN or accept_token_file")
        run_worker(settings, folder, status, prepare)


@contextmanager
def _stopping_on_signals(status: Status) -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        is_first, status.is_stopping = not status.is_stopping, True
        if is_first and not status.has_work_to_save:  # Do not wait for compiling or restoring to end.
            raise _Interrupted

    previous = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
