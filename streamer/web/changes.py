"""Passes an acceptance or an undo to the worker, so that the response tells the truth about the saved state.

- A change is confirmed only once a snapshot has it, so it survives a crash.
- A change whose request has timed out or was abandoned while it was queued is never applied.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from aiohttp import web

from streamer.engine.engine import Engine

QUEUE_TIMEOUT_SECONDS = 20
SAVE_TIMEOUT_SECONDS = 30
_DISCONNECT_DELAY_SECONDS = 0.05


class ChangeRequest:
    def __init__(self, function: Callable[[Engine], int]) -> None:
        """`function` changes the engine, and returns the number of changed verdicts."""
        self.function = function
        self.applied: Future[int] = Future()  # Cancelling it succeeds only if `function` has not started.
        self.saved: Future[bool] = Future()  # whether the next snapshot after `function` was written
        self.saved.set_running_or_notify_cancel()  # A running future cannot be cancelled.


async def apply_change(submit_change: Callable[[ChangeRequest], None], function: Callable[[Engine], int]) -> int:
    """Returns the result of `function` once it is saved. Otherwise raises an HTTP error that says if it was applied."""
    # The server cancels a handler when its client disconnects. A client may have given up before its request was even
    # read, as while the process was suspended, and the event loop needs a moment to notice that.
    await asyncio.sleep(_DISCONNECT_DELAY_SECONDS)
    change = ChangeRequest(function)
    applied = asyncio.wrap_future(change.applied)
    submit_change(change)
    try:
        await asyncio.wait([applied], timeout=QUEUE_TIMEOUT_SECONDS)
    finally:
        is_cancelled = change.applied.cancel()
    if is_cancelled:
        raise web.HTTPServiceUnavailable(
            text="the worker is busy or is saving its state. Nothing was changed: try again"
        )
    changed_count = await applied
    if not changed_count:
        return 0
    try:
        is_saved = await asyncio.wait_for(asyncio.wrap_future(change.saved), SAVE_TIMEOUT_SECONDS)
    except TimeoutError:
        is_saved = False
    if not is_saved:
        raise web.HTTPInternalServerError(
            text="the change is in effect, but its snapshot has failed or is unfinished, so a crash may revert it"
        )
    return changed_count
