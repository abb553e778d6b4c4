"""`score` and `explain`, which run a complete log through a new engine."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, overload

import numpy as np

from streamer.api.adapters import is_frame, is_frame_from
from streamer.api.event_log import EventLog, read_event_log
from streamer.api.inputs import (
    CatalogueSource,
    Frame,
    Rows,
    TimestampLike,
    build_api_engine,
    format_errors_with_keywords,
    issue_warning,
    warn_about_failures,
    warn_about_oversized_lists,
)
from streamer.columnar.columns import NamedColumns
from streamer.columnar.hashing import compute_fingerprints, encode_dictionary
from streamer.diagnostics.join_coverage import TRAFFIC_COLUMNS, StreamSummary, check_join
from streamer.diagnostics.labels import find_unknown_labels
from streamer.engine.explain import add_feedback
from streamer.errors import UsageError
from streamer.event_time.list_assembly import assemble_all_lists
from streamer.formats.output.scores import build_arrow_table, build_list_columns, build_score_rows
from streamer.model.events import LABEL_SEPARATOR, RecommendationBatch
from streamer.model.explanation import Explanation
from streamer.model.report import Scores, StepResult
from streamer.runtime.runner import Runner


@overload
def score[FrameType: Frame](
    interactions: Rows,
    recommendations: FrameType,
    *,
    test: Rows | None = None,
    catalogue: CatalogueSource | None = None,
    served_at: TimestampLike | None = None,
    **settings: Any,
) -> FrameType: ...
@overload
def score(
    interactions: Rows,
    recommendations: Rows,
    *,
    test: Rows | None = None,
    users: Iterable[Any] | None = None,
    catalogue: CatalogueSource | None = None,
    served_at: TimestampLike | None = None,
    **settings: Any,
) -> Any: ...
def score(
    interactions: Rows,
    recommendations: Rows,
    *,
    test: Rows | None = None,
    users: Iterable[Any] | None = None,
    catalogue: CatalogueSource | None = None,
    served_at: TimestampLike | None = None,
    **settings: Any,
) -> Any:
    """Computes every enabled metric of every list in a log, as `streamer replay` does.

    Each list is scored against the interactions before it, and is credited with those in its `feedback_window`.

    With `test`, or if neither input has timestamps, the call is an offline test: `interactions` is the training set,
    all lists come after it, and `history` defaults to "all". Without `test`, the feedback metrics then have no value.

    Args:
        interactions: A pandas or Polars DataFrame, an Arrow table, or dicts or named tuples, in any order. It may also
            be a dict or Series from each user to their items, or a SciPy sparse matrix of users by items.
        recommendations: The served lists, in any of those forms, or a top-k matrix of item ids with `users`.
        test: The test set, in any form of `interactions`. All of it counts as feedback, and nothing needs a timestamp.
        users: The user id of each row, if `recommendations` is a top-k matrix or an (ids, scores) pair of matrices.
        catalogue: The item attributes and embeddings: a file path, a frame or dicts.
        served_at: One timestamp for all lists: a datetime, a date string or an epoch number.
        **settings: Settings with the syntax of the settings file, such as `history="7d"` or `top_k=10`.

    Returns:
        A row for each list, in input order, with `request_id`, `user_id`, `timestamp` in epoch milliseconds, the
        labels and the metrics. A metric without a value is null. The result is a pandas or Polars DataFrame, an Arrow
        table or a list of dicts, to match `recommendations`. For a dict by user or a top-k matrix, it matches
        `interactions`. If each input row was one list, a pandas result keeps the input's index.

    Raises:
        StreamerError: A setting is invalid, a required column is missing, the input is ambiguous, every row of an
            input is rejected, or the ids or timestamps of the inputs do not match. `streamer.errors` has a subclass
            for each case.
        TypeError: An input has an unsupported type.

    Warns:
        InputWarning: Some rows were rejected or repaired, the inputs hardly match, or a custom metric failed.
    """
    with format_errors_with_keywords():
        log = read_event_log(
            interactions,
            recommendations,
            test=test,
            users=users,
            served_at=served_at,
            catalogue=catalogue,
            raw_settings=settings,
        )
    with Runner(build_api_engine(log.settings, catalogue, aggregates=False)) as runner:
        runner.buffer.add(log.interactions)
        # Lists settle in timestamp order, so each is tagged with its index in the input.
        lists = log.decoded_lists.lists
        scores = _score_lists(runner, replace(lists, source_tag=np.arange(len(lists), dtype=np.int32)))
        if not log.has_zone_offset:  # A wrong time zone explains a failed join, and has a separate warning.
            _check_join(log, scores, runner)
    if not log.has_feedback:
        scores = _withhold_feedback(scores)

    label_names = runner.settings.labels
    distinct_labels = encode_dictionary(scores.labels)[0]
    segments = [joined_labels.split(LABEL_SEPARATOR) for joined_labels in distinct_labels]
    for warning in find_unknown_labels(label_names, segments).values():
        issue_warning(warning)
    if (np.diff(scores.source_tag) < 0).any():
        scores = scores[np.argsort(scores.source_tag)]

    template = _choose_result_template(interactions, recommendations, log, is_top_k_matrix=users is not None)
    if not is_frame(template):
        return build_score_rows(scores, runner.plan, label_names)
    table = build_arrow_table(build_list_columns(scores, runner.plan, label_names))
    if is_frame_from("polars", template):
        return sys.modules["polars"].from_arrow(table)
    return _convert_to_pandas(table, scores, log) if is_frame_from("pandas", template) else table


def explain(
    interactions: Rows,
    recommendations: Rows,
    request_id: str | int | None = None,
    *,
    test: Rows | None = None,
    catalogue: CatalogueSource | None = None,
    served_at: TimestampLike | None = None,
    **settings: Any,
) -> Explanation:
    """Breaks the scores of one list in a log down by item.

    Args:
        interactions: The interactions or the training set, as for `score`.
        recommendations: The served lists, as for `score`. The same user's earlier lists affect `repeat_share`.
        request_id: The request id of the list to explain. It may be omitted if `recommendations` has only one list.
        test: The test set, as for `score`.
        catalogue: The item attributes and embeddings: a file path, a frame or dicts.
        served_at: One timestamp for all lists: a datetime, a date string or an epoch number.
        **settings: Settings with the syntax of the settings file, such as `history="7d"`.

    Returns:
        An Explanation, whose `scores` equal the list's row in the result of `score`. Printing it gives a table.

    Raises:
        StreamerError: No list or several lists match `request_id`, a setting is invalid, a required column is
            missing, the input is ambiguous, or every row of an input is rejected.
        TypeError: An input has an unsupported type.

    Warns:
        InputWarning: Some rows were rejected or repaired, or a custom metric failed.
    """
    with format_errors_with_keywords():
        log = read_event_log(
            interactions,
            recommendations,
            test=test,
            users=None,
            served_at=served_at,
            catalogue=catalogue,
            raw_settings=settings,
        )
    with Runner(build_api_engine(log.settings, catalogue, aggregates=False, item_scores=True)) as runner:
        all_lists = log.decoded_lists.lists
        target_list = _select_list(all_lists, request_id)
        serving_timestamp = int(target_list.time[0])
        runner.buffer.add(log.interactions)
        # repeat_share depends on the user's earlier lists.
        user_key = compute_fingerprints(target_list.user)[0]
        is_same_user = all_lists.user.is_present & (compute_fingerprints(all_lists.user) == user_key)
        runner.buffer.add(all_lists[is_same_user & (all_lists.time < serving_timestamp)])
        runner.advance_watermark(serving_timestamp)

        explanation = runner.explain_list(target_list)
        scores = _score_lists(runner, target_list)
        if not log.has_feedback:
            scores = _withhold_feedback(scores)
        # Earlier lists that were still open precede the target list in `scores`.
        return add_feedback(explanation, scores[len(scores) - 1 :], runner.plan)


def _select_list(rows: RecommendationBatch, request_id: str | int | None) -> RecommendationBatch:
    """Assembles the rows that have `request_id`, or all rows. Raises UsageError unless they form exactly one list."""
    if request_id is not None:
        rows = rows[np.array([row_request_id == str(request_id) for row_request_id in rows.request.tolist()], bool)]
    lists = assemble_all_lists(rows)
    if len(lists) != 1:
        condition = "" if request_id is None else f" with the request_id {request_id!r}"
        raise UsageError(
            f"recommendations holds {len(lists):,} lists{condition}: name one by its request_id, or pass only its rows"
        )
    return lists


def _score_lists(runner: Runner, lists: RecommendationBatch) -> Scores:
    """Adds `lists`, and advances the watermark until all have settled. Later interactions cannot change a score."""
    results: list[StepResult] = []
    runner.on_result = results.append
    runner.buffer.add(lists)
    runner.advance_watermark(int(lists.time.max(initial=0)) + runner.settings.settle_delay_ms + 1)
    warn_about_oversized_lists(runner.buffer.oversized_list_count)
    warn_about_failures(failure for result in results for failure in result.failures)
    return Scores.concat(
        [scores for result in results for scores in result.scores]
        or [Scores.empty(len(runner.plan.served.columns), len(runner.plan.settling.columns))]
    )


def _withhold_feedback(scores: Scores) -> Scores:
    """For a log that cannot have feedback: the feedback metrics and the items' `relevant` are NaN, instead of 0."""
    item_columns = dict(scores.items.values.arrays)
    if "relevant" in item_columns:
        item_columns["relevant"] = np.full(len(item_columns["relevant"]), np.nan)
    items = replace(scores.items, values=NamedColumns(item_columns))
    return replace(scores, settling=np.full_like(scores.settling, np.nan), items=items)


