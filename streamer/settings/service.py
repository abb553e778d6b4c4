"""Settings of the worker: Kafka, its HTTP address and its saved state."""

import re
from dataclasses import dataclass
from typing import Any

from streamer.settings.values import (
    Parser,
    declare_parser,
    declare_setting,
    make_choice_parser,
    make_optional_parser,
    make_text_parser,
    parse_bool,
    parse_names,
    parse_positive_duration,
    parse_text,
    parse_timestamp,
)

_SECURITY_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")
_parse_optional_file = make_optional_parser("none", make_text_parser("FILE"))
_parse_optional_text = make_optional_parser("none", parse_text)


@declare_parser("HOST:PORT,...")
def _parse_brokers(raw_value: Any) -> tuple[str, ...]:
    brokers = tuple(re.sub(r"^(kafka|plaintext)://", "", name, flags=re.IGNORECASE) for name in parse_names(raw_value))
    matches = [re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", broker) for broker in brokers]
    if not matches or not all(match and int(match[1] or 0) < 2**16 for match in matches):
        raise ValueError("expected host:port, or several with commas; security_protocol chooses TLS and SASL")
    return brokers


@declare_parser("TOPIC")
def _parse_topic(raw_value: Any) -> str:
    if not re.fullmatch(r"[\w.-]{1,249}", name := parse_text(raw_value), re.ASCII):
        raise ValueError("expected a topic's name: letters, digits, dots, dashes and underscores")
    return name


@declare_parser("TOPIC,...")
def _parse_topics(raw_value: Any) -> tuple[str, ...]:
    return tuple(map(_parse_topic, parse_names(raw_value) or [""]))


@declare_parser("earliest|now|TIME")
def _parse_start(raw_value: Any) -> str | int:
    try:
        return str(raw_value) if raw_value in ("earliest", "now") else parse_timestamp(raw_value)
    except ValueError as error:
        raise ValueError(f"{error}, or earliest, or now") from None


@declare_parser("SIZE")
def _parse_byte_size(raw_value: Any) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?)b?", str(raw_value).strip().lower())):
        raise ValueError("expected a size with its unit, such as 800MB or 4GiB")
    amount, prefix, is_binary = match.groups()
    size_bytes: int = round(float(amount) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix) + 1))
    if not size_bytes:
        raise ValueError("expected a size above zero")
    return size_bytes


@declare_parser("KEY=VALUE,...")
def _parse_sasl_extensions(raw_value: Any) -> dict[str, str]:
    """Parses a TOML table, or comma-separated pairs. RFC 7628 defines the allowed characters."""
    entries = (
        [f"{key}={value}" for key, value in raw_value.items()]
        if isinstance(raw_value, dict)
        else parse_names(raw_value)
    )
    matches = [re.fullmatch(r"(?!auth\b)([A-Za-z]+) *= *([ -~]+)", entry) for entry in entries]
    if not all(matches):
        raise ValueError("expected pairs such as logicalCluster=lkc-1,identityPoolId=pool-1")
    return {match[1]: match[2] for match in matches if match}


@declare_parser("SECRET")
def _parse_secret(raw_value: Any) -> str | None:
    """Returns the text unchanged, because a password may have spaces or be the word `none`."""
    if not isinstance(raw_value, str):
        raise ValueError("expected text")
    return raw_value or None


def _make_keyword_parser(value_type: str, keywords: tuple[str, ...]) -> Parser[str]:
    """Returns a parser that accepts one of the upper-case `keywords`, in any case."""
    return Parser(value_type, lambda raw_value: make_choice_parser(*keywords)(parse_text(raw_value).upper()))


@dataclass(frozen=True, kw_only=True)
class KafkaSettings:
    brokers: tuple[str, ...] = declare_setting(_parse_brokers, "localhost:9092", "The Kafka bootstrap servers.")
    interactions_topic: tuple[str, ...] = declare_setting(
        _parse_topics, "interactions", "The topics that carry interactions."
    )
    recommendations_topic: tuple[str, ...] = declare_setting(
        _parse_topics, "recommendations", "The topics that carry served lists."
    )
    connect_timeout: int = declare_setting(
        parse_positive_duration, "15s", "How long to wait at startup for Kafka and the topics."
    )


