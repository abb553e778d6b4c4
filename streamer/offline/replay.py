"""`streamer replay`: scores a finished log, writes the requested outputs and prints a summary."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import orjson

from streamer.diagnostics.join_coverage import detect_id_mismatches
from streamer.model.drift import Alert
from streamer.offline.file_run import run_files
from streamer.offline.input_files import open_input_files
from streamer.offline.input_stats import InputStats
from streamer.offline.outputs import ScoreWriter, open_outputs
from streamer.offline.printer import Printer
from streamer.offline.requirements import enforce_requirements, parse_requirements
from streamer.offline.summary import print_input_stats, print_join_warnings, print_report, print_turnover
from streamer.settings import Settings
from streamer.web.exposition import render_exposition
from streamer.web.standalone import render_standalone_page


def replay_log(
    settings: Settings,
    interaction_patterns: Sequence[str],
    recommendation_patterns: Sequence[str],
    output_paths: Mapping[str, Path | None],
    requirement_texts: Sequence[str] = (),
) -> None:
    """`output_paths` is keyed by flag, such as `--scores`. `requirement_texts` holds the values of `--require`.

    If a requirement is not met, raises RequirementNotMetError after the outputs and the summary are written.
    """
    requirements = parse_requirements(requirement_texts, settings)
    with ExitStack() as stack:
        inputs = stack.enter_context(open_input_files(settings, interaction_patterns, recommendation_patterns))
        input_paths = [path for files in inputs for path in files.paths]
        if settings.catalogue:
            input_paths.append(Path(settings.catalogue))
        outputs = stack.enter_context(open_outputs(output_paths, input_paths))
        sinks = [
            stack.enter_context(closing(ScoreWriter(outputs[flag], settings, is_per_item=flag == "--item-scores")))
            for flag in ("--scores", "--item-scores")
            if flag in outputs
        ]
        runner, stats, alerts, timeline = run_files(
            settings,
            inputs,
            _compute_final_watermark,
            settle_open_lists=True,
            sinks=sinks,
            record_timeline="--report" in outputs,
        )
        report = runner.build_report()
        stats.raise_if_stream_missing(inputs)
        stats.check_join(report, settings)

        zone_offset = stats.zone_offset_detector.detect_offset()
        samples = stats.build_metric_samples()
        samples["id_mismatch"] = {
            (kind,): float(is_mismatched) for kind, is_mismatched in detect_id_mismatches(report).items()
        }
        if "--metrics" in outputs:
            outputs["--metrics"].write_bytes(render_exposition(report, samples))
        if "--alerts" in outputs:
            outputs["--alerts"].write_bytes(b"".join(map(_encode_alert_line, alerts)))
        if timeline:
            document = runner.call_with_engine(
                lambda engine: render_standalone_page(engine, report, samples, timeline, alerts, zone_offset)
            )
            outputs["--report"].write_bytes(document.encode())

    printer = Printer(use_stderr=any(output.is_stream for output in outputs.values()))
    print_input_stats(printer, stats, {stream for files in inputs for stream in files.streams})
    turnover_warnings = print_turnover(printer, stats, settings)
    print_report(printer, report, alerts, settings)
    for warning in turnover_warnings:
        printer.print_warning(warning)
    if zone_offset:
        printer.print_warning(zone_offset.warning)
    print_join_warnings(printer, stats, report)
    enforce_requirements(requirements, report, settings, printer)


def _compute_final_watermark(stats: InputStats) -> int:
    """Returns the lowest watermark that applies every event read so far."""
    return max(stream_stats.last_timestamp for stream_stats in stats.values()) + 1


def _encode_alert_line(alert: Alert) -> bytes:
    fields = {
        "timestamp": alert.time,
        **alert.labels,
        "metric": alert.metric,
        "state": alert.state,
        "value": alert.value,
        "expected": alert.expected,
        "severity": alert.severity,
    }
    if deploy := alert.preceding_deploy:
        fields["preceding_deploy"] = {"timestamp": deploy.time, "labels": deploy.labels, "version": deploy.version}
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
