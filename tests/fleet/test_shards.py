"""Engines that share out the users give one engine's scores and figures, however the shards move between them."""

import random

import pytest

import streamer
from streamer.engine.engine import Engine
from streamer.engine.fleet.resharding import of_shards
from streamer.engine.fleet.sharded_engine import ShardedEngine
from streamer.engine.shards import ALL_SHARDS
from streamer.fleet.wire_format import from_bytes, to_bytes
from streamer.settings import Settings
from streamer.simulator import BestsellerFallback, Simulator, TrafficProfile
from streamer.web.exposition import render_exposition
from tests import naive
from tests.driver import DAY_MS, HOUR_MS, SECOND_MS, START_MS, round_trip_archive
from tests.engine.test_against_naive import make_random_log, make_random_settings
from tests.engine.test_launch_against_naive import drop_simultaneous_shown_lists
from tests.events import collect_score_rows, make_step
from tests.snapshots.test_chain import activity, clicks
from tests.worker.process import parse_scrape


@streamer.item_column(combine="sum")
def item_clicks(interactions):
    return 1


@streamer.metric(unit="clicks", higher_means="more clicked items")
def mean_clicks(items):
    """The item's interactions so far."""
    return items.item_clicks


OWN = [clicks, activity, item_clicks, mean_clicks]


class Fleet:
    """The engines pass what they send as bytes, as it would go through Kafka."""

    def __init__(self, settings, saved, rng):
        self.settings, self._rng = settings, rng
        self.members = []
        self._start([saved])

    @property
    def engines(self):
        return [member.engine for member in self.members]

    def hand_over(self):
        """Some engines keep their stores, and the others start from the files."""
        self._start([round_trip_archive(engine.create_checkpoint()) for engine in self.engines])

    def apply(self, step):
        pending, logs = zip(*(engine.update_users(step) for engine in self.members), strict=True)
        scored, sums = zip(*self._each(ShardedEngine.score_lists, pending, logs), strict=True)
        combined = self._each(ShardedEngine.combine, scored, sums)
        return [engine.aggregate_step(step) for engine, step in zip(self.engines, combined, strict=True)]

    def take_census(self, pair_sample=None):
        is_needed = bool(pair_sample) or any(engine.needs_census for engine in self.members)
        censuses = [engine.census(is_needed, pair_sample) for engine in self.members]
        self._each(lambda engine, _, others: engine.take_census(others, pair_sample), censuses, censuses)

    def _start(self, checkpoints):
        shards, count = self._rng.sample(sorted(ALL_SHARDS), len(ALL_SHARDS)), self._rng.randint(2, 4)
        earlier, self.members = dict(enumerate(self.members)), []
        for own in sorted((frozenset(shards[index::count]) for index in range(count)), key=min):
            if engine := earlier.pop(index := self._rng.randrange(4), None):
                parts = [engine.checkpoint_without_rows(), *checkpoints[:index], *checkpoints[index + 1 :]]
            else:
                engine, parts = ShardedEngine(Engine(self.settings, OWN, address_space=2**28, shards=own)), checkpoints
            engine.restore(of_shards(parts, own))
            self.members.append(engine)
        self.take_census()

    def _each(self, method, own, sent):
        sent = [from_bytes(bytearray(to_bytes(tree))) for tree in sent]
        return [
            method(engine, own[index], [None if other == index else tree for other, tree in enumerate(sent)])
            for index, engine in enumerate(self.members)
        ]


def series_of(engine):
    scrape = parse_scrape(render_exposition(engine.build_report(from_summary=True), {}).decode())
    return {key: value for key, value in scrape.items() if not key[0].startswith(("state_rows", "state_bytes"))}