@dataclass(frozen=True, kw_only=True)
class SecuritySettings:
    security_protocol: str | None = declare_setting(
        make_optional_parser("auto", _make_keyword_parser("PROTOCOL", _SECURITY_PROTOCOLS)),
        "auto",
        "PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL. With auto, TLS is used if any ssl_ or sasl_ setting is given.",
    )
    ssl_cafile: str | None = declare_setting(
        _parse_optional_file, "none", "PEM certificates to trust instead of the system's."
    )
    ssl_certfile: str | None = declare_setting(
        _parse_optional_file, "none", "A PEM client certificate, for mutual TLS."
    )
    ssl_keyfile: str | None = declare_setting(
        _parse_optional_file, "none", "The client's PEM key, if it is not in ssl_certfile."
    )
    ssl_password: str | None = declare_setting(_parse_secret, "", "The password of the client's key.", secret=True)
    sasl_mechanism: str | None = declare_setting(
        make_optional_parser("none", _make_keyword_parser("MECHANISM", _SASL_MECHANISMS)),
        "none",
        "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or AWS_MSK_IAM.",
    )
    sasl_username: str | None = declare_setting(_parse_optional_text, "none", "The user name, or the OAuth client id.")
    sasl_password: str | None = declare_setting(
        _parse_secret, "", "The password, OAuth token or OAuth client secret.", secret=True
    )
    sasl_password_file: str | None = declare_setting(
        _parse_optional_file, "none", "A file that holds sasl_password. For OAuth it is read again for each token."
    )
    sasl_token_url: str | None = declare_setting(
        make_optional_parser("none", make_text_parser("URL")), "none", "The URL from which to get OAuth tokens."
    )
    sasl_token_scope: str | None = declare_setting(
        _parse_optional_text, "none", "The OAuth scope to ask for with each token."
    )
    sasl_extensions: dict[str, str] | None = declare_setting(
        make_optional_parser("none", _parse_sasl_extensions),
        "none",
        "Pairs to send with each OAuth token, such as logicalCluster=lkc-1.",
    )
    sasl_aws_region: str | None = declare_setting(
        make_optional_parser("auto", make_text_parser("REGION")),
        "auto",
        "The region for AWS_MSK_IAM. With auto, it is taken from the broker's host name.",
    )


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(SecuritySettings, KafkaSettings):
    start_from: str | int = declare_setting(
        _parse_start, "earliest", "Where scoring begins if there is no saved state: earliest, now or a time."
    )
    scores_topic: str | None = declare_setting(
        make_optional_parser("none", _parse_topic), "none", "A topic to write each list's scores to."
    )
    item_scores_topic: str | None = declare_setting(
        make_optional_parser("none", _parse_topic), "none", "A topic to write a row for each listed item to."
    )
    dead_letter_topic: str | None = declare_setting(
        make_optional_parser("none", _parse_topic), "none", "A topic to copy rejected messages to."
    )
    group: str = declare_setting(make_text_parser("NAME"), "streamer", "The name of the Kafka consumer group.")
    listen: str = declare_setting(
        make_text_parser("HOST:PORT"),
        "127.0.0.1:6066",
        "The address that serves /metrics, the health checks and the web page.",
    )
    accept_token: str | None = declare_setting(
        _parse_secret,
        "",
        "The token required to accept drift as the new baseline. Without one, accepting works only on loopback.",
        secret=True,
    )
    accept_token_file: str | None = declare_setting(_parse_optional_file, "none", "A file that holds accept_token.")
    state_dir: str = declare_setting(
        make_text_parser("DIRECTORY"), "./streamer-state", "The directory in which the state is saved."
    )
    snapshot_interval: int = declare_setting(parse_positive_duration, "1m", "The minimum interval between snapshots.")
    keep_history: bool = declare_setting(
        parse_bool, "false", "If the state was saved with other scoring settings, keep the users' history from it."
    )
    memory_limit: int | None = declare_setting(
        make_optional_parser("auto", _parse_byte_size),
        "auto",
        "Near this limit, item pairs are counted for fewer users. auto is 80% of the container's memory.",
    )
    outage_timeout: int = declare_setting(
        parse_positive_duration, "10m", "Exit if Kafka does not respond for this long."
    )
    session_timeout: int = declare_setting(
        parse_positive_duration, "10s", "How long the consumer group waits for a heartbeat before it removes a worker."
    )
    fleet_dir: str | None = declare_setting(
        make_optional_parser("none", make_text_parser("DIRECTORY|URL")),
        "none",
        "A directory or URL where several workers share their state.",
    )
    fleet_topic: str | None = declare_setting(
        make_optional_parser("none", _parse_topic),
        "none",
        "A topic through which several workers combine their results.",
    )
