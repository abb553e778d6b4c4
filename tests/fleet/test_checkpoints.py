"""A fleet's checkpoints in a folder, with a leader and a stand-in for one more member."""

import os
from types import SimpleNamespace

import pytest

from streamer.engine.engine import Engine
from streamer.engine.shards import ALL_SHARDS
from streamer.errors import StreamerError
from streamer.fleet.home import Home
from streamer.fleet.run_checkpoints import Checkpoints, RunCheckpoints
from streamer.fleet.store import Store, StoreError
from streamer.runtime.runner import Runner
from streamer.settings import Settings
from streamer.snapshots import chain
from streamer.snapshots.archive import CorruptSnapshotError
from streamer.snapshots.directory import SnapshotDirectory
from tests.driver import MINUTE_MS, SECOND_MS, START_MS, make_interaction
from tests.snapshots.test_chain import apply_events, list_row_users


class Leader:
    def __init__(self, folder):
        self.checkpoints = Checkpoints(Store(str(folder / "shared")), folder / "copies")
        self.runner, self.others, self._minute = Runner(Engine(Settings())), [], 0
        self.checkpoints.found(self.runner.create_checkpoint(), 0, None)
        start = SimpleNamespace(number=1, checkpoint=self.newest())
        run = SimpleNamespace(
            start=start, is_leader=True, share=lambda *_: None, gather=lambda *_: [None, *self.others]
        )
        self._saves = RunCheckpoints(self.checkpoints, run, lambda: None)

    def newest(self, damaged=()):
        return self.checkpoints.newest_sound(self.checkpoints.store.files(), damaged)

    def save(self, changes_only=True):
        self._minute += 1
        time = self._minute * MINUTE_MS
        apply_events(self.runner, [make_interaction(f"someone-{self._minute}", "a", time)], START_MS + time + SECOND_MS)
        self._saves.save(
            self.runner.create_checkpoint(allow_incremental=changes_only and self._saves.takes_changes), lambda: None
        )

    def rows(self, damaged=()):
        return len(list_row_users(self.checkpoints.load(self.newest(damaged), ALL_SHARDS)))


@pytest.fixture
def leader(tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "MIN_CHAIN_BYTES", 1)
    monkeypatch.setattr(chain, "_MAX_INCREMENTAL_SIZE_RATIO", 100)
    monkeypatch.setattr(chain, "_MAX_INCREMENTAL_FILES", 2)
    return Leader(tmp_path)


def test_saves_that_fail_on_another_member_leave_nothing_behind(leader, tmp_path):
    leader.save()
    before, leader.others = sorted(tmp_path.rglob("*")), [{"failure": "No space left on device", "files": []}]
    for _ in range(3):
        with pytest.raises(StoreError, match="No space"):
            leader.save(changes_only=False)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"junk"), os.unlink])
@pytest.mark.slow
def test_a_damaged_or_missing_whole_file_falls_back_to_the_chain_before(leader, tmp_path, harm):
    for _ in range(8):
        leader.save()
    assert len(leader.checkpoints.names(leader.checkpoints.store.files())) == 3
    whole = leader.newest()["files"][0][0]
    (tmp_path / "copies" / whole).write_bytes(b"junk")
    assert leader.rows() == 8  # Only the worker's own copy was damaged.
    harm(tmp_path / "shared" / whole)
    with pytest.raises(CorruptSnapshotError) as raised:
        leader.rows()
    assert leader.rows([raised.value.file_name]) == 6


def test_a_store_that_lists_nothing_is_away_and_not_damaged(leader, tmp_path):
    leader.save()
    checkpoint = leader.newest()
    leader.checkpoints.keep_copies()
    (tmp_path / "shared").rename(tmp_path / "unmounted")
    with pytest.raises(StoreError):
        leader.checkpoints.load(checkpoint, ALL_SHARDS)


def test_a_later_run_of_another_group_is_left_alone(leader):
    leader.checkpoints.found(leader.runner.create_checkpoint(), 2, "another")
    with pytest.raises(StoreError, match="another group"):
        leader.save()
    assert leader.newest()["origin"] == "another" and leader.rows() == 0


def test_a_backup_in_a_former_members_folder_is_state_that_it_brings(tmp_path):
    settings = Settings.parse(fleet_dir=str(tmp_path / "shared"), fleet_topic="fleet")
    with SnapshotDirectory(tmp_path / "state") as folder:
        Home(settings, folder).settle_in_fleet()
        assert not Home(settings, folder).brought
        with pytest.raises(StreamerError, match="with the fleet of the group"):
            Home(Settings.parse(group="other"), folder)
        folder.write_checkpoint(Runner(Engine(Settings())).create_checkpoint())
        assert Home(settings, folder).brought
