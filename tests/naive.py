"""A reference implementation of docs/metrics.md that is slow but obvious. It must import nothing from streamer.

Events are dicts in the native layout. An interaction's `kind` is 0 if it is not relevant, RELEVANT or ERASURE. A list's
`margins` are its scores minus its baseline scores. All durations are in milliseconds.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import combinations
from statistics import mean

RELEVANT, ERASURE = 1, 2
SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
MAX_CLOCK_SKEW_MS = HOUR_MS
MAX_SHADOW_OFFSET_MS = 5 * SECOND_MS
MIN_BUSY_INTERACTION_COUNT = 500
ZERO_FOR_AN_EMPTY_LIST = (
    *("hit_rate", "precision", "reciprocal_rank", "ndcg"),
    *("serendipity", "serendipity_discounted", "serendipity_murakami", "serendipity_cooccurrence", "serendipity_ge"),
)


@dataclass
class Config:
    """The settings that the definitions depend on, with streamer's names and defaults."""

    history: float = 30 * DAY_MS
    recent: float = HOUR_MS
    profile_size: int | None = 50
    top_k: int | None = None
    feedback_window: int = 10 * MINUTE_MS
    feedback_grace: int = 5 * MINUTE_MS
    forget_after: int = 14 * DAY_MS
    fresh_for: int = 3 * DAY_MS
    shadow_models: tuple = ()


def compute_seen_items(time, interactions, history):
    """Returns {user: {item: latest timestamp}} as of `time`. At equal timestamps, erasures come last."""
    seen = {}
    for event in sorted(interactions, key=lambda event: (event["timestamp"], event.get("kind") == ERASURE)):
        if event.get("user_id") and time - history <= event["timestamp"] < time:
            if event.get("kind") == ERASURE:
                seen.pop(event["user_id"], None)
            else:
                seen.setdefault(event["user_id"], {})[event["item_id"]] = event["timestamp"]
    return seen


def compute_popularity(seen):
    """Returns the number of users who have seen each item."""
    return Counter(item for items in seen.values() for item in items)


def compute_profile(time_by_item, size):
    """Returns the latest `size` items. Of two with the same timestamp, the greater id is the later."""
    return set(sorted(time_by_item, key=lambda item: (time_by_item[item], item), reverse=True)[:size])


def get_listed_items(served, top_k):
    """Returns the first `top_k` distinct items of the list `served`."""
    return list(dict.fromkeys(served["items"]))[:top_k]


def is_long_tail(item, user_counts):
    """Returns whether `item` is cold, or outside the most popular fifth of the known items."""
    at_least_as_popular = sum(count >= user_counts[item] for count in user_counts.values())
    return user_counts[item] == 0 or 5 * at_least_as_popular > len(user_counts)


def references_list(event, served):
    has_same_request = bool(event.get("request_id")) and event["request_id"] == served.get("request_id")
    return has_same_request and event["timestamp"] >= served["timestamp"] - MAX_CLOCK_SKEW_MS


def drop_reactions(served, interactions):
    """Drops the user's interactions that reference the list. They came after it, whatever their timestamps say."""
    user = served.get("user_id")
    return [
        event
        for event in interactions
        if not (references_list(event, served) and user and event.get("user_id") == user)
    ]


def find_erasure_time(event, interactions):
    """Returns the timestamp of the first erasure that covers `event`, or infinity."""
    erasures = [other for other in interactions if other.get("kind") == ERASURE]
    times = [erasure["timestamp"] for erasure in erasures if erasure["user_id"] == event.get("user_id")]
    return min((time for time in times if time >= event["timestamp"]), default=math.inf)


def is_erased_between(user, start, end, interactions):
    return find_erasure_time({"user_id": user, "timestamp": start}, interactions) < end


def credits_list(event, served, interactions, window):
    """Returns whether the interaction `event` credits the list `served`."""
    if event.get("kind", RELEVANT) != RELEVANT or event["timestamp"] > served["timestamp"] + window:
        return False
    if event.get("request_id") and served.get("request_id"):
        return references_list(event, served)
    is_same_user = bool(event.get("user_id")) and event["user_id"] == served.get("user_id")
    return is_same_user and served["timestamp"] <= event["timestamp"] <= find_erasure_time(served, interactions)


def find_credited_items(served, interactions, config):
    """Returns the items of the interactions that credit the list, whether it lists them or not."""
    return {
        event["item_id"] for event in interactions if credits_list(event, served, interactions, config.feedback_window)
    }


def find_relevant_items(served, interactions, config):
    credited_items = find_credited_items(served, interactions, config)
    return [item for item in get_listed_items(served, config.top_k) if item in credited_items]


