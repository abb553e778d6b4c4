"""`Evaluator`: the worker's engine, with method calls in place of Kafka."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from streamer.api.adapters import convert_to_rows
from streamer.api.inputs import (
    CatalogueSource,
    Rows,
    TimestampLike,
    build_api_engine,
    decode_rows,
    format_errors_with_keywords,
    issue_warning,
    parse_settings,
    warn_about_failures,
    warn_about_oversized_lists,
)
from streamer.diagnostics.labels import find_missing_labels
from streamer.errors import UsageError
from streamer.formats.errors import TOO_LARGE
from streamer.formats.frames import DictDecoder
from streamer.formats.output.scores import build_score_rows
from streamer.model.drift import Alert
from streamer.model.events import INTERACTIONS, MIN_TIMESTAMP, RECOMMENDATIONS
from streamer.model.explanation import Explanation
from streamer.model.metrics import MetricFailure
from streamer.model.report import Difference, Report, StepResult
from streamer.runtime.aggregation import BatchedAggregation
from streamer.runtime.input_counts import LATE_SERIES, REJECTED_SERIES, InputCounts
from streamer.runtime.runner import Runner
from streamer.settings import Settings

_FAR_FUTURE_MS = 2**46  # With this as the current time, the decoder repairs no timestamp for being in the future.


class Evaluator:
    """Scores events incrementally, with rolling metric values, drift detection and A/B comparison.

    Added events are buffered, in any order, until `advance` moves the watermark past them. So add both streams of a
    period before advancing. The settings `lateness` and `idle_timeout` do not apply. An evaluator is not thread-safe.

    Args:
        catalogue: The item attributes and embeddings: a file path, a frame or dicts.
        **settings: Settings with the syntax of the settings file, such as `history="7d"` or `control="als"`.

    Raises:
        StreamerError: A setting is invalid, or the catalogue or a custom metric cannot be loaded.
    """

    def __init__(self, *, catalogue: CatalogueSource | None = None, **settings: Any) -> None:
        self._settings = parse_settings(settings, catalogue)
        engine = build_api_engine(self._settings, catalogue)
        self._aggregation = BatchedAggregation(engine)
        self._runner = Runner(engine, aggregation=self._aggregation)
        self._max_timestamp = MIN_TIMESTAMP  # of all added events
        self._counts_by_stream = {INTERACTIONS: InputCounts(), RECOMMENDATIONS: InputCounts()}
        self._decoders = {stream: DictDecoder(self._settings, frozenset([stream])) for stream in self._counts_by_stream}

    @property
    def clock(self) -> int | None:
        """The watermark in epoch milliseconds, or None until it first advances. All earlier events are applied."""
        watermark = self._runner.buffer.watermark
        return None if watermark == MIN_TIMESTAMP else watermark

    @property
    def alerts(self) -> list[Alert]:
        """The drift alerts so far, oldest first. There is one for each time that drift fired or resolved."""
        self._aggregation.flush()
        return self._aggregation.alerts

    @property
    def rejected(self) -> Counter[tuple[str, str]]:
        """The number of rejected rows, by (stream, reason)."""
        return Counter(
            {
                (stream, reason): row_count
                for stream, counts in self._counts_by_stream.items()
                for reason, row_count in counts.get_counts_by_reason(REJECTED_SERIES).items()
            }
        )

    @property
    def late(self) -> Counter[str]:
        """The number of events that were behind the watermark when they were added, by stream."""
        return +Counter({stream: counts[LATE_SERIES] for stream, counts in self._counts_by_stream.items()})

    def add_interactions(self, interactions: Rows) -> None:
        """Buffers interactions until the watermark passes them.

        A late interaction, which is behind the watermark, still enters the history, but changes no earlier score.

        Args:
            interactions: A frame, a dict or an iterable of dicts. Each interaction needs a timestamp.

        Raises:
            StreamerError: A required column is missing, the input is ambiguous, or every row is rejected.
            TypeError: `interactions` has an unsupported type.

        Warns:
            InputWarning: Some rows were rejected, repaired or late.
        """
        self._add_events(interactions, INTERACTIONS)

    def add_recommendations(self, recommendations: Rows) -> None:
        """Buffers recommendation lists until the watermark passes them.

        A late list, which is behind the watermark, is scored against the current state. If it is over an hour late,
        it is dropped.

        Args:
            recommendations: A frame, a dict or an iterable of dicts. Each list needs a timestamp.

        Raises:
            StreamerError: A required column is missing, the input is ambiguous, or every row is rejected.
            TypeError: `recommendations` has an unsupported type.

        Warns:
            InputWarning: Some rows were rejected, repaired or late.
        """
        self._add_events(recommendations, RECOMMENDATIONS)

    def advance(self, until: TimestampLike | None = None) -> list[dict[str, Any]]:
        """Advances the watermark, and applies the buffered events before it.

        Args:
            until: The new watermark: a datetime, a date string or an epoch number. The default is just after the
                latest added event.

        Returns:
            A dict for each list that settled during this call, with `request_id`, `user_id`, `timestamp`, the labels
            and the metrics. A list settles when the watermark passes the end of its `feedback_window`.

        Raises:
            StreamerError: `until` is not a valid timestamp.

        Warns:
            InputWarning: A list has too many items, or a custom metric failed.
        """
        watermark = self._max_timestamp + 1 if until is None else _parse_watermark(until, self._settings)
        return self._advance_watermark(watermark, is_final=False)

    def finish(self) -> list[dict[str, Any]]:
        """Applies all buffered events, and settles every open list with the feedback that it has so far.

        Returns:
            A dict for each list that settled during this call, as `advance` does.

        Warns:
            InputWarning: A list has too many items, or a custom metric failed.
        """
        return self._advance_watermark(self._max_timestamp + 1, is_final=True)

    def metrics(self, window: str | None = None) -> list[dict[str, Any]]:
        """Returns the mean of each metric in each segment.

        Args:
            window: One of the names in the `windows` setting, such as "1h". The default covers all lists so far.
                Coverage and the other exposure metrics are included only for a window.

        Returns:
            A dict for each segment, with its labels, its list count under `lists`, and the value of each metric or
            None.

        Raises:
            StreamerError: `window` is not in `windows`, or events were added but the watermark has never advanced.

        Warns:
            InputWarning: No list has a label, an item label or a shadow model that the settings name.
        """
        if window is not None and window not in self._settings.windows:
            raise UsageError(f"the window {window!r} is not among windows: {', '.join(self._settings.windows)}")
        report = self.report()
        for warning in find_missing_labels(report).values():
            issue_warning(warning)
        plan = self._runner.plan
        rows: list[dict[str, Any]] = []
        for segment in report.segments:
            if window is None:
                list_count = segment.lists
                means = {name: total / count if count else None for name, (total, count) in segment.totals.items()}
            else:
                list_count = segment.rolling_lists[window]
                means = {
                    name: segment.rolling[window].get(name) for name in (*plan.list_metrics, *plan.exposure_metrics)
                }
            rows.append({**segment.labels, "lists": list_count, **means})
        return rows

    def differences(self) -> tuple[Difference, ...]:
        """Compares each variant with the `control` setting.

        Returns:
            A Difference for each variant and metric that has enough lists for a confidence interval. Its `value` is
            the variant's mean minus the control's, and `low` and `high` bound an always-valid 95% interval.

        Raises:
            StreamerError: `control` is not set, or events were added but the watermark has never advanced.
        """
        if not self._settings.control:
            raise UsageError("differences() needs the control setting, as in Evaluator(control='als')")
        return self.report().differences

    def report(self) -> Report:
        """Returns an immutable Report of everything that a worker would export at the current watermark.

        Raises:
            StreamerError: Events were added, but the watermark has never advanced.
        """
        self._check_has_advanced()
        return self._runner.build_report()

    def explain(self, items: Iterable[str | int], user_id: str | int | None = None) -> Explanation:
        """Scores a hypothetical list at the current watermark, item by item. The list is not recorded.

        Args:
            items: The item ids, best first.
            user_id: The user to whom the list would be served. The default is an anonymous user.

        Returns:
            An Explanation without feedback. Printing it gives a table.

        Raises:
            StreamerError: The list is invalid, or the watermark has never advanced.
            TypeError: `items` is a string.
        """
        self._check_has_advanced()
        if isinstance(items, str):
            raise TypeError("items must be an iterable of ids, not a string")
        message = {"items": list(items), "user_id": user_id, "timestamp": self.clock}
        native_settings = Settings(labels=self._settings.labels, padding=self._settings.padding)
        return self._runner.explain_list(decode_rows([message], RECOMMENDATIONS, native_settings).lists)

    def _check_has_advanced(self) -> None:
        if self.clock is None and len(self._runner.buffer):
            raise UsageError("no event has been applied yet: call advance() or finish() first")

    def _add_events(self, source: Rows, stream: str) -> None:
        rows, settings = convert_to_rows(source, stream, self._settings)
        decoded = decode_rows(rows, stream, settings, decoder=self._decoders[stream])
        events = decoded.get_events(stream)
        admission = self._runner.buffer.add(events)
        counts = self._counts_by_stream[stream]
        counts.add_decoded(decoded, stream)
        counts.add_admission(admission)
        self._max_timestamp = int(events.time.max(initial=self._max_timestamp))

        late_effect = "affect only later scores" if stream == INTERACTIONS else "are scored against the current state"
        dropped_effect = "are not scored, because they are over an hour late"
        for event_count, effect in ((admission.late_count, late_effect), (admission.dropped_count, dropped_effect)):
            if event_count:
                issue_warning(
                    f"{event_count:,} {stream} came behind the watermark and {effect}: "
                    "add both streams before advancing"
                )

    def _advance_watermark(self, watermark: int, is_final: bool) -> list[dict[str, Any]]:
        """Returns a dict of scores for each list that settled."""
        rows: list[dict[str, Any]] = []
        failures: list[MetricFailure] = []
        plan = self._runner.plan
        label_names = self._settings.labels

        def on_result(result: StepResult) -> None:
            rows.extend(row for scores in result.scores for row in build_score_rows(scores, plan, label_names))
            failures.extend(result.failures)

        self._runner.on_result = on_result
        if watermark > MIN_TIMESTAMP + 1:  # Otherwise no event has been added.
            previous_oversized_count = self._runner.buffer.oversized_list_count
            self._runner.advance_watermark(watermark, is_final)
            oversized_count = self._runner.buffer.oversized_list_count - previous_oversized_count
            warn_about_oversized_lists(oversized_count)
            self._counts_by_stream[RECOMMENDATIONS].update([f"{REJECTED_SERIES} {TOO_LARGE}"] * oversized_count)
        warn_about_failures(failures)
        return rows


def _parse_watermark(until: TimestampLike, settings: Settings) -> int:
    """Returns `until` in epoch milliseconds. It is parsed like the timestamp of an event."""
    decoder = DictDecoder(Settings(input_timezone=settings.input_timezone), frozenset([RECOMMENDATIONS]))
    decoded = decoder.decode([{"items": [], "timestamp": until}], now_ms=_FAR_FUTURE_MS)
    if decoded.rejections:
        with format_errors_with_keywords():
            raise UsageError(t"cannot advance until {until!r}: {decoded.rejections[0].cause}")
    return int(decoded.lists.time[0])
