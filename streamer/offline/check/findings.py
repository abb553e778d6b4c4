"""The entry point of `streamer check`: samples the input, and prints the findings and the warnings."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from streamer.errors import NoValidRowsError, StreamerError
from streamer.formats import errors
from streamer.formats.files.event_files import EventFiles
from streamer.formats.mapping.layout import SETTING_PREFIXES
from streamer.messages import Suggestion, UserMessage
from streamer.model.events import STREAMS
from streamer.offline.check.join_findings import print_join_findings
from streamer.offline.check.mapping import (
    Sampler,
    add_inferred_mappings,
    apply_suggestion,
    save_settings,
    search_suggestions,
)
from streamer.offline.check.sample import Sample, sample_files, sample_records
from streamer.offline.check.stream_findings import print_stream_findings
from streamer.offline.input_files import open_input_files
from streamer.offline.printer import Printer
from streamer.offline.summary import print_input_stats, print_turnover
from streamer.settings import Settings

_FIXES_BY_REASON = {
    errors.NOT_JSON: "for Avro or Protobuf set schema_registry",
    errors.UNDECODABLE: "check schema_registry",
    errors.MALFORMED_ROW: "check delimiter, and the quotes in the file",
    errors.MISSING_FIELD: "map the field in {prefix}_fields, or exclude such messages with {prefix}_filter",
    errors.WRONG_TYPE: "map the path of the value in {prefix}_fields",
    errors.UNREADABLE_TIME: "set time_format",
    errors.IMPOSSIBLE_TIME: "map timestamp in {prefix}_fields, or set time_format for a date such as 20260304",
}


def check_input(
    settings: Settings,
    interaction_patterns: Sequence[str],
    recommendation_patterns: Sequence[str],
    sample_size: int,
    config_path: Path | None = None,
) -> None:
    """Checks the files, or the topics if no file is named. Raises NoValidRowsError if a stream gives no event.

    With `config_path`, applies the input settings that it would otherwise suggest, and saves the settings there.
    """
    printer = Printer()
    with ExitStack() as stack:
        if interaction_patterns or recommendation_patterns:
            inputs = stack.enter_context(open_input_files(settings, interaction_patterns, recommendation_patterns))
            sampler = _make_file_sampler(inputs)
        else:
            sampler = _make_topic_sampler(settings, sample_size)
        suggestions = search_suggestions(sampler, settings)
        if config_path:
            settings = functools.reduce(apply_suggestion, suggestions, settings)
            suggestions = []
        warnings = list(map(_describe_suggestion, suggestions))
        try:
            sample = sampler(settings, sample_size)
        except StreamerError:
            for warning in warnings:
                printer.print_warning(warning)
            raise
        warnings += _print_findings(printer, sample, settings)
    for warning in warnings:
        printer.print_warning(warning)
    if empty_streams := sorted(stream for stream in sample.streams if not sample.stats[stream].accepted_count):
        raise NoValidRowsError(f"no {' and no '.join(empty_streams)} could be read")
    if config_path:
        save_settings(add_inferred_mappings(sample, settings), config_path)
        printer.print_line(f"Saved the mapping in {config_path}. Use it with --config.")
    elif not warnings:
        printer.print_line("Nothing to change.")


def _make_file_sampler(inputs: Sequence[EventFiles]) -> Sampler:
    def read_sample(settings: Settings, sample_size: int) -> Sample:
        return sample_files([files.copy_with_settings(settings) for files in inputs], sample_size)

    return read_sample


def _make_topic_sampler(settings: Settings, max_sample_size: int) -> Sampler:
    """Fetches the latest records once. The returned sampler decodes them again under each trial's settings."""
    from streamer.kafka.sampling import sample_latest_records

    topics = sorted({*settings.interactions_topic, *settings.recommendations_topic})
    records_by_partition = sample_latest_records(settings, topics, max_sample_size)

    def read_sample(trial_settings: Settings, sample_size: int) -> Sample:
        latest_records = {partition: records[-sample_size:] for partition, records in records_by_partition.items()}
        return sample_records(trial_settings, latest_records)

    return read_sample


def _print_findings(printer: Printer, sample: Sample, settings: Settings) -> list[str]:
    """Prints the findings for each stream and for their join. Returns the warnings."""
    zone_offset = sample.stats.zone_offset_detector.detect_offset()
    warnings: list[str] = [zone_offset.warning] if zone_offset else list(_describe_repairs(sample))
    for stream in STREAMS:
        if stream in sample.streams:
            print_input_stats(printer, sample.stats, [stream])
            warnings += _describe_rejections(sample, stream)
            warnings += print_stream_findings(printer, sample, stream, settings)
            printer.print_line()
    has_zone_offset = bool(zone_offset and not zone_offset.is_repaired)
    warnings += print_join_findings(printer, sample, settings, has_zone_offset)
    return warnings + print_turnover(printer, sample.stats, settings)


def _describe_rejections(sample: Sample, stream: str) -> Iterator[str]:
    stats = sample.stats[stream]
    for reason, count in stats.rejected_by_reason.most_common():
        fix = _FIXES_BY_REASON.get(reason, "fix the producer").format(prefix=SETTING_PREFIXES[stream])
        yield f"{count:,} of the {stream} are rejected as {reason}: {fix}"
    if stats.skipped_count and not stats.accepted_count:
        yield f"all {stream} are skipped: check format, {SETTING_PREFIXES[stream]}_filter and ignore_events"


def _describe_repairs(sample: Sample) -> Iterator[str]:
    for stream, stats in sample.stats.items():
        if stats.repaired_by_reason["future_time"] > stats.accepted_count / 100:
            yield (
                f"over 1% of the {stream} have a timestamp after that of their Kafka record: check the producer's "
                "clock, and input_timezone"
            )


def _describe_suggestion(suggestion: Suggestion) -> str:
    if suggestion.setting == "format":
        return UserMessage(t"the messages match a preset: give {suggestion}")
    return UserMessage(t"more of the input can be read with {suggestion}")
