"""Builds the TLS and SASL options that all Kafka clients share. They never fall back to plaintext.

OAUTHBEARER tokens come from a file, from an OAuth endpoint, or from AWS's signer.
"""

import asyncio
import base64
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable
from dataclasses import fields
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus, urlencode, urlsplit

import orjson
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from streamer.errors import ServiceError, SettingsError, StreamerError
from streamer.settings import Settings
from streamer.tls import allow_older_certificates

# Returns a token and its lifetime in seconds. May block, and raises StreamerError on failure.
type TokenFetcher = Callable[[], tuple[str, float]]

_MAX_CACHE_SECONDS = 300  # bounds how long a revoked token is reused
_DEFAULT_LIFETIME_SECONDS = 60
_RETRY_BACKOFF_SECONDS = 2
_REQUEST_TIMEOUT_SECONDS = 10
# The prefixes of the SASL mechanisms that use each setting.
_MECHANISMS_BY_SETTING = {
    "sasl_username": ("PLAIN", "SCRAM", "OAUTHBEARER"),
    "sasl_password": ("PLAIN", "SCRAM", "OAUTHBEARER"),
    "sasl_password_file": ("PLAIN", "SCRAM", "OAUTHBEARER"),
    "sasl_extensions": ("OAUTHBEARER",),
    "sasl_aws_region": ("AWS_MSK_IAM",),
}


class TokenError(KafkaConnectionError):  # type: ignore[misc]
    """No token could be fetched. Clients retry, as after any failed connection."""


class CachingTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Caches a token for half of its lifetime. Clients on any thread request one for each new connection."""

    def __init__(self, fetch_token: TokenFetcher, extensions: dict[str, str]) -> None:
        self._fetch_token = fetch_token
        self._extensions = extensions
        self._lock = threading.Lock()
        self._token = ""
        self._error_message = ""
        self._renew_at = 0.0

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        return await asyncio.to_thread(self._get_cached_token)

    def _get_cached_token(self) -> str:
        with self._lock:
            if time.monotonic() >= self._renew_at:
                try:
                    self._token, lifetime_seconds = self._fetch_token()
                    self._error_message = ""
                    cache_seconds = min(lifetime_seconds / 2, _MAX_CACHE_SECONDS)
                except StreamerError as error:
                    self._error_message = str(error)
                    cache_seconds = _RETRY_BACKOFF_SECONDS
                self._renew_at = time.monotonic() + cache_seconds
            if self._error_message:
                raise TokenError(self._error_message)
            return self._token


class OAuthTokenFetcher:
    """Fetches tokens with OAuth's client credentials grant (RFC 6749, section 4.4)."""

    def __init__(self, settings: Settings, read_secret: Callable[[], str], context: ssl.SSLContext) -> None:
        self._url = str(settings.sasl_token_url)
        self._settings = settings
        self._read_secret = read_secret
        url = urlsplit(self._url)
        if url.scheme != "https" and (url.scheme != "http" or url.hostname not in ("localhost", "127.0.0.1", "::1")):
            raise SettingsError("sasl_token_url must begin with https://, since the client's secret is sent to it")
        # This opener follows no redirect, and uses a proxy only for HTTPS. So only the endpoint sees the secret.
        self._opener = urllib.request.OpenerDirector()
        proxies = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
        self._opener.add_handler(urllib.request.ProxyHandler(proxies))
        self._opener.add_handler(urllib.request.HTTPSHandler(context=context))
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._use_basic_auth = True

    def __call__(self) -> tuple[str, float]:
        try:
            status, body = self._request_token(self._use_basic_auth)
            if status in (400, 401, 403):  # An endpoint may accept the secret only in the header, or only in the body.
                status, body = self._request_token(not self._use_basic_auth)
                if status == 200:
                    self._use_basic_auth = not self._use_basic_auth
            if status != 200:
                raise ServiceError(f"sasl_token_url returned HTTP status {status}")
            payload = orjson.loads(body)
            return str(payload["access_token"]), float(payload.get("expires_in") or _DEFAULT_LIFETIME_SECONDS)
        except OSError as error:
            raise ServiceError(f"sasl_token_url cannot be reached ({getattr(error, 'reason', error)})") from None
        except (HTTPException, ValueError, LookupError, TypeError) as error:
            raise ServiceError(f"sasl_token_url returned no token ({type(error).__name__})") from None

    def _request_token(self, use_basic_auth: bool) -> tuple[int, bytes]:
        client_id = str(self._settings.sasl_username)
        secret = self._read_secret()
        scope = self._settings.sasl_token_scope
        form = {"grant_type": "client_credentials"} | ({"scope": scope} if scope else {})
        headers = {"Accept": "application/json"}
        if use_basic_auth:
            credentials = f"{quote_plus(client_id)}:{quote_plus(secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        else:
            form |= {"client_id": client_id, "client_secret": secret}
        request = urllib.request.Request(self._url, urlencode(form).encode(), headers)
        with self._opener.open(request, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
            return response.status, response.read()


def create_aws_token_fetcher(settings: Settings) -> TokenFetcher:
    """Returns a function that signs MSK IAM tokens with the credentials from AWS's default provider chain."""
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider as signer
    except ImportError as error:
        raise SettingsError(f"AWS_MSK_IAM needs pip install 'recsys-streamer[aws]': {error}") from None
    region_match: Any = re.search(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com", settings.brokers[0])
    region = settings.sasl_aws_region or (region_match and region_match[1])
    if not region:
        raise SettingsError(f"AWS_MSK_IAM needs sasl_aws_region, since the name {settings.brokers[0]} has no region")

    def sign_token() -> tuple[str, float]:
        try:
            # A token expires with the temporary credentials that signed it, possibly before its stated expiry.
            return signer.generate_auth_token(region)[0], _DEFAULT_LIFETIME_SECONDS
        except AttributeError:  # The signer does not check whether it has found credentials.
            raise ServiceError("no AWS credentials were found. Give the process a role, or set AWS_PROFILE") from None
        except Exception as error:  # Each source of credentials raises its own errors.
            raise ServiceError(f"cannot sign a token for AWS: {error}") from None

    return sign_token


def build_connection_options(settings: Settings) -> dict[str, Any]:
    """Returns the security keyword arguments for an aiokafka client. Raises StreamerError for conflicting settings."""
    protocol = _resolve_security_protocol(settings)
    mechanism = settings.sasl_mechanism
    options: dict[str, Any] = {"client_id": "streamer", "security_protocol": protocol}
    if protocol.endswith("SSL"):
        options["ssl_context"] = _create_ssl_context(settings)
    if not protocol.startswith("SASL"):
        return options
    if not mechanism:
        raise SettingsError(f"{protocol} needs sasl_mechanism")
    for name, mechanisms in _MECHANISMS_BY_SETTING.items():
        if getattr(settings, name) and not mechanism.startswith(mechanisms):
            raise SettingsError(f"sasl_mechanism is {mechanism}, which would ignore {name}. Change one of them.")
    if mechanism == "AWS_MSK_IAM":
        return options | _build_oauthbearer_options(create_aws_token_fetcher(settings), settings)
    secret = _read_secret(settings)
    if not settings.sasl_username and (mechanism != "OAUTHBEARER" or settings.sasl_token_url):
        raise SettingsError(f"{mechanism} needs sasl_username")
    if mechanism != "OAUTHBEARER":
        credentials = {"sasl_plain_username": settings.sasl_username, "sasl_plain_password": secret}
        return options | credentials | {"sasl_mechanism": mechanism}
    if not settings.sasl_token_url:  # Another process renews the token, so it is read for every connection.
        return options | _build_oauthbearer_options(lambda: (_read_secret(settings), 0), settings)
    # The endpoint may have a public certificate even if the brokers have a private one.
    context = ssl.create_default_context()
    allow_older_certificates(context)
    if settings.ssl_cafile:
        context.load_verify_locations(settings.ssl_cafile)
    return options | _build_oauthbearer_options(
        OAuthTokenFetcher(settings, lambda: _read_secret(settings), context), settings
    )


def _build_oauthbearer_options(fetch_token: TokenFetcher, settings: Settings) -> dict[str, Any]:
    return {
        "sasl_mechanism": "OAUTHBEARER",
        "sasl_oauth_token_provider": CachingTokenProvider(fetch_token, settings.sasl_extensions or {}),
    }


def _resolve_security_protocol(settings: Settings) -> str:
    """Returns `security_protocol`, or infers it from the other settings. Raises if it would ignore one of them."""
    configured = [field.name for field in fields(settings) if getattr(settings, field.name) is not None]
    tls_settings = [name for name in configured if name.startswith("ssl_")]
    sasl_settings = [name for name in configured if name.startswith("sasl_")]
    protocol = settings.security_protocol or ("SASL_SSL" if sasl_settings else "SSL" if tls_settings else "PLAINTEXT")
    ignored = []
    if not protocol.endswith("SSL"):
        ignored += tls_settings
    if not protocol.startswith("SASL"):
        ignored += sasl_settings
    if ignored:
        raise SettingsError(f"security_protocol is {protocol}, which would ignore {ignored[0]}. Change one of them.")
    return protocol


def _create_ssl_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ssl_cafile)
    except OSError as error:
        raise SettingsError(f"cannot use ssl_cafile {settings.ssl_cafile}: {error.strerror}") from None
    allow_older_certificates(context)
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise SettingsError("ssl_keyfile needs ssl_certfile")
    if settings.ssl_certfile:
        try:  # With no password at all, OpenSSL would prompt for one on the terminal.
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_password or "")
        except OSError as error:
            raise SettingsError(
                f"cannot use the client certificate: {error.strerror}. "
                "Check ssl_certfile, ssl_keyfile and STREAMER_SSL_PASSWORD."
            ) from None
    return context


def _read_secret(settings: Settings) -> str:
    if bool(settings.sasl_password) == bool(settings.sasl_password_file):
        raise SettingsError(f"{settings.sasl_mechanism} needs either STREAMER_SASL_PASSWORD or sasl_password_file")
    try:
        return settings.sasl_password or Path(str(settings.sasl_password_file)).read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise SettingsError(f"cannot read sasl_password_file {settings.sasl_password_file}: {cause}") from None
