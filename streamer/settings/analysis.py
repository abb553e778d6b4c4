"""Settings of custom metrics, the item catalogue and A/B comparison."""

from dataclasses import dataclass
from typing import Any

from streamer.settings.reading import parse_column_names, parse_field_paths, parse_separator
from streamer.settings.values import (
    declare_parser,
    declare_setting,
    make_optional_parser,
    make_text_parser,
    parse_names,
)


@declare_parser("MODULE,...")
def _parse_metric_modules(raw_value: Any) -> tuple[Any, ...]:
    """Parses module names and paths. A Python caller may also pass modules, or the metrics themselves."""
    if isinstance(raw_value, str):
        return parse_names(raw_value)
    return tuple(raw_value) if isinstance(raw_value, list | tuple) else (raw_value,)


@dataclass(frozen=True, kw_only=True)
class AnalysisSettings:
    metric_modules: tuple[Any, ...] = declare_setting(
        _parse_metric_modules, "", "Python files or modules that declare custom metrics."
    )
    catalogue: str | None = declare_setting(
        make_optional_parser("none", make_text_parser("FILE")), "none", "A file of items with tags or embeddings."
    )
    catalogue_topic: str | None = declare_setting(
        make_optional_parser("none", make_text_parser("TOPIC")), "none", "A compacted Kafka topic of catalogue items."
    )
    catalogue_fields: dict[str, str] = declare_setting(
        parse_field_paths, "", "The catalogue's paths of item_id, title, tags and embedding."
    )
    catalogue_columns: tuple[str, ...] = declare_setting(
        parse_column_names, "", "The names of the columns of a catalogue with no header."
    )
    tag_separator: str | None = declare_setting(
        make_optional_parser("auto", parse_separator),
        "auto",
        "The separator between tags that are stored in one string.",
    )
    control: str | None = declare_setting(
        make_optional_parser("none", make_text_parser("VARIANT")),
        "none",
        "The variant that the others are compared with.",
    )
    variant_label: str = declare_setting(
        make_text_parser("LABEL"), "model", "The label that names the variant in a comparison."
    )
