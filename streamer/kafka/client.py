"""The event loop thread on which all Kafka clients run, and the first connection to the brokers."""

import asyncio
import logging
import ssl
import threading
import time
from collections.abc import Collection, Coroutine, Mapping
from concurrent.futures import Future, wait
from typing import Any, Self

import uvloop
from aiokafka import errors

from streamer.errors import ServiceError
from streamer.kafka.auth import TokenError, build_connection_options
from streamer.kafka.protocol.internals import TopicMetadata, describe_topics
from streamer.settings import Settings

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_SECONDS = 5
_MAX_CONNECTION_IDLE_MS = 180_000  # Azure silently drops a connection that has been idle for four minutes.
_CONNECT_BACKOFF_SECONDS = 0.5
_TOPIC_CREATION_DELAY_SECONDS = 0.5
_MAX_ERROR_LENGTH = 300
_MAX_ERROR_AGE_SECONDS = 60


class _LastErrorHandler(logging.Handler):
    """Retains only the last message: the clients log thousands in an outage, and errors even in a healthy rebalance."""

    message = ""
    logged_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.message = record.getMessage().partition("\n")[0][:_MAX_ERROR_LENGTH]
        self.logged_at = time.monotonic()


class KafkaLoop:
    """A context manager that runs an event loop on a daemon thread, and passes its failures to the main thread."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._connection_options = build_connection_options(settings)
        # The keyword arguments for every aiokafka client.
        self.client_options = self._connection_options | {
            "bootstrap_servers": list(settings.brokers),
            "connections_max_idle_ms": _MAX_CONNECTION_IDLE_MS,
        }
        self.wakeup_event = (
            threading.Event()
        )  # set when the main thread has records, an assignment or a failure to handle
        self._failure: BaseException | None = None
        self._last_error = _LastErrorHandler(logging.WARNING)
        self._loop = uvloop.new_event_loop()

    def __enter__(self) -> Self:
        for name in ("aiokafka", "faust", "mode", "asyncio"):
            logger = logging.getLogger(name)
            if not log.isEnabledFor(logging.DEBUG):
                logger.propagate = False
                logger.handlers = [logging.NullHandler()]
        logging.getLogger("aiokafka").addHandler(self._last_error)
        threading.Thread(target=self._loop.run_forever, name="kafka", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    @property
    def last_error_suffix(self) -> str:
        """The clients' most recent warning in parentheses, to append to a message. Empty if there is no recent one."""
        is_recent = time.monotonic() - self._last_error.logged_at < _MAX_ERROR_AGE_SECONDS
        return f" ({self._last_error.message})" if is_recent else ""

    def record_error(self, error: Exception) -> None:
        """Stores a retriable `error` for `last_error_suffix`."""
        logging.getLogger("aiokafka").warning("%s", error)

    def submit[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def spawn[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Runs `coroutine` in the background. If it fails, `raise_if_failed` raises its exception."""
        future = self.submit(coroutine)
        future.add_done_callback(lambda done: self.report_failure(None if done.cancelled() else done.exception()))
        return future

    def run_shutdown(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs `coroutine` with a short timeout, because closing a client can take minutes while its broker is down."""
        wait([self.submit(coroutine)], _CLOSE_TIMEOUT_SECONDS)

    def report_failure(self, error: BaseException | None) -> None:
        """Wakes the main thread, and stores `error` for `raise_if_failed` unless there is an earlier one."""
        self._failure = self._failure or error
        self.wakeup_event.set()

    def raise_if_failed(self) -> None:
        if isinstance(self._failure, errors.KafkaError):
            raise ServiceError(f"Kafka failed: {self._failure}{self.last_error_suffix}")
        if self._failure:
            raise self._failure

    def wait_for_topics(
        self, setting_by_topic: Mapping[str, str], creatable: Collection[str] = ()
    ) -> dict[str, TopicMetadata]:
        """Returns the topics' metadata, waiting up to `connect_timeout` for a broker and for the topics to exist.

        `setting_by_topic` maps each topic to the setting that names it, for error messages. A broker with automatic
        topic creation may create those in `creatable`.
        """
        deadline = time.monotonic() + self.settings.connect_timeout / 1000
        logged_problem = None
        while True:
            result = self.submit(self._try_describe_topics(setting_by_topic, creatable)).result()
            if isinstance(result, dict):
                return result
            if time.monotonic() > deadline:
                raise ServiceError(result)
            if result != logged_problem:
                log.warning("%s Retrying for %.0f s more.", result, deadline - time.monotonic())
                logged_problem = result
            time.sleep(_CONNECT_BACKOFF_SECONDS)

    async def _try_describe_topics(
        self, setting_by_topic: Mapping[str, str], creatable: Collection[str]
    ) -> dict[str, TopicMetadata] | str:
        """Returns the metadata from the first broker that responds, or the description of a retriable problem."""
        causes = []
        for broker in self.settings.brokers:
            try:
                topics = await describe_topics(broker, self._connection_options, setting_by_topic)
                if topics_to_create := [name for name in creatable if not topics[name].partition_count]:
                    await describe_topics(broker, self._connection_options, topics_to_create, auto_create=True)
                    await asyncio.sleep(_TOPIC_CREATION_DELAY_SECONDS)  # The broker responds before the topic exists.
                    topics = await describe_topics(broker, self._connection_options, setting_by_topic)
            except (OSError, TimeoutError, errors.KafkaError) as error:
                causes.append(self._diagnose_connection_error(broker, error))
                continue
            for name, topic in topics.items():
                if topic.error is errors.IllegalSaslStateError:  # aiokafka does not report a rejected token itself.
                    mechanism = self.settings.sasl_mechanism
                    raise ServiceError(f"{broker} refused the {mechanism} token. {self._authentication_suggestion}")
                if topic.error is errors.TopicAuthorizationFailedError:
                    raise ServiceError(
                        f"Kafka denies access to the topic {name}. Grant its ACLs, or change {setting_by_topic[name]}."
                    )
            problems = [
                f"The topic {name} does not exist on {broker}. Create it, or change {setting_by_topic[name]}."
                for name, topic in topics.items()
                if not topic.partition_count
            ]
            return " ".join(problems) or topics
        return f"No Kafka broker answers: {'; '.join(causes)}. Check brokers and security_protocol."

    @property
    def _authentication_suggestion(self) -> str:
        return {
            "OAUTHBEARER": "It may have expired, or the broker may need sasl_extensions.",
            "AWS_MSK_IAM": "Check sasl_aws_region, and that the role is allowed kafka-cluster:Connect.",
        }.get(self.settings.sasl_mechanism or "", "Check sasl_username and the password.")

    def _diagnose_connection_error(self, broker: str, error: Exception) -> str:
        """Returns the likely cause of a retriable `error`. Raises ServiceError for a permanent one."""
        mechanism = self.settings.sasl_mechanism
        if isinstance(error, errors.SaslAuthenticationFailed):
            raise ServiceError(f"{broker} refused the {mechanism} credentials. {self._authentication_suggestion}")
        if isinstance(error, errors.UnsupportedSaslMechanismError | errors.IllegalSaslStateError):
            raise ServiceError(f"{broker} does not offer {mechanism}. Check sasl_mechanism and security_protocol.")
        if isinstance(error, ssl.SSLCertVerificationError):
            raise ServiceError(f"the certificate of {broker} is not trusted: {error.verify_message}. Check ssl_cafile.")
        if isinstance(error, TokenError):
            return str(error.args[0])
        if isinstance(error, errors.KafkaConnectionError | ssl.SSLError | ConnectionResetError):
            protocol = self._connection_options["security_protocol"]
            requirement = "a client certificate or SASL" if protocol == "SSL" else "another protocol"
            if "sasl_oauth_token_provider" in self._connection_options:
                requirement += " or a valid token"
            return f"{broker} closed the {protocol} connection, so it may expect {requirement}"
        return f"{broker}: {getattr(error, 'strerror', None) or str(error) or 'timed out'}"
