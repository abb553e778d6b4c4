"""Fetches schemas from the registry.

A message is rejected only if the registry itself responds that it has no usable schema for it. Any other failure counts
as an outage, and the message is retried later.
"""

import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from streamer.errors import SettingsError
from streamer.formats.errors import UNDECODABLE, InvalidValueError, RetriableDecodeError
from streamer.formats.registry.proto_text import SchemaCompileError, compile_to_descriptor
from streamer.settings import Settings
from streamer.tls import allow_older_certificates

type SchemaKey = int | str  # A schema's id or GUID.

_NOT_FOUND_ERROR_CODES = range(40400, 40500)  # Only the registry itself returns these, and not a proxy in front of it.
_UNKNOWN_ENDPOINT_STATUSES = (400, 404, 405)
_UNAUTHORIZED_STATUSES = (401, 403)
_DESCRIPTOR_FORMAT = "serialized"  # Requests a Protobuf schema as a Base64 descriptor instead of as source text.
_MAX_SCHEMA_ID = 2**31 - 1
_REQUEST_TIMEOUT_SECONDS = 10
# How long a caller blocks on a pending request. These are short, because the caller's thread has other work to do.
_WAIT_TIMEOUT_SECONDS = 2
_OUTAGE_WAIT_TIMEOUT_SECONDS = 0.05
_NEGATIVE_CACHE_TTL_SECONDS = 10  # An unknown id is requested again after this, in case the registry was restored.
_MAX_NEGATIVE_CACHE_SIZE = 10_000


class SchemaDefinition(NamedTuple):
    schema_type: str  # AVRO, PROTOBUF or JSON.
    text: str  # For Protobuf, a Base64 file descriptor.
    references: dict[str, str]  # The text of each referenced schema by name. Each follows those that it references.

    @property
    def is_protobuf(self) -> bool:
        return self.schema_type == "PROTOBUF"


class _NegativeCacheEntry(NamedTuple):
    expiry_time: float  # On the monotonic clock.
    cause: str