def _check_join(log: EventLog, scores: Scores, runner: Runner) -> None:
    """Warns, or raises StreamMismatchError, if the ids or the time ranges of the two streams do not match."""
    interaction_summary = StreamSummary()
    interaction_summary.add(log.interactions)
    list_summary = StreamSummary()
    list_summary.add(log.decoded_lists.lists)
    # This engine does not aggregate, so the traffic sums are computed from the scores.
    columns = {name: scores.served[:, runner.plan.served.columns.index(name)] for name in TRAFFIC_COLUMNS}
    traffic = {name: (np.nansum(column), np.count_nonzero(~np.isnan(column))) for name, column in columns.items()}
    feedback_counts = runner.build_report(work_budget=0).feedback
    with format_errors_with_keywords():
        for problem in check_join(interaction_summary, list_summary, traffic, feedback_counts, log.settings):
            issue_warning(problem.message)


def _choose_result_template(interactions: Any, recommendations: Any, log: EventLog, is_top_k_matrix: bool) -> Any:
    """Returns the input whose type the result of `score` has. Anything but a frame stands for a list of dicts."""
    if is_frame(recommendations):
        return recommendations
    if is_frame_from("pandas", log.list_rows):  # The lists were a pandas Series.
        return log.list_rows
    is_single_message = isinstance(log.list_rows, list) and log.list_rows[:1] and log.list_rows[0] is recommendations
    is_dict_by_user = isinstance(recommendations, Mapping) and not is_single_message
    return interactions if is_top_k_matrix or is_dict_by_user else None


def _convert_to_pandas(table: Any, scores: Scores, log: EventLog) -> Any:
    """Converts the Arrow table of `scores`. If each row of a pandas input was one list, it keeps that row's index."""
    frame = table.to_pandas(use_threads=False)
    if is_frame_from("pandas", log.list_rows):
        lists = log.decoded_lists.lists
        rejected_indices = [rejection.index_in_batch for rejection in log.decoded_lists.rejections]
        has_fragments = not np.isnan(lists.rank).all()
        if len(lists) + len(rejected_indices) == len(log.list_rows) and not has_fragments:
            frame.index = log.list_rows.index.delete(rejected_indices)[scores.source_tag]
    return frame
