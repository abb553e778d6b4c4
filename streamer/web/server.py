"""The worker's HTTP server. It runs on a dedicated thread, so that probes are answered while a batch is scored."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from aiohttp import web

from streamer.errors import ResourceError, SettingsError
from streamer.web.permission import Permission
from streamer.web.routes import Routes, Worker


@contextmanager
def run_server(listen: str, worker: Worker, permission: Permission | None = None) -> Iterator[str]:
    """Runs the server at the address `listen` until the context exits. Yields the bound address as `host:port`."""
    host, port = _parse_listen_address(listen)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="web", daemon=True)
    thread.start()
    application = web.Application()
    application.add_routes(Routes(worker, permission or Permission(listen)).build_route_table())
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, handler_cancellation=True)

    async def start_site() -> None:
        await runner.setup()
        await web.TCPSite(runner, host, port).start()

    try:
        try:
            asyncio.run_coroutine_threadsafe(start_site(), loop).result()
        except OSError as error:
            raise ResourceError(f"cannot listen on {listen}: {error.strerror}. Change the setting listen") from None
        url_host = f"[{host}]" if ":" in host else host
        bound_port = runner.addresses[0][1]
        yield f"{url_host}:{bound_port}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _parse_listen_address(listen: str) -> tuple[str, int]:
    try:
        address = urlsplit(f"//{listen}")
        if address.hostname and address.port is not None:
            return address.hostname, address.port
    except ValueError:
        pass
    raise SettingsError(f"listen is {listen!r}: expected host:port, such as 127.0.0.1:6066 or 0.0.0.0:6066")
