"""With default settings, log shippers, clock skew and duplicates lose no lists and barely change the metrics."""

import numpy as np
import pytest

from streamer.settings.values import DAY_MS, MINUTE_MS, SECOND_MS
from tests.delivery.simulation import Simulation
from tests.delivery.traffic import FAULTS, assert_close, generate_traffic
from tests.driver import START_MS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_live", [True, False], ids=["live", "backlog"])
@pytest.mark.parametrize("seed", range(2 * len(FAULTS)))
def test_metrics_stay_close_to_those_without_faults(seed, is_live):
    rng = np.random.default_rng([seed, is_live])
    lists_per_second, partition_count = [(1, 1), (1, 48), (3, 3), (20, 1), (20, 6), (20, 48)][rng.integers(6)]
    duration_ms = (20 if lists_per_second < 20 else 8) * MINUTE_MS
    traffic = generate_traffic(rng, START_MS, duration_ms, lists_per_second * duration_ms // SECOND_MS)
    expected = Simulation(traffic).run_from_backlog(0)
    assert expected["lists"] == len(traffic.lists)
    # 20 lists a second fill a buffer of this size as fast as 10,000 a second fill the default one.
    limits = {"max_waiting": 8000, "max_poll_records": 50} if lists_per_second == 20 else {}
    inject_fault = list(FAULTS.values())[seed % len(FAULTS)]
    simulation = Simulation(inject_fault(traffic, rng), partition_count, **limits)
    if is_live:
        actual = simulation.run_live(15 * SECOND_MS)
    else:
        actual = simulation.run_from_backlog(int(rng.choice([0, DAY_MS])))
    assert_close(actual, expected)