def drop_duplicate_lists(lists):
    def make_key(served):
        return tuple(str(served.get(name)) for name in ("request_id", "user_id", "model", "timestamp", "items"))

    return [
        served
        for index, served in enumerate(lists)
        if not served.get("request_id") or make_key(served) not in map(make_key, lists[:index])
    ]


def is_stalled(time, interactions, window):
    """Returns whether no interaction is in the window after `time`, although the stream was busy until it stopped."""
    times = [event["timestamp"] for event in interactions if event.get("kind") != ERASURE]
    earlier_times = [other for other in times if other < time]
    if not earlier_times or any(time <= other <= time + window for other in times):
        return False
    last_time = max(earlier_times)
    return sum(other >= last_time - window for other in earlier_times) >= MIN_BUSY_INTERACTION_COUNT


def find_known_since(item, time, interactions, history):
    """Returns when `item`, which is known at `time`, last stopped being cold."""
    times = {event["timestamp"] for event in interactions if event.get("user_id") and event["item_id"] == item}
    return max(
        other
        for other in times
        if other < time and not compute_popularity(compute_seen_items(other, interactions, history))[item]
    )


def find_previous_items(served, lists, interactions, config):
    """Returns the items of the user's latest earlier lists from the same model."""
    time = served["timestamp"]
    user = served.get("user_id")
    earlier_lists = [
        other
        for other in lists
        if user and (other.get("user_id"), other.get("model")) == (user, served.get("model")) and other["items"]
        if time - config.history <= other["timestamp"] < time
        if not is_erased_between(user, other["timestamp"], time, interactions)
    ]
    last_time = max((other["timestamp"] for other in earlier_lists), default=None)
    return {
        item
        for other in earlier_lists
        if other["timestamp"] == last_time
        for item in get_listed_items(other, config.top_k)
    }


def find_partner(shadow, lists, interactions, config):
    """Returns the shown list whose feedback the list `shadow` takes, or None."""

    def compute_offset(other):
        return abs(other["timestamp"] - shadow["timestamp"])

    field = "user_id" if shadow.get("user_id") else "request_id"
    candidates = [
        other
        for other in lists
        if other.get("model") not in config.shadow_models and compute_offset(other) <= MAX_SHADOW_OFFSET_MS
        if shadow.get(field) and (other.get("user_id"), other.get(field)) == (shadow.get("user_id"), shadow[field])
        if find_erasure_time(other, interactions) == find_erasure_time(shadow, interactions)
    ]
    return min(candidates, key=lambda other: (compute_offset(other), other["timestamp"]), default=None)


def find_feedback_source(served, lists, interactions, config):
    """Returns the shown list whose credits the list `served` takes, or None if no feedback could have reached it."""
    is_identified = served.get("user_id") or served.get("request_id")
    if not is_identified or is_stalled(served["timestamp"], interactions, config.feedback_window):
        return None
    is_shadow = served.get("model") in config.shadow_models
    return find_partner(served, lists, interactions, config) if is_shadow else served


def score_empty_list(served, interactions, config, lists):
    values = {"empty_share": 1, "list_length": 0}
    if shown := find_feedback_source(served, lists, interactions, config):
        values |= dict.fromkeys(ZERO_FOR_AN_EMPTY_LIST, 0)
        if find_credited_items(shown, interactions, config):
            values["recall"] = 0
    return values


