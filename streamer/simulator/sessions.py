"""Generates the events of the sessions that start in one block of time.

A block depends only on the seed, its start time and the incidents, and incidents consume no random numbers. So an
incident changes nothing before its start, and a run with an incident can be compared with the same run without it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray, StringArray, make_empty_string_lists
from streamer.model.events import LABEL_SEPARATOR, RELEVANT, InteractionBatch, RecommendationBatch
from streamer.settings.values import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from streamer.simulator.incidents import (
    BestsellerFallback,
    Crawler,
    Decay,
    Echo,
    FallbackTraffic,
    FewerClicks,
    Incident,
    NoveltyShift,
    Rename,
    Stall,
)
from streamer.simulator.traffic_profile import TrafficProfile

_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_ID_BYTES = 18  # a prefix, 16 hexadecimal digits and the terminating zero
_HISTORY_MS = 30 * DAY_MS  # The sizes of incidents assume the default of the `history` setting.
_SERIAL_BITS = 20  # A generated id is a block's start time, shifted left by this, plus a serial number.
_SINUSOID_COUNT = 12  # The slow, aperiodic variation of novelty is a sum of sinusoids with random periods.
_VIEW_PHASE_MS = 20 * SECOND_MS  # A session's views fall within this duration.
_MATCHING_VIEW_SHARE = 0.6  # the share of views that match the user's taste


class _Sessions(NamedTuple):
    time: Array
    user: Array
    persona: Array  # the returning user whose taste and model apply; a one-time visitor copies those of a random one
    viewed_items: Array  # [session, view]


class _Requests(NamedTuple):
    time: Array
    session_index: Array
    model_index: Array


class BlockGenerator:
    def __init__(self, seed: int, start_ms: int, shape: TrafficProfile) -> None:
        self._seed = seed
        self._start_ms = start_ms
        self._shape = shape
        rng = np.random.default_rng([seed, 0])
        visit_weights = rng.lognormal(0, shape.user_skew, shape.user_count)
        visit_probabilities = visit_weights / visit_weights.sum()
        self._visit_cdf = np.cumsum(visit_probabilities)
        # About 200 evenly spaced quantiles stand in for all users when the population size is estimated.
        self._visit_probability_quantiles = np.sort(visit_probabilities)[
            shape.user_count // 400 :: shape.user_count // 200 + 1
        ]
        self._taste_by_user = rng.integers(shape.taste_count, size=shape.user_count)
        self._model_by_user = rng.integers(len(shape.models), size=shape.user_count)
        self._novelty_factor_by_user = rng.normal(1, shape.user_novelty_std, shape.user_count)
        periods_ms = np.exp(rng.uniform(np.log(2 * HOUR_MS), np.log(5 * DAY_MS), (_SINUSOID_COUNT, 1)))
        self._angular_frequencies = 2 * np.pi / periods_ms
        self._phases = rng.uniform(0, 2 * np.pi, (_SINUSOID_COUNT, 1))
        self._item_ids = StringArray.from_strings([f"item-{rank + 1}" for rank in range(shape.item_count)])
        self._views_per_session = max(shape.list_length // 2, 1)

    def generate(
        self, start_ms: int, duration_ms: int, incidents: Sequence[Incident]
    ) -> tuple[InteractionBatch, RecommendationBatch]:
        """Returns the block's events. They are not sorted, and none is earlier than `start_ms`."""
        rng = np.random.default_rng([self._seed, 1, start_ms])
        sessions = self._generate_sessions(rng, start_ms, duration_ms)
        requests = self._generate_requests(rng, sessions)
        items = self._recommend_items(rng, sessions, requests, incidents)
        labels = self._assign_labels_and_apply_fallbacks(rng, items, requests, incidents)
        list_count = len(items)
        lists = RecommendationBatch(
            time=requests.time,
            user=_format_ids("u", sessions.user[requests.session_index]),
            request=_format_ids("r", (start_ms << _SERIAL_BITS) + np.arange(list_count)),
            labels=labels,
            items=RaggedArray(np.arange(list_count + 1) * self._shape.list_length, self._item_ids[items.ravel()]),
            margins=RaggedArray(np.zeros(list_count + 1, np.int64), np.empty(0)),
            rank=np.full(list_count, np.nan),
            source_tag=np.zeros(list_count, np.int32),
            item_labels=make_empty_string_lists(list_count),
        )

        batches = [
            self._generate_clicks(rng, sessions, requests, items, lists.request, incidents),
            self._generate_views(rng, sessions),
        ]
        for incident in incidents:
            if isinstance(incident, Crawler):
                batches.append(self._generate_crawl(incident, start_ms, duration_ms))
        interactions = InteractionBatch.concat(batches)
        for incident in incidents:
            if isinstance(incident, Stall):
                interactions = interactions[~incident.is_active(interactions.time)]
        return interactions, lists

    def _generate_sessions(self, rng: np.random.Generator, start_ms: int, duration_ms: int) -> _Sessions:
        """Samples session starts from an inhomogeneous Poisson process, by thinning one that has the peak rate."""
        shape = self._shape
        peak_factor = (1 + shape.daily_traffic_amplitude) * max(shape.weekend_traffic, 1)
        mean_session_count = shape.lists_per_minute / shape.lists_per_session * duration_ms / MINUTE_MS
        time = start_ms + rng.integers(duration_ms, size=rng.poisson(mean_session_count * peak_factor))
        time = time[rng.random(len(time)) * peak_factor < shape.compute_traffic_factor(time)]
        persona = self._visit_cdf.searchsorted(rng.random(len(time))).clip(max=shape.user_count - 1)
        one_time_user = (start_ms << _SERIAL_BITS) + np.arange(len(time))
        user = np.where(rng.random(len(time)) < shape.visitor_share, one_time_user, persona)
        ranks = shape.item_count ** rng.random((len(time), self._views_per_session)) - 1  # log-uniform
        matches_taste = rng.random(ranks.shape) < _MATCHING_VIEW_SHARE
        return _Sessions(time, user, persona, self._convert_ranks_to_items(ranks, persona, matches_taste))

    def _generate_requests(self, rng: np.random.Generator, sessions: _Sessions) -> _Requests:
        request_counts = rng.geometric(1 / self._shape.lists_per_session, len(sessions.time))
        session_index = np.arange(len(request_counts)).repeat(request_counts)
        first_request_index = request_counts.cumsum() - request_counts
        elapsed_ms = rng.integers(5 * SECOND_MS, 90 * SECOND_MS, len(session_index)).cumsum()
        time_in_session_ms = elapsed_ms - elapsed_ms[first_request_index][session_index]
        time = sessions.time[session_index] + _VIEW_PHASE_MS + time_in_session_ms
        return _Requests(time, session_index, self._model_by_user[sessions.persona[session_index]])

    def _recommend_items(
        self, rng: np.random.Generator, sessions: _Sessions, requests: _Requests, incidents: Sequence[Incident]
    ) -> Array:
        """Returns the items as [list, position]. Their popularity ranks are log-normal."""
        shape = self._shape
        persona = sessions.persona[requests.session_index]
        matrix_shape = len(requests.time), shape.list_length
        parameters = np.array(
            [(model.log_rank_mean, model.log_rank_std, model.personal_share) for model in shape.models]
        )
        log_rank_mean, log_rank_std, personal_share = parameters[requests.model_index].T

        novelty_factor = self._compute_novelty_factor(requests, persona, incidents)
        offset = self._estimate_surprisal_offset(requests.time)
        scaled_log_rank_mean = (log_rank_mean + offset) * novelty_factor - offset
        log_ranks = scaled_log_rank_mean[:, None] + log_rank_std[:, None] * rng.standard_normal(matrix_shape)
        ranks = np.exp(log_ranks).clip(max=shape.item_count - shape.taste_count - shape.list_length)
        matches_taste = rng.random(matrix_shape) < personal_share[:, None]
        items = np.sort(self._convert_ranks_to_items(ranks, persona, matches_taste))
        positions = np.arange(shape.list_length)
        items = np.maximum.accumulate(items - positions, axis=1) + positions  # A duplicate becomes the next item.
        items = rng.permuted(items, axis=1)
        for _, is_affected in self._select_incidents(incidents, Echo, requests):
            items[is_affected, : self._views_per_session] = sessions.viewed_items[requests.session_index[is_affected]]
        return items

    def _compute_novelty_factor(self, requests: _Requests, persona: Array, incidents: Sequence[Incident]) -> Array:
        """Returns each list's novelty relative to its model's mean: season × user × slow variation × incidents."""
        shape = self._shape
        time = requests.time
        sinusoids = np.sin(self._angular_frequencies * (time - self._start_ms) + self._phases)
        slow_variation = shape.slow_variation_std * np.sqrt(2 / _SINUSOID_COUNT) * sinusoids.sum(0)
        factor: Array = (
            shape.compute_novelty_factor(time) * self._novelty_factor_by_user[persona] * (1 + slow_variation)
        )
        for shift, is_affected in self._select_incidents(incidents, NoveltyShift, requests):
            factor[is_affected] *= 1 + shift.change
        for decay, is_affected in self._select_incidents(incidents, Decay, requests):
            factor[is_affected] *= (1 - decay.per_day) ** ((time[is_affected] - decay.start) / DAY_MS)
        return factor

    def _assign_labels_and_apply_fallbacks(
        self, rng: np.random.Generator, items: Array, requests: _Requests, incidents: Sequence[Incident]
    ) -> StringArray:
        """Returns each list's labels, and overwrites `items` with the bestsellers in the lists that fall back."""
        shape = self._shape
        model_names = [model.name for model in shape.models]
        name_index = requests.model_index.copy()
        fallback_draw = rng.random(len(items))
        for rename, is_affected in self._select_incidents(incidents, Rename, requests):
            name_index[is_affected] = len(model_names)
            model_names.append(rename.name)
        for fallback, is_affected in self._select_incidents(incidents, BestsellerFallback, requests):
            falls_back = is_affected & (fallback_draw < fallback.share)
            items[falls_back] = np.arange(shape.list_length)
            if isinstance(fallback, FallbackTraffic):
                name_index[falls_back] = len(model_names)
                model_names.append("fallback")
        labels = StringArray.from_strings(
            [model + LABEL_SEPARATOR + surface for model in model_names for surface in shape.surfaces]
        )
        surface_index = rng.integers(len(shape.surfaces), size=len(items))
        return labels[name_index * len(shape.surfaces) + surface_index]

    def _generate_clicks(
        self,
        rng: np.random.Generator,
        sessions: _Sessions,
        requests: _Requests,
        items: Array,
        request_ids: StringArray,
        incidents: Sequence[Incident],
    ) -> InteractionBatch:
        shape = self._shape
        taste = self._taste_by_user[sessions.persona[requests.session_index], None]
        taste_bias = np.where(items % shape.taste_count == taste, 1.3, 0.7)
        position_bias = np.linspace(1.4, 0.6, shape.list_length)
        click_probability = shape.click_rate * taste_bias * position_bias
        for incident, is_affected in self._select_incidents(incidents, FewerClicks, requests):
            click_probability[is_affected] *= incident.share
        list_index, position = np.nonzero(rng.random(items.shape) < click_probability)
        delay_ms = SECOND_MS + np.minimum(rng.exponential(25 * SECOND_MS, items.shape), 4 * MINUTE_MS)
        return self._make_interactions(
            requests.time[list_index] + delay_ms[list_index, position].astype(np.int64),
            sessions.user[requests.session_index[list_index]],
            items[list_index, position],
            request_ids[list_index],
        )

    def _generate_views(self, rng: np.random.Generator, sessions: _Sessions) -> InteractionBatch:
        """Returning users view items before their first list, and one-time visitors after it."""
        is_one_time_visitor = sessions.user >= self._shape.user_count
        phase_start = sessions.time + is_one_time_visitor * (_VIEW_PHASE_MS + SECOND_MS)
        time = phase_start[:, None] + rng.integers(_VIEW_PHASE_MS, size=sessions.viewed_items.shape)
        user = sessions.user.repeat(self._views_per_session)
        return self._make_interactions(time.ravel(), user, sessions.viewed_items.ravel())

    def _generate_crawl(self, crawler: Crawler, start_ms: int, duration_ms: int) -> InteractionBatch:
        """Returns the part of the crawl within the block: evenly spaced views, each by a new user."""
        [user_count], _ = self._estimate_population(np.array([crawler.start]))
        view_count = int(user_count * (crawler.factor - 1))
        block_bounds_ms = (np.array([start_ms, start_ms + duration_ms]) - crawler.start).clip(0, crawler.duration_ms)
        first_serial, end_serial = -(-block_bounds_ms * view_count // crawler.duration_ms)  # ceiling division
        serial = np.arange(first_serial, end_serial)
        time = crawler.start + serial * crawler.duration_ms // max(view_count, 1)
        return self._make_interactions(time, -(crawler.start << _SERIAL_BITS) - serial, serial % self._shape.item_count)

    def _select_incidents[IncidentType: Incident](
        self, incidents: Sequence[Incident], incident_type: type[IncidentType], requests: _Requests
    ) -> list[tuple[IncidentType, Array]]:
        """Returns the incidents of `incident_type`, earliest first, each with a mask of the lists that it affects."""
        model_names = np.array([model.name for model in self._shape.models])
        selected = []
        for incident in sorted(incidents, key=lambda incident: incident.start):
            if isinstance(incident, incident_type):
                affects_model = model_names == (incident.model or model_names)
                selected.append((incident, incident.is_active(requests.time) & affects_model[requests.model_index]))
        return selected

    def _convert_ranks_to_items(self, ranks: Array, persona: Array, matches_taste: Array) -> Array:
        """Item i has rank i and taste i % tastes. Where `matches_taste`, a nearby item of the user's taste is taken."""
        items = ranks.astype(np.int64)
        matching_items = items - items % self._shape.taste_count + self._taste_by_user[persona, None]
        return np.where(matches_taste & (matching_items < self._shape.item_count), matching_items, items)

    def _estimate_population(self, time: Array) -> tuple[Array, Array]:
        """Returns the expected counts of users and of sessions in the history, at each of `time`."""
        shape = self._shape
        history_minutes = (time - self._start_ms).clip(MINUTE_MS, _HISTORY_MS) / MINUTE_MS
        session_count = history_minutes * shape.lists_per_minute / shape.lists_per_session
        expected_visits = np.outer(session_count * (1 - shape.visitor_share), self._visit_probability_quantiles)
        # A user with λ expected visits has visited with probability 1 − exp(−λ).
        returning_user_count = -np.expm1(-expected_visits).mean(axis=1) * shape.user_count
        return session_count * shape.visitor_share + returning_user_count, session_count

    def _estimate_surprisal_offset(self, time: Array) -> Array:
        """Returns an item's surprisal minus ln(rank), approximately. It converts a novelty factor to ranks."""
        day_starts = self._start_ms + np.arange(_HISTORY_MS // DAY_MS + 1) * DAY_MS
        user_count, session_count = self._estimate_population(day_starts)
        offsets = np.log(np.log(self._shape.item_count) * user_count / (session_count * self._views_per_session))
        return np.asarray(np.interp(time, day_starts, offsets))

    def _make_interactions(
        self, time: Array, user: Array, item: Array, request: StringArray | None = None
    ) -> InteractionBatch:
        request = StringArray.make_missing(len(time)) if request is None else request
        kind = np.full(len(time), RELEVANT, np.uint8)
        return InteractionBatch(time, _format_ids("u", user), self._item_ids[item], request, kind)


def _format_ids(prefix: str, numbers: Array) -> StringArray:
    """Formats each of `numbers` as the one-character `prefix` and 16 hexadecimal digits."""
    big_endian_bytes = numbers.astype(">i8").view(np.uint8).reshape(-1, 8)
    characters = np.zeros((len(numbers), _ID_BYTES), np.uint8)
    characters[:, 0] = ord(prefix)
    characters[:, 1:17:2] = _HEX_DIGITS[big_endian_bytes >> 4]
    characters[:, 2:17:2] = _HEX_DIGITS[big_endian_bytes & 15]
    return StringArray(np.arange(len(numbers) + 1) * _ID_BYTES, characters.ravel())
