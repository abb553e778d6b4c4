"""Settings that say how messages and files are read."""

import re
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

from streamer.settings.values import (
    Parser,
    declare_parser,
    declare_setting,
    make_choice_parser,
    make_optional_parser,
    make_text_parser,
    parse_names,
    parse_number,
    parse_text,
)
from streamer.settings.zones import parse_time_zone


@declare_parser("FIELD=PATH,...")
def parse_field_paths(raw_value: Any) -> dict[str, str]:
    """Parses a TOML table, or `field=path` pairs with commas. An array in the table lists paths to try in order."""
    if not isinstance(raw_value, dict):
        pairs = [pair.partition("=") for pair in parse_names(raw_value)]
        raw_value = {field.strip(): path for field, _, path in pairs}
    paths = {field: "|".join(map(str, path)) if isinstance(path, list) else path for field, path in raw_value.items()}
    if not all(field and isinstance(path, str) and path.strip() for field, path in paths.items()):
        raise ValueError("expected pairs such as user_id=customer.id,item_id=sku")
    return paths


@declare_parser("NAME,...")
def parse_column_names(raw_value: Any) -> tuple[str, ...]:
    """Parses a TOML array, or comma-separated text. Duplicate and empty names are kept: each stands for a column."""
    if not isinstance(raw_value, list | tuple):
        raw_value = str(raw_value).split(",") if str(raw_value).strip() else ()
    return tuple(str(name).strip() for name in raw_value)


@declare_parser("CHARACTERS")
def parse_separator(raw_value: Any) -> str:
    if not isinstance(raw_value, str) or re.search(r'["\r\n]', raw_value):
        raise ValueError("expected characters such as ; or ::, or tab or space")
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(raw_value, raw_value)


@declare_parser("ENCODING")
def _parse_encoding(raw_value: Any) -> str:
    try:
        "".encode(name := parse_text(raw_value))
    except LookupError:
        raise ValueError("expected a known encoding, such as utf-8, cp1252 or utf-16") from None
    return name


@declare_parser("FORMAT")
def _parse_time_format(raw_value: Any) -> str:
    if raw_value not in ("day-first", "month-first", "spreadsheet") and not re.search("%[Yy]", str(raw_value)):
        raise ValueError(
            "expected day-first, month-first, spreadsheet or a strptime pattern with a year, such as %Y%m%d"
        )
    return str(raw_value)


_parse_conditions = Parser("CONDITION,...", parse_names)


@dataclass(frozen=True, kw_only=True)
class FileSettings:
    delimiter: str | None = declare_setting(
        make_optional_parser("auto", parse_separator), "auto", "The column separator of a text file."
    )
    columns: tuple[str, ...] = declare_setting(
        parse_column_names, "", "The names of the columns of a file that has no header."
    )
    interaction_columns: tuple[str, ...] = declare_setting(
        parse_column_names, "", "Like columns, but only for interactions."
    )
    list_columns: tuple[str, ...] = declare_setting(parse_column_names, "", "Like columns, but only for lists.")
    encoding: str = declare_setting(
        _parse_encoding,
        "utf-8",
        "The encoding of text files that have no byte order mark, such as cp1252 or utf-16-le.",
    )
    null_values: tuple[str, ...] = declare_setting(
        parse_names,
        r"\N,NULL,null,NaN,nan,None,NA,N/A,n/a,#N/A,<NA>",
        "The strings that stand for a missing id or number in a text file or a frame.",
    )


@dataclass(frozen=True, kw_only=True)
class RegistrySettings:
    schema_registry: str | None = declare_setting(
        make_optional_parser("none", make_text_parser("URL")),
        "none",
        "The URL of a Schema Registry, for Avro, Protobuf and JSON Schema.",
    )
    schema_registry_auth: str | None = declare_setting(
        make_optional_parser("none", parse_text),
        "none",
        "The credentials for the registry, as user:password.",
        secret=True,
    )
    schema_registry_ca: str | None = declare_setting(
        make_optional_parser("none", make_text_parser("FILE")),
        "none",
        "PEM certificates to trust when connecting to the registry.",
    )


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(RegistrySettings, FileSettings):
    format: str = declare_setting(
        make_text_parser("PRESET"),
        "native",
        "The layout of messages: native, or a preset such as segment, ga4, snowplow or personalize.",
    )
    list_format: str | None = declare_setting(
        make_optional_parser("same", make_text_parser("PRESET")),
        "same",
        "The layout of lists, if it differs from format.",
    )
    fields: dict[str, str] = declare_setting(
        parse_field_paths, "", "The path of each field, such as user_id=userId|anonymousId."
    )
    interaction_fields: dict[str, str] = declare_setting(
        parse_field_paths, "", "Like fields, but only for interactions."
    )
    list_fields: dict[str, str] = declare_setting(
        parse_field_paths, "", "Like fields, but only for lists, such as items=results[].id."
    )
    interaction_filter: tuple[str, ...] = declare_setting(
        _parse_conditions, "", "The conditions that a message must meet to be an interaction, such as type=click|buy."
    )
    list_filter: tuple[str, ...] = declare_setting(
        _parse_conditions, "", "The conditions that a message must meet to be a list, such as type=served."
    )
    ignore_events: tuple[str, ...] = declare_setting(parse_names, "impression", "The event types to skip.")
    relevant_events: tuple[str, ...] | None = declare_setting(
        make_optional_parser("all", parse_names), "all", "The event types that count as feedback on a list."
    )
    min_value: float | None = declare_setting(
        make_optional_parser("none", parse_number),
        "none",
        "An interaction with a lower value, such as a low rating, is not feedback.",
    )
    erasure_events: tuple[str, ...] = declare_setting(
        parse_names, "erasure", "The event types that remove a user from the state."
    )
    time_format: str | None = declare_setting(
        make_optional_parser("auto", _parse_time_format),
        "auto",
        "How to read ambiguous times: day-first, month-first, spreadsheet or a strptime pattern.",
    )
    input_timezone: tzinfo = declare_setting(
        parse_time_zone, "UTC", "The time zone of timestamps and dates that have none, such as Europe/Berlin."
    )
    item_separator: str | None = declare_setting(
        make_optional_parser("auto", parse_separator),
        "auto",
        "The separator between items, if a list is written as one string.",
    )
    id_spelling: str = declare_setting(
        make_choice_parser("auto", "exact", "loose"),
        "auto",
        "Whether the text 30.0 is the id 30: always (loose), never (exact), or in CSV and frames (auto).",
    )
    padding: tuple[str, ...] | None = declare_setting(
        make_optional_parser("none", parse_names),
        "-1",
        "The item ids that only pad a short list. They are removed from it.",
    )