def score_list(served, interactions, config, is_sampled=lambda user: True, get_applied_interactions=None, lists=()):
    """Returns every metric that has a value for the list `served`.

    For a late list, `get_applied_interactions(served)` returns the interactions that make up the state.
    """
    time = served["timestamp"]
    user = served.get("user_id")
    items = get_listed_items(served, config.top_k)
    if not items:
        return score_empty_list(served, interactions, config, lists)
    applied = get_applied_interactions(served) if get_applied_interactions else interactions
    earlier_interactions = drop_reactions(served, applied)
    seen = compute_seen_items(time, earlier_interactions, config.history)
    user_count = len(seen)
    user_counts = compute_popularity(seen)
    seen_by_user = seen.get(user, {})
    profile = compute_profile(seen_by_user, config.profile_size)
    profiles = [compute_profile(times, config.profile_size) for other, times in seen.items() if is_sampled(other)]
    weights = [1 / math.log2(rank + 2) for rank in range(len(items))]

    def count_profiles(*required_items):
        return sum(all(item in other for item in required_items) for other in profiles)

    def compute_distance(first, second):
        pair_count = count_profiles(first, second)
        return 1 - pair_count / math.sqrt(count_profiles(first) * count_profiles(second)) if pair_count else 1

    def compute_npmi(first, second):
        pair_count = count_profiles(first, second)
        if pair_count in (0, len(profiles)):
            return 1 if pair_count else -1
        pmi = math.log(pair_count * len(profiles) / (count_profiles(first) * count_profiles(second)))
        return pmi / -math.log(pair_count / len(profiles))

    def count_more_popular(item):
        return sum(count > user_counts[item] for count in user_counts.values())

    # The metrics that are known when the list is served.
    values = {
        "empty_share": 0,
        "list_length": len(items),
        "cold_item_share": mean(user_counts[item] == 0 for item in items),
        "unseen_share": mean(item not in seen_by_user for item in items),
        "forgotten_share": mean(
            item in seen_by_user and time - seen_by_user[item] > config.forget_after for item in items
        ),
        "cold_user_share": int(not seen_by_user),
        "long_tail_share": mean(is_long_tail(item, user_counts) for item in items),
    }
    if previous_items := find_previous_items(served, lists, interactions, config):
        values["repeat_share"] = mean(item in previous_items for item in items)
    first_time = min((event["timestamp"] for event in applied if event.get("kind") != ERASURE), default=time)
    if time - first_time >= config.fresh_for:
        values["fresh_item_share"] = mean(
            not user_counts[item] or time - find_known_since(item, time, applied, config.history) < config.fresh_for
            for item in items
        )
    if user_count:
        surprisals = [-math.log(max(user_counts[item], 1) / user_count) for item in items]
        values["novelty"] = mean(surprisals)
        values["novelty_discounted"] = math.fsum(map(math.prod, zip(surprisals, weights, strict=True))) / sum(weights)
        values["unknown_share"] = mean(
            0 if item in seen_by_user else 1 - user_counts[item] / user_count for item in items
        )
    if user_count > 1:
        values["novelty_normalized"] = values["novelty"] / math.log(user_count)
    if recently_seen := compute_seen_items(time, earlier_interactions, min(config.recent, config.history)):
        recent_counts = compute_popularity(recently_seen)
        values["novelty_recent"] = mean(-math.log(max(recent_counts[item], 1) / len(recently_seen)) for item in items)
    if profile:
        unexpectedness = [(1 - max(compute_npmi(item, other) for other in profile)) / 2 for item in items]
        values["distance_min"] = mean(min(compute_distance(item, other) for other in profile) for item in items)
        values["distance_mean"] = mean(compute_distance(item, other) for item in items for other in profile)
        values["unexpectedness"] = mean(unexpectedness)
        values["unexpectedness_mean"] = mean((1 - compute_npmi(item, other)) / 2 for item in items for other in profile)
    if len(items) > 1:
        values["diversity"] = mean(compute_distance(*pair) for pair in combinations(items, 2))

    # The metrics that need feedback.
    shown = find_feedback_source(served, lists, interactions, config)
    if not shown:
        return values
    if served.get("model") in config.shadow_models:
        values["shadow_overlap"] = mean(item in get_listed_items(shown, config.top_k) for item in items)
    credited_items = find_credited_items(shown, interactions, config)
    hit_ranks = [rank for rank, item in enumerate(items) if item in credited_items]
    unseen_hit_ranks = [rank for rank in hit_ranks if items[rank] not in seen_by_user]
    scale = max(len(user_counts), len(items))
    popularity_ranks = [count_more_popular(item) if user_counts[item] else scale for item in items]
    is_obvious = [user_counts[item] and count_more_popular(item) < len(items) for item in items]
    lifts = [
        max(math.log(1 + popularity_rank) - math.log(1 + rank), 0) / math.log(1 + scale)
        for rank, popularity_rank in enumerate(popularity_ranks)
    ]
    if served.get("margins"):
        gains = [max(served["margins"][served["items"].index(item)], 0) for item in items]
    else:
        gains = [
            max(1 - rank / scale - (1 - popularity_rank / scale), 0)
            for rank, popularity_rank in enumerate(popularity_ranks)
        ]
    if credited_items:
        values["recall"] = len(hit_ranks) / len(credited_items)
    if hit_ranks and user_count:
        values["novelty_relevant"] = mean(surprisals[rank] for rank in hit_ranks)
    if profile:
        values["serendipity_cooccurrence"] = sum(unexpectedness[rank] for rank in hit_ranks) / len(items)
    return values | {
        "serendipity": sum(lifts[rank] for rank in unseen_hit_ranks),
        "serendipity_discounted": sum(lifts[rank] * weights[rank] for rank in unseen_hit_ranks),
        "serendipity_murakami": sum(gains[rank] for rank in hit_ranks),
        "serendipity_ge": sum(not is_obvious[rank] for rank in hit_ranks) / len(items),
        "precision": len(hit_ranks) / len(items),
        "hit_rate": int(bool(hit_ranks)),
        "reciprocal_rank": 1 / (hit_ranks[0] + 1) if hit_ranks else 0,
        "ndcg": sum(weights[rank] for rank in hit_ranks) / sum(weights[: len(credited_items)]) if hit_ranks else 0,
    }


