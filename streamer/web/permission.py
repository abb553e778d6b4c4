"""Authorizes requests that change the worker's state. Accepting a change ends an alert, so it needs write access."""

import hmac
import ipaddress
import re
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from streamer.errors import SettingsError

# The token has a separate header, because an authenticating proxy uses Authorization.
TOKEN_HEADER = "X-Streamer-Token"
_READ_ONLY_MESSAGE = (
    "this worker does not listen on loopback, so it is read-only unless it is started with "
    "STREAMER_ACCEPT_TOKEN or accept_token_file"
)


def read_token(token: str | None, token_file: str | None) -> str | None:
    """Returns the token from the settings `accept_token` and `accept_token_file`, or None if neither is set."""
    if token and token_file:
        raise SettingsError("both STREAMER_ACCEPT_TOKEN and accept_token_file are set: remove one of them")
    try:
        token = Path(token_file).read_text("utf-8-sig") if token_file else token
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise SettingsError(f"cannot read accept_token_file {token_file}: {cause}") from None
    if token is not None and not re.fullmatch(r"\s*[!-~]+\s*", token):
        source = f"accept_token_file {token_file}" if token_file else "STREAMER_ACCEPT_TOKEN"
        raise SettingsError(f"{source} must hold one word of ASCII characters, such as from: openssl rand -hex 16")
    return token and token.strip()


class Permission:
    """The write policy of a server that listens at the address `listen`.

    `mode` is "token" if a write needs `token`. With no token, it is "open" on a loopback address, and else "off".
    """

    def __init__(self, listen: str, token: str | None = None) -> None:
        self._token = token
        self.mode = "token" if token else "open" if _is_loopback(listen) else "off"

    def authorize_request(self, request: web.Request) -> None:
        """Raises an HTTP error unless `request` may change the worker's state."""
        # An HTML form cannot send this content type, and a cross-origin script needs CORS, which is not enabled.
        if request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="expected Content-Type: application/json")
        if self.mode == "off":
            raise web.HTTPForbidden(text=_READ_ONLY_MESSAGE)
        if not self._token:
            _reject_cross_site_request(request)
        elif not (request_token := request.headers.get(TOKEN_HEADER)):
            raise web.HTTPForbidden(text="the worker's token is needed: set STREAMER_ACCEPT_TOKEN or accept_token_file")
        elif not (request_token.isascii() and hmac.compare_digest(request_token, self._token)):
            raise web.HTTPForbidden(text="that is not the worker's token")


def _reject_cross_site_request(request: web.Request) -> None:
    if (origin := request.headers.get("Origin")) is None:
        return
    scheme, _, address = origin.partition("://")
    if address != request.host and request.headers.get("Sec-Fetch-Site") != "same-origin":
        raise web.HTTPForbidden(text="only the worker's own page may accept a change")
    # With DNS rebinding, another site's host name resolves to the worker and so is the same origin. TLS prevents that.
    if scheme != "https" and _parse_ip_address(address) is None:
        raise web.HTTPForbidden(text="open this page by IP address, as localhost or over HTTPS, or use streamer accept")


def _is_loopback(address: str) -> bool:
    ip_address = _parse_ip_address(address)
    return ip_address is not None and ip_address.is_loopback


def _parse_ip_address(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """`address` is `host:port`. Returns None for a host name other than localhost, which could resolve to anything."""
    try:
        host = urlsplit(f"//{address}").hostname or ""
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None
