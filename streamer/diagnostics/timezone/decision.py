"""Decides whether the streams have an offset now, or only the events of a few hosts or users do.

A sequential test compares the signs for a candidate offset with those for no offset. It reads them from the latest one
backwards, until one hypothesis leads by more than chance allows. It runs twice, in the reading order of the clicks and
in that of the lists, and both runs must accept the offset: the latest events of one stream may all come from one log
shipper, or from one host with a wrong clock.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.diagnostics.timezone.lag import QUARTER_HOUR_MS, PairLags, SignedClicks
from streamer.diagnostics.timezone.sample import SampledRows
from streamer.settings.values import HOUR_MS

# The lead, in standard deviations, at which a hypothesis is accepted. With no opposing sign, that takes z² signs.
_OFFSET_Z_THRESHOLD = 6
_NO_OFFSET_Z_THRESHOLD = 4
_MIN_MEAN_SIGN = 0.15  # Among very many signs, a slight bias would reach the z threshold.
_MIN_SUPPORT_RATIO = 2  # of the sum of signs for the offset to that for no offset
_MIN_RELATIVE_MATCH_RATE = 2 / 3
_MIN_USER_COUNT = 5
_MAX_CANDIDATE_COUNT = 3
_MAX_OFFSET_QUARTERS = 26 * HOUR_MS // QUARTER_HOUR_MS  # No two zones are further apart.
# Several accepted offsets are ranked over this many times as many recent clicks as the quickest test has read.
_RANKING_WINDOW_FACTOR = 10


class AcceptedOffset(NamedTuple):
    quarter: int  # The lag of the clicks behind their lists, in quarters of an hour.
    evidence: SignedClicks  # The positive signs that the test has read.


class _RowAges(NamedTuple):
    clicks: Array
    lists: Array


def find_offsets(clicks: SampledRows, lists: SampledRows, is_finished_log: bool) -> list[AcceptedOffset] | None:
    """Returns the accepted offsets, best first. The list is empty if the clocks agree. None means inconclusive."""
    if not len(clicks) or not len(lists):
        return None
    lags = PairLags(clicks, lists)
    ages = _RowAges(clicks.estimate_ages(), lists.estimate_ages())
    no_offset_signs = lags.compute_signs(0)
    signs_by_quarter = {
        quarter: lags.compute_signs(quarter)
        for quarter in lags.find_quarters(min_pair_count=_OFFSET_Z_THRESHOLD**2)
        if 1 < abs(quarter) <= _MAX_OFFSET_QUARTERS  # A lag of one quarter is an ordinary slow click.
    }
    # With no candidate, the test still runs with no signs for an offset, so that it can find that the clocks agree.
    signs_by_quarter = signs_by_quarter or {0: no_offset_signs[:0]}
    candidates = sorted(signs_by_quarter, key=lambda quarter: -signs_by_quarter[quarter].sign.sum())
    results = {
        quarter: _run_sequential_test(
            signs_by_quarter[quarter], no_offset_signs, clicks.user_key, ages, is_finished_log
        )
        for quarter in candidates[:_MAX_CANDIDATE_COUNT]
    }
    accepted = [AcceptedOffset(quarter, evidence) for quarter, evidence in results.items() if evidence]
    if not accepted:
        return None if results[candidates[0]] is None else []

    min_test_length = min(ages.clicks[offset.evidence.click_index].max() for offset in accepted)
    is_recent_click = ages.clicks <= _RANKING_WINDOW_FACTOR * min_test_length

    def sum_recent_signs(offset: AcceptedOffset) -> int:
        signs = signs_by_quarter[offset.quarter]
        return int(signs.sign[is_recent_click[signs.click_index]].sum())

    return sorted(accepted, key=sum_recent_signs, reverse=True)


def _run_sequential_test(
    offset_signs: SignedClicks, no_offset_signs: SignedClicks, user_keys: Array, ages: _RowAges, is_finished_log: bool
) -> SignedClicks | None:
    """Returns the evidence if the offset is accepted, an empty batch if it is rejected, and None if inconclusive.

    In a finished log, the offset is also accepted if it leads over all the signs.
    """
    observations = SignedClicks.concat([offset_signs, no_offset_signs])
    evidence_indices = []
    for row_ages, row_indices in ((ages.clicks, observations.click_index), (ages.lists, observations.list_index)):
        order = row_ages[row_indices].argsort()  # latest first
        is_about_offset = order < len(offset_signs)
        users = user_keys[observations.click_index[order]]
        offset_support = observations.sign[order] * is_about_offset
        no_offset_support = observations.sign[order] * ~is_about_offset
        is_accepted = _has_significant_lead(offset_support, no_offset_support, users, _OFFSET_Z_THRESHOLD)
        is_rejected = _has_significant_lead(no_offset_support, offset_support, users, _NO_OFFSET_Z_THRESHOLD)
        if is_finished_log and is_accepted[-1:].any():
            return offset_signs[offset_signs.sign > 0]
        is_accepted &= offset_support.cumsum() >= _MIN_SUPPORT_RATIO * no_offset_support.cumsum()
        # If the latest rows have far fewer matches than all rows, the matches of the others have not been read yet.
        recent_match_rates = offset_support.cumsum() / row_ages[row_indices[order]]
        is_accepted &= recent_match_rates >= _MIN_RELATIVE_MATCH_RATE * observations.sign.sum() / len(row_ages)
        is_decided = is_accepted | is_rejected
        if is_decided.any():
            stop_index = is_decided.argmax()
            if is_rejected[stop_index]:
                return offset_signs[:0]
            evidence_indices.append(order[: stop_index + 1][offset_support[: stop_index + 1] > 0])
    return observations[evidence_indices[0]] if len(evidence_indices) == len(ages) else None


def _has_significant_lead(signs: Array, rival_signs: Array, users: Array, z_threshold: int) -> Array:
    """Returns, after each observation, whether the hypothesis with `signs` leads its rival.

    Each observation has a sign in one of the two arrays, and 0 in the other. After n observations, the lead is
    sum(signs) - max(sum(rival_signs), 0), and must reach z_threshold * sqrt(n), with support from several users.
    """
    sign_sums = signs.cumsum()
    leads = sign_sums - np.maximum(rival_signs.cumsum(), 0)
    is_significant = leads >= z_threshold * np.sqrt(np.arange(len(signs)) + 1)
    has_effect_size = sign_sums >= _MIN_MEAN_SIGN * abs(signs).cumsum()
    positive_indices = np.flatnonzero(signs > 0)
    _, first_indices = np.unique(users[positive_indices], return_index=True)
    is_new_user = np.zeros(len(signs), bool)
    is_new_user[positive_indices[first_indices]] = True
    has_enough_users = is_new_user.cumsum() >= min(_MIN_USER_COUNT, len(np.unique(users)))
    return np.asarray(is_significant & has_effect_size & has_enough_users)
