"""Splits an incident's deviation, which is its value minus its expected value, into three parts that add up to it.

- *Traffic*, for all models together, comes from observations moving between models.
- *Popularity*, for novelty, comes from the same items being known to more or fewer users.
- *Items* is the remainder, and comes from what the models serve.

Each part compares a period before the onset with the period that the incident's value covers.
"""

import math
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, Record
from streamer.engine.aggregate.partial import ItemExposure
from streamer.engine.aggregate.reference_exposure import ReferenceExposure
from streamer.engine.drift.observations import SUM_NAMES
from streamer.engine.drift.prefix_sums import get_prefix_sum, summarize_since
from streamer.engine.drift.registry import MODEL_LABEL, MonitoredSeries
from streamer.engine.drift.series import HOURLY_RING_SIZE, STATE_NORMAL
from streamer.engine.drift.thresholds import POPULATION_METRIC
from streamer.engine.drift.time_units import MINUTES_PER_HOUR, MINUTES_PER_WEEK
from streamer.engine.drift.windows import FIRST_SLOW_WINDOW, WINDOW_MIN_MINUTES
from streamer.model.drift import Cause
from streamer.settings.values import MINUTE_MS

# A change in a share gets a remark if it is significant, and at least this large.
REMARK_Z_SCORE = 3
MIN_COLD_SHARE_RISE = 0.05
MIN_MODEL_SHARE_CHANGE = 0.1

_COLD_SHARE_REMARKS = {
    "cold_item_share_sum": "Cold items went from {:.0%} to {:.0%} of what is served.",
    "no_history_count": "Lists for users with no history went from {:.0%} to {:.0%}.",
}
_BEFORE = 0
_CURRENT = 1

type _PeriodSums = dict[str, Array]  # for each of SUM_NAMES: [_BEFORE or _CURRENT]


class _Periods(NamedTuple):
    before_start_minute: int
    onset_minute: int  # The period before the incident ends here.
    current_start_minute: int


@np.errstate(all="ignore")  # A period may have no observations.
def explain_incident(
    monitored: MonitoredSeries, reference_exposure: ReferenceExposure, deviation: float, minute: int
) -> Cause:
    """Returns the cause of the open incident. `reference_exposure` must have been fed up to `minute`."""
    series = monitored.record
    if monitored.metric == POPULATION_METRIC:
        return _explain_population_incident(series, deviation)

    periods = _select_periods(series)
    remarks = _describe_cold_share_rises(_sum_periods(series, periods))

    now = minute * MINUTE_MS
    exposure_before, exposure_remarks = _select_exposure_before(monitored, reference_exposure, periods, now)
    current_exposure = reference_exposure.sum_period(
        monitored.segments, periods.current_start_minute * MINUTE_MS, now, now
    )
    item_shifts, surprisal_change = reference_exposure.compare_periods(exposure_before, current_exposure)
    from_popularity = surprisal_change * series["thresholds"]["is_surprisal"]

    from_traffic, traffic_remarks = _estimate_traffic_effect(monitored, periods)
    return Cause(
        items=item_shifts,
        from_items=deviation - from_popularity - from_traffic,
        from_popularity=from_popularity,
        from_traffic=from_traffic,
        remarks=(*remarks, *exposure_remarks, *traffic_remarks),
    )


def _explain_population_incident(population: Record, deviation: float) -> Cause:
    log_ratio = math.log(population["value"] / population["expected"])
    remark = (
        f"The number of users is {math.expm1(log_ratio):+.0%} off, which alone moves novelty by {log_ratio:+.2f} nats."
    )
    return Cause(items=(), from_items=0, from_popularity=deviation, from_traffic=0, remarks=(remark,))


def _select_periods(series: Record) -> _Periods:
    """The period before the onset is the preceding span that detected the incident, or else a week."""
    current_start_minute = int(series["value_start_minute"])
    if series["state"] == STATE_NORMAL:  # Only the bounds rule fires.
        onset_minute = min(current_start_minute, int(series["bound_crossing_minute"]))
        before_start_minute = onset_minute - MINUTES_PER_WEEK
    else:
        onset_minute = int(series["onset_minute"])
        before_start_minute = int(series["reference_start_minute"]) or onset_minute - MINUTES_PER_WEEK
    return _Periods(before_start_minute, onset_minute, current_start_minute)