class SchemaFetcher:
    """Sends requests on a background thread, so that a slow registry blocks the caller only briefly."""

    def __init__(self, settings: Settings) -> None:
        """Raises SettingsError if the registry's URL, credentials or CA file are malformed."""
        self._redacted_url = re.sub(r"//[^/]*@", "//", settings.schema_registry or "")
        config: dict[str, Any] = {
            "url": settings.schema_registry,
            "basic.auth.user.info": settings.schema_registry_auth,
            "ssl.ca.location": settings.schema_registry_ca,
            "timeout": _REQUEST_TIMEOUT_SECONDS,
        }
        config = {name: value for name, value in config.items() if value} | {"max.retries": 0}
        try:
            # A client caches schemas by id alone, so each response format needs a separate client.
            self._clients_by_format: dict[str | None, Any] = {
                schema_format: SchemaRegistryClient(config) for schema_format in (None, _DESCRIPTOR_FORMAT)
            }
        except (ValueError, OSError) as error:
            raise SettingsError(
                f"cannot use the registry at {self._redacted_url} ({type(error).__name__}): schema_registry is an http "
                "or https URL, schema_registry_auth is user:password, and schema_registry_ca is a PEM file"
            ) from None
        for client in self._clients_by_format.values():
            allow_older_certificates(client._rest_client.verify)  # The client has no setting for this.
        self._pool = ThreadPoolExecutor(1, "registry")
        self._pending_requests: dict[SchemaKey, Future[SchemaDefinition | str]] = {}
        self._negative_cache: dict[SchemaKey, _NegativeCacheEntry] = {}
        self._wait_timeout_seconds: float = _WAIT_TIMEOUT_SECONDS

    def close(self) -> None:
        """Shuts down the thread and cancels the queued requests. Does not wait for a request that is in flight."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def fetch_definition(self, schema_id: SchemaKey) -> SchemaDefinition:
        """Raises InvalidValueError if `schema_id` has no usable schema, and RetriableDecodeError during an outage."""
        if isinstance(schema_id, int) and schema_id > _MAX_SCHEMA_ID:
            cause = f"the message begins with {schema_id}, which is too large for a schema id"
            raise InvalidValueError(UNDECODABLE, cause)
        cached_failure = self._negative_cache.get(schema_id)
        if cached_failure and cached_failure.expiry_time > time.monotonic():
            raise InvalidValueError(UNDECODABLE, cached_failure.cause)
        result = self._wait_for_download(schema_id)
        if isinstance(result, SchemaDefinition):
            return result
        if len(self._negative_cache) >= _MAX_NEGATIVE_CACHE_SIZE:
            self._negative_cache.clear()
        self._negative_cache[schema_id] = _NegativeCacheEntry(time.monotonic() + _NEGATIVE_CACHE_TTL_SECONDS, result)
        raise InvalidValueError(UNDECODABLE, result)

    def _wait_for_download(self, schema_id: SchemaKey) -> SchemaDefinition | str:
        """Runs `_download_definition` on the thread. After a timeout, the next call waits for the same request."""
        if schema_id not in self._pending_requests:
            self._pending_requests[schema_id] = self._pool.submit(self._download_definition, schema_id)
        request = self._pending_requests[schema_id]
        registry = f"the Schema Registry at {self._redacted_url}"
        try:
            error = request.exception(self._wait_timeout_seconds)
        except TimeoutError:
            self._wait_timeout_seconds = _OUTAGE_WAIT_TIMEOUT_SECONDS
            raise RetriableDecodeError(f"{registry} has not responded yet") from None
        del self._pending_requests[schema_id]
        self._wait_timeout_seconds = _OUTAGE_WAIT_TIMEOUT_SECONDS if error else _WAIT_TIMEOUT_SECONDS
        if isinstance(error, SchemaRegistryError):
            setting = "schema_registry_auth" if error.http_status_code in _UNAUTHORIZED_STATUSES else "schema_registry"
            raise RetriableDecodeError(f"{registry} returned HTTP {error.http_status_code}: check {setting}")
        if error:
            raise RetriableDecodeError(f"{registry} is unreachable: {error!r:.200}")
        return request.result()

    def _download_definition(self, schema_id: SchemaKey) -> SchemaDefinition | str:
        """Returns the schema with its references, or else the cause for rejecting the messages that use it."""
        try:
            schema = self._request_schema_if_exists(schema_id)
            if not schema:
                return f"the registry has no schema {schema_id}"
            schema_type = schema.schema_type or "AVRO"
            schema_format = _DESCRIPTOR_FORMAT if schema_type == "PROTOBUF" else None
            schema = self._request_schema(schema_id, schema_format)
            references: dict[str, str] = {}
            if schema_type != "JSON":
                self._download_references(schema, schema_format, references)
            return SchemaDefinition(schema_type, _convert_schema_text(schema, schema_format, references), references)
        except SchemaCompileError as error:
            return f"schema {schema_id} does not compile: {error}"
        except SchemaRegistryError as error:
            if error.error_code in _NOT_FOUND_ERROR_CODES:
                return f"schema {schema_id} references a schema that is not in the registry"
            raise

    def _request_schema_if_exists(self, schema_id: SchemaKey, is_registry_up: bool = False) -> Any:
        """Returns the schema, or None if the registry does not have it.

        An older registry has no endpoint for GUIDs, and returns a generic 404, as a proxy may during an outage. That
        response is trusted only after the registry has responded properly to a request by id.
        """
        try:
            return self._request_schema(schema_id, None)
        except SchemaRegistryError as error:
            may_lack_endpoint = isinstance(schema_id, str) and error.http_status_code in _UNKNOWN_ENDPOINT_STATUSES
            if error.error_code in _NOT_FOUND_ERROR_CODES or (may_lack_endpoint and is_registry_up):
                return None
            if not may_lack_endpoint:
                raise
        self._request_schema_if_exists(_MAX_SCHEMA_ID)  # Raises during an outage.
        return self._request_schema_if_exists(schema_id, is_registry_up=True)  # An outage may have just ended.

    def _request_schema(self, schema_id: SchemaKey, schema_format: str | None) -> Any:
        client = self._clients_by_format[schema_format]
        get_schema = client.get_schema if isinstance(schema_id, int) else client.get_schema_by_guid
        return get_schema(schema_id, fmt=schema_format)

    def _download_references(self, schema: Any, schema_format: str | None, references: dict[str, str]) -> None:
        """Adds the direct and indirect references of `schema` to `references`, dependencies first."""
        client = self._clients_by_format[schema_format]
        for reference in schema.references or ():
            if reference.name not in references:
                version = client.get_version(reference.subject, reference.version, deleted=True, fmt=schema_format)
                self._download_references(version.schema, schema_format, references)
                references[reference.name] = _convert_schema_text(version.schema, schema_format, references)


def _convert_schema_text(schema: Any, schema_format: str | None, references: dict[str, str]) -> str:
    """Returns the text of `schema` in `schema_format`, even if the registry ignored that parameter."""
    text: str = schema.schema_str
    return compile_to_descriptor(text, references) if schema_format == _DESCRIPTOR_FORMAT else text
