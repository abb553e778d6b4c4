"""The size of the state depends on the traffic within `history`, not on all traffic so far."""

import numpy as np
import pytest

from streamer.columnar.serialization import evaluate_tree, serialize
from streamer.engine.engine import Engine
from streamer.settings import Settings
from streamer.settings.values import HOUR_MS, MINUTE_MS
from tests.driver import START_MS, make_interaction, make_recommendation
from tests.events import make_step

pytestmark = pytest.mark.slow


def count_array_bytes(tree):
    return sum(map(count_array_bytes, tree.values())) if isinstance(tree, dict) else getattr(tree, "nbytes", 0)


def test_memory_is_flat_over_thirty_histories_of_new_ids():
    rng = np.random.default_rng(0)
    engine = Engine(Settings.parse(history="1h", windows="5m,1h", enabled_metrics="all", max_segments=5))
    sizes = []
    for hour in range(30):
        for quarter in range(4):
            start = hour * HOUR_MS + quarter * 15 * MINUTE_MS
            times = start + np.sort(rng.integers(15 * MINUTE_MS, size=4000))
            log = [
                make_interaction(f"user-{time // 900}", f"item-{time // 9000}-{time % 7}", time)
                for time in times.tolist()
            ]
            log += [
                make_recommendation(f"visitor-{time}", [f"item-{time // 9000}-1"], time, model=str(time))
                for time in times[::20].tolist()
            ]
            engine.apply_step(make_step(log, START_MS + start + 15 * MINUTE_MS))
            size = engine.build_report().size
            tree = evaluate_tree(serialize(engine.create_checkpoint()))
            code_count = tree["state"]["item_ids"]["numbers"].max() + engine.stores.users.ids.code_limit
            sizes.append((size.pair_bytes, size.other_bytes, code_count, count_array_bytes(tree | {"aggregator": {}})))
    # Ids are freed only every few hours, so both ranges must be long enough to include a peak.
    early_peaks = np.max(sizes[:40], axis=0)
    late_peaks = np.max(sizes[40:], axis=0)
    assert (late_peaks < 1.1 * early_peaks).all()
    assert len(engine.build_report().segments) <= 6