def compute_gini(name, count_by_item, known_items):
    """Returns {name: the Gini coefficient over `known_items`}, or {} if all their counts are 0."""
    counts = [count_by_item[item] for item in known_items]
    return {name: mean(abs(a - b) for a in counts for b in counts) / 2 / mean(counts)} if any(counts) else {}


def compute_seen_before_list(served, interactions, config):
    return compute_seen_items(served["timestamp"], drop_reactions(served, interactions), config.history)


def classify_user_activity(served, interactions, config):
    seen_count = len(compute_seen_before_list(served, interactions, config).get(served.get("user_id"), ()))
    return "new" if not seen_count else "light" if seen_count < 5 else "regular" if seen_count < 50 else "heavy"


def score_items(served, interactions, config):
    """Returns each listed item's novelty and precision, where they have values."""
    seen = compute_seen_before_list(served, interactions, config)
    user_counts = compute_popularity(seen)
    relevant_items = find_relevant_items(served, interactions, config)
    can_get_feedback = served.get("user_id") or served.get("request_id")
    return {
        item: ({"novelty": -math.log(max(user_counts[item], 1) / len(seen))} if seen else {})
        | ({"precision": int(item in relevant_items)} if can_get_feedback else {})
        for item in get_listed_items(served, config.top_k)
    }


def classify_item(item, served, interactions, config):
    """Returns the kind of outcome that `item` would be for the user of the list `served`."""
    seen = compute_seen_before_list(served, interactions, config)
    if item in seen.get(served["user_id"], {}):
        return "familiar"
    return "discovery" if is_long_tail(item, compute_popularity(seen)) else "popular"


def credit_outcome(event, window, lists, interactions, config):
    """Returns the model that the outcome `event` is credited to and the outcome's kind, or None."""
    user = event.get("user_id")
    item = event["item_id"]
    time = event["timestamp"]
    shown = [
        served
        for served in sorted(lists, key=lambda served: (served["timestamp"], served["model"]))
        if user and served.get("user_id") == user and item in get_listed_items(served, config.top_k)
        if served["model"] not in config.shadow_models and served["timestamp"] <= time
        if not is_erased_between(user, served["timestamp"], time, interactions)
    ]
    if not shown or time - shown[-1]["timestamp"] > window:
        return None
    run_start = len(shown) - 1
    while run_start and shown[run_start]["timestamp"] - shown[run_start - 1]["timestamp"] <= window:
        run_start -= 1
    return shown[-1]["model"], classify_item(item, shown[run_start], interactions, config)


def compute_exposure_metrics(item_lists, known_items):
    item_sets = [set(items) for items in item_lists if items]
    if not item_sets:
        return {}
    serve_counts = Counter(item for items in item_sets for item in items)
    shares = [count / serve_counts.total() for count in serve_counts.values()]
    values = {"entropy": -sum(share * math.log(share) for share in shares)}
    if known_items:
        values["coverage"] = len(known_items & set(serve_counts)) / len(known_items)
    values |= compute_gini("gini", serve_counts, known_items)
    if len(item_sets) > 1:
        cosines = (len(a & b) / math.sqrt(len(a) * len(b)) for a, b in combinations(item_sets, 2))
        values["personalization"] = 1 - mean(cosines)
    return values


def compute_reference_novelty(time, interactions, config, list_length):
    """Returns the novelty of the lists that the reference recommenders would serve at `time`."""
    seen = compute_seen_items(time, interactions, config.history)
    user_counts = compute_popularity(seen)
    recent_counts = compute_popularity(compute_seen_items(time, interactions, min(config.recent, config.history)))
    recent_items = sorted(recent_counts, key=lambda item: (recent_counts[item], user_counts[item]), reverse=True)
    lists = {
        "popular": sorted(user_counts, key=user_counts.get, reverse=True)[:list_length],
        "recent": recent_items[:list_length],
        "random": list(user_counts),
    }
    return {
        name: mean(math.log(len(seen) / user_counts[item]) for item in items) for name, items in lists.items() if items
    }