def rows_of(engine, results):
    rows = collect_score_rows(engine.plan, [scores for result in results for scores in result.scores])
    return sorted(rows, key=lambda row: repr([round(v, 6) if isinstance(v, float) else v for v in row.values()]))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_random_logs(seed):
    rng = random.Random(seed)
    log, (_, written) = drop_simultaneous_shown_lists(make_random_log(rng)), make_random_settings(rng)
    for event in log:
        if "items" in event:
            event["sources"] = [f"s{(len(item) + rank) % 3}" for rank, item in enumerate(event["items"])]
            event["version"] = f"v{len(event['items']) % 3}"
        elif event["kind"] != naive.ERASURE:
            event |= {"outcomes": ["order"] * rng.randint(0, 1), "value": rng.randrange(50)}
    written |= {"outcomes": {"order": {"events": ["order"], "window": "9s"}}, "item_labels": "source", "control": "A"}
    settings = Settings.parse(**written, shadow_models=rng.choice(["", "B"]), pair_sample=rng.choice([1, 0.5]))
    alone = Engine(settings, OWN, address_space=2**28)
    fleet, expected, found = Fleet(settings, alone.create_checkpoint(), rng), [], []
    log.sort(key=lambda event: event["timestamp"])
    edges = sorted(rng.sample(range(START_MS, log[-1]["timestamp"] + SECOND_MS, SECOND_MS // 2), 5))
    for start, end in zip([START_MS, *edges], [*edges, START_MS + 500 * SECOND_MS], strict=True):
        step = make_step([event for event in log if start <= event["timestamp"] < end], end)
        expected.append(alone.apply_step(step))
        found += fleet.apply(step)
        assert fleet.engines[-1].build_report(from_summary=True).interactions == alone.build_report().interactions
        if rng.random() < 0.3:
            rng.choice(fleet.members).free_ids()
        if rng.random() < 0.3:
            fleet.hand_over()
            restored = Engine(settings, OWN, address_space=2**28)  # A restore forgets why a click missed its list.
            restored.restore(alone.create_checkpoint())
            alone = restored
    assert rows_of(alone, found) == [pytest.approx(row) for row in rows_of(alone, expected)] != []
    ignored = ("feedback", "shown_records")  # These depend on when a table was last cleared of old entries.
    wanted = {key: value for key, value in series_of(alone).items() if not key[0].startswith(ignored)}
    for engine in fleet.engines:
        own = {key: value for key, value in series_of(engine).items() if not key[0].startswith(ignored)}
        assert own == pytest.approx(wanted, nan_ok=True, abs=1e-9)
    assert (
        sum(engine.build_report(from_summary=True).size.rows for engine in fleet.engines)
        == alone.build_report().size.rows
    )


@pytest.mark.slow
def test_alerts_and_a_smaller_pair_sample():
    rng, start, settings = random.Random(0), 20_003 * DAY_MS, Settings.parse(windows="5m,1h")
    incident = BestsellerFallback(start + 30 * HOUR_MS, end=start + 31 * HOUR_MS, model="als")
    simulator, alone = Simulator(3, start, TrafficProfile(lists_per_minute=20), [incident]), Engine(settings, OWN)
    fleet, expected, found = Fleet(settings, alone.create_checkpoint(), rng), [], []
    for hour in (12, 24, 29.9, 30.1, 30.5, 31.05, 33):
        step = make_step([], end := start + int(hour * HOUR_MS))._replace(
            **dict(zip(("interactions", "lists"), simulator.advance(end), strict=True))
        )
        expected += alone.apply_step(step).alerts
        found += fleet.apply(step)[-1].alerts
        if hour in (29.9, 30.5):
            fleet.hand_over()
    assert [(each.time, each.labels, each.metric, each.state) for each in found] == [
        (each.time, each.labels, each.metric, each.state) for each in expected
    ]
    assert {"firing", "resolved"} <= {alert.state for alert in found}
    assert fleet.engines[0].build_report(from_summary=True).feedback == alone.build_report().feedback
    alone.resample_pairs(0.03)
    fleet.take_census(0.03)
    fleet.apply(make_step([], end))
    for engine in fleet.engines:
        assert engine.build_report(from_summary=True).size.pairs == alone.build_report().size.pairs
        assert "unexpectedness" in engine.build_report(from_summary=True).withheld