def _sum_periods(series: Record, periods: _Periods) -> _PeriodSums:
    """Sums the observations of both periods. The earlier one is rounded down to whole hours, and has at least one."""
    onset_hour = periods.onset_minute // MINUTES_PER_HOUR
    start_hour = min(periods.before_start_minute // MINUTES_PER_HOUR, onset_hour - 1)
    hourly_sums = series["hourly_sums"][np.arange(start_hour, onset_hour) % HOURLY_RING_SIZE]
    hourly_matrix = hourly_sums.view(np.float32).reshape(len(hourly_sums), -1)  # SUM_NAMES are its first columns.
    sums_before = hourly_matrix[:, : len(SUM_NAMES)].sum(axis=0)

    start = get_prefix_sum(series, summarize_since(series, periods.current_start_minute).start_tick)["sums"]
    end = get_prefix_sum(series, series["tick_count"])["sums"]
    return {
        name: np.array([sum_before, end[name] - start[name]])
        for name, sum_before in zip(SUM_NAMES, sums_before, strict=True)
    }


def _describe_cold_share_rises(sums: _PeriodSums) -> list[str]:
    """Tests each share with the binomial standard error √(p · (1 − p) / n), where p is the share before."""
    remarks = []
    for name, template in _COLD_SHARE_REMARKS.items():
        share_before, current_share = sums[name] / sums["count"]
        standard_error = np.sqrt(abs(share_before - share_before**2) / sums["count"][_CURRENT])
        if current_share - share_before > max(REMARK_Z_SCORE * standard_error, MIN_COLD_SHARE_RISE):
            remarks.append(template.format(share_before, current_share))
    return remarks


def _select_exposure_before(
    monitored: MonitoredSeries, reference_exposure: ReferenceExposure, periods: _Periods, now: int
) -> tuple[ItemExposure, list[str]]:
    """Returns the item exposure from before the incident, and a remark if it comes from an earlier week."""
    series = monitored.record
    start = periods.before_start_minute * MINUTE_MS
    onset = periods.onset_minute * MINUTE_MS
    exposure = reference_exposure.sum_period(monitored.segments, start, onset, now)

    detection_minutes = series["state_start_minute"] - periods.onset_minute
    is_slow_shift = not series["reference_start_minute"] and detection_minutes >= WINDOW_MIN_MINUTES[FIRST_SLOW_WINDOW]
    if is_slow_shift or not len(exposure):
        earlier_week_exposure = reference_exposure.sum_oldest_summary(monitored.segments, onset)
        if len(earlier_week_exposure):
            return earlier_week_exposure, ["The items are compared with those of a day up to two weeks ago."]
    if not len(exposure):  # A new model is compared with its siblings.
        segments = [segment for sibling in monitored.rollout_series for segment in sibling.segments]
        exposure = reference_exposure.sum_period(segments or monitored.segments, start, onset, now)
    return exposure, []


def _estimate_traffic_effect(monitored: MonitoredSeries, periods: _Periods) -> tuple[float, list[str]]:
    """Returns the mix effect of a Kitagawa decomposition, and a remark for each model whose share has changed much.

        effect = Σ over models of (current share − share before) · (mean before + current mean) / 2

    A model with observations in only one period counts at its mean in that period.
    """
    members = monitored.get_group_members() if monitored.record["is_group"] else []
    if len(members) < 2:
        return 0.0, []
    member_sums = [_sum_periods(member.record, periods) for member in members]
    counts = np.transpose([sums["count"] for sums in member_sums])  # [period, model]
    value_sums = np.transpose([sums["value_sum"] for sums in member_sums])
    period_counts = counts.sum(axis=1, keepdims=True)
    if not period_counts.all():
        return 0.0, []
    shares = counts / period_counts

    # The standard error of a share is at most 0.5 / √n.
    significant_change = REMARK_Z_SCORE * 0.5 / math.sqrt(counts[_CURRENT].sum())
    min_share_change = max(MIN_MODEL_SHARE_CHANGE, significant_change)
    remarks = [
        f"The model {member.labels[MODEL_LABEL]} went from {share_before:.0%} to {current_share:.0%} of what is served."
        for member, share_before, current_share in zip(members, shares[_BEFORE], shares[_CURRENT], strict=True)
        if abs(current_share - share_before) >= min_share_change
    ]

    means = value_sums / np.maximum(counts, 1e-12)
    observed_period_counts = np.maximum((counts > 0).sum(axis=0), 1)
    midpoint_means = means.sum(axis=0) / observed_period_counts
    return float((shares[_CURRENT] - shares[_BEFORE]) @ midpoint_means), remarks
