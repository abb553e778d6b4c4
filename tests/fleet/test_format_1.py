"""The state of a released fleet opens whole. Never rewrite the fixture.

Two workers of version 0.1.0 read the first 2,300 events of `small_log` from Apache Kafka. Then the one that saved the
common state was killed. So one partition's part is 11 minutes further on than the common state.
"""

import base64
import json
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from streamer.engine.engine import Engine
from streamer.fleet import format_1
from streamer.fleet.store import Store
from streamer.model.events import INTERACTIONS, RECOMMENDATIONS
from streamer.settings import Settings
from streamer.web.exposition import render_exposition
from streamer.worker.state import WorkerState
from tests.driver import DAY_MS, round_trip_archive
from tests.events import make_step
from tests.snapshots.test_released_formats import RESTARTED_METRICS
from tests.worker.harness import DETERMINISTIC_SERIES, compute_expected_scrape, generate_events, select_lists
from tests.worker.process import parse_scrape

RULES = {"feedback_window": "5m", "feedback_grace": "1m"}


def test_it_goes_on_as_if_never_stopped(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as fixture:
        fixture.extractall(tmp_path, filter="data")
    records = [
        SimpleNamespace(key=key.encode(), value=None if value is None else base64.b64decode(value))
        for key, value in json.loads((tmp_path / "fleet_topic.json").read_text())
    ]
    settings = Settings.parse(**RULES, interactions_topic="clicks", recommendations_topic="lists")
    saved = format_1.snapshot_of(Store(str(tmp_path / "fleet_dir")), records, settings)
    state, events = WorkerState(Engine(settings), round_trip_archive(saved)), generate_events(3200)
    partitions = {
        (INTERACTIONS, ("clicks", 0)): [event for event in events if "items" not in event],
        (RECOMMENDATIONS, ("lists", 0)): select_lists(events)[::2],
        (RECOMMENDATIONS, ("lists", 1)): select_lists(events)[1::2],
    }
    offsets = {key: state.read_progress[key].position.offset for key in partitions}
    assert len({offsets[RECOMMENDATIONS, ("lists", index)] // 50 for index in (0, 1)}) == 2
    rest = make_step([event for key, own in partitions.items() for event in own[offsets[key] :]], 0)
    for batch in (rest.interactions, rest.lists):
        assert state.runner.buffer.add(batch).late_count == 0
    state.runner.advance_watermark(events[-1]["timestamp"] + 5 * DAY_MS)

    def kept(scrape):
        restarted = tuple(f"list_{name}_{part}" for name in RESTARTED_METRICS[1] for part in ("sum", "count"))
        return {
            key: value for key, value in scrape.select_series(DETERMINISTIC_SERIES).items() if key[0] not in restarted
        }

    found = parse_scrape(render_exposition(state.runner.build_report(), {}).decode())
    assert kept(found) == pytest.approx(kept(compute_expected_scrape(events, **RULES)))
    assert (found.sum_series("lists_total"), found.sum_series("interactions_total")) == (800, 2400)
