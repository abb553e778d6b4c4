"""The log behind the `long-ids-*.tar.xz` fixtures. The fixtures depend on every event, so never change it.

Each batch is a list of events with the watermark that follows it. A snapshot was saved after each of SAVED_BATCHES.
Versions up to format 2 gave the two ids of each COLLIDING_* pair one fingerprint. The zero-padded ids could collide
too, so format 3 changes their fingerprints. It keeps those of the UUIDs.
"""

import random
import uuid

from tests.naive import ERASURE

START_MS, MINUTE_MS = 1_767_225_600_000, 60_000
SETTINGS = {
    "control": "control-ranker",
    "shadow_models": "shadow-ranker",
    "pair_sample": 0.5,
    "outcomes": {"order": {"events": ["order"], "window": "1d"}},
}
COLLIDING_USERS, COLLIDING_REQUESTS = ("100000001", "1000000001"), ("200000002", "2000000002")
SURFACES = ("home-page", "slot-000000000000")

_rng = random.Random(0)


def _make_ids(count, first_number):
    """Returns UUIDs and zero-padded numbers in turn."""
    return [
        f"{first_number + index:016}" if index % 2 else str(uuid.UUID(int=_rng.getrandbits(128)))
        for index in range(count)
    ]


def _make_event(minute, user, **fields):
    return {"user_id": user, "timestamp": START_MS + round(minute * MINUTE_MS), **fields}


def _make_list(minute, user, request, items, model="control-ranker", surface=SURFACES[0]):
    return _make_event(minute, user, request_id=request, items=items, model=model, surface=surface)


USERS, ITEMS = _make_ids(60, 100), _make_ids(24, 200)
ERASED_USERS, LATER_ERASED_USERS = USERS[:2], USERS[2:4]
COLD_USER = "6f1f0c52-7d0e-4b8a-9c35-0a41d2e7b9f3"  # The saved state has this user's fingerprint, but not the id.


def _make_traffic():
    events = [_make_event(0, user, item_id=_rng.choice(ITEMS)) for user in USERS]
    for index, request in enumerate(_make_ids(600, 1000)):
        minute, user_index = 1 + index / 6, _rng.randrange(len(USERS))
        user, items, surface = USERS[user_index], _rng.sample(ITEMS, 3), _rng.choice(SURFACES)
        if (user in ERASED_USERS and minute > 42) or (user in LATER_ERASED_USERS and minute > 55):
            continue
        model = ("control-ranker", "variant-ranker")[user_index // 2 % 2]
        events.append(_make_list(minute, user if index % 11 else None, request, items, model, surface))
        if index % 5 == 0:
            shadow_items = [items[0], _rng.choice(ITEMS)]
            events.append(_make_list(minute + 0.01, user, f"shadow-{request}", shadow_items, "shadow-ranker", surface))
        click_minute, named_request = minute + _rng.uniform(0.1, 4), request if index % 3 else None
        events.append(_make_event(click_minute, user, item_id=_rng.choice(items), request_id=named_request))
        if index % 4 < 2:
            order_minute = minute + _rng.uniform(0.1, 4 if user_index < 4 else 40)
            events.append(_make_event(order_minute, user, item_id=items[1], outcomes=["order"], value=index))
    return events


_events = [
    *_make_traffic(),
    *(_make_event(48, user, kind=ERASURE) for user in ERASED_USERS),
    *(_make_event(62, user, kind=ERASURE) for user in LATER_ERASED_USERS),
    _make_list(10, COLD_USER, "cold-request-1", ITEMS[:3]),
    _make_event(70, COLD_USER, item_id=ITEMS[0], outcomes=["order"], value=7),
    _make_list(71, COLD_USER, "cold-request-2", ITEMS[1:4]),
    # One user's list is open at the last snapshot. Afterwards the other user clicks one of its items.
    _make_event(5, COLLIDING_USERS[0], item_id=ITEMS[10]),
    _make_list(53, COLLIDING_USERS[1], None, ITEMS[:3]),
    _make_event(58, COLLIDING_USERS[1], item_id=ITEMS[0]),
    _make_event(61, COLLIDING_USERS[0], item_id=ITEMS[1], outcomes=["order"], value=5),
    _make_event(65, COLLIDING_USERS[1], item_id=ITEMS[2], outcomes=["order"], value=3),
    *(_make_list(66, user, None, ITEMS[2:5]) for user in COLLIDING_USERS),
    # Both lists are open at the last snapshot, and each click names only one of them.
    *(_make_list(57, USERS[10 + index], request, ITEMS[:3]) for index, request in enumerate(COLLIDING_REQUESTS)),
    _make_event(59, USERS[11], item_id=ITEMS[0], request_id=COLLIDING_REQUESTS[1]),
    _make_event(61, USERS[10], item_id=ITEMS[1], request_id=COLLIDING_REQUESTS[0]),
]


def _make_batch(start_minute, end_minute, late_events=()):
    start, end = (START_MS + minute * MINUTE_MS for minute in (start_minute, end_minute))
    return [*late_events, *(event for event in _events if start <= event["timestamp"] < end)], end


DUPLICATE_LISTS = [event for event in _make_batch(50, 53)[0] if "items" in event]
_ERASED_EVENTS = [_make_event(47, user, item_id=ITEMS[0]) for user in ERASED_USERS]

SAVED_BATCHES = [_make_batch(0, 50), _make_batch(50, 55), _make_batch(55, 60)]
LATER_BATCHES = [_make_batch(60, 64, DUPLICATE_LISTS + _ERASED_EVENTS), _make_batch(64, 180)]
