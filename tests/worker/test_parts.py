"""Unit tests of the worker's components that need no broker."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from unittest.mock import MagicMock

import pytest

from streamer.errors import StreamerError
from streamer.model.events import UNLIMITED
from streamer.runtime.resources import get_address_space_bytes
from streamer.settings import Settings
from streamer.worker import ingest, loop
from streamer.worker.checkpoint_writer import CheckpointWriter
from streamer.worker.memory_limit import read_container_memory_bytes
from tests.kafka_broker import wait_until


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "300000000"}),
        ("0::/pod/box", {"pod/memory.max": "300000000", "pod/box/memory.max": "max"}),
        ("5:cpu,cpuacct:/box\n4:memory:/box", {"memory/memory.limit_in_bytes": "300000000"}),
    ],
)
def test_the_memory_limit_is_read_from_the_cgroup_files(tmp_path, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert read_container_memory_bytes(tmp_path, tmp_path / "cgroup") == 300_000_000


def test_a_save_awaits_the_deliveries_then_writes_then_commits_and_is_dropped_if_a_delivery_fails(caplog):
    calls = []
    delivery = Future()
    state = MagicMock()
    sink = MagicMock()
    sink.pending_deliveries = [delivery]
    store = MagicMock()
    store.write_checkpoint = lambda checkpoint: calls.append(("write", delivery.done())) or 1
    with closing(CheckpointWriter(1)) as writer:
        writer.start_save(state, sink, store, calls.append)
        assert not writer.is_due
        delivery.set_result(None)
        wait_until(lambda: writer.is_due, "the write")
        failed_delivery = Future()
        failed_delivery.set_exception(StreamerError("refused"))
        sink.pending_deliveries = [failed_delivery]
        with pytest.raises(StreamerError, match="not saved"):
            writer.save_and_wait(state, sink, store, calls.append)
    assert calls == [("write", True), state.read_progress.get_offsets()]
    assert "Kafka has not acknowledged all output" in caplog.text


def test_the_poll_loop_shuts_down_the_decoding_pool(monkeypatch):
    pool = ThreadPoolExecutor(1)
    monkeypatch.setattr(ingest, "ThreadPoolExecutor", lambda *_: pool)
    monkeypatch.setattr(loop, "KafkaSource", MagicMock())
    context = MagicMock()
    state = MagicMock()
    context.settings = state.runner.settings = Settings()
    context.status.is_stopping = True
    loop.PollLoop(context, state, {}).run(MagicMock())
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_service_settings_are_parsed_and_invalid_values_are_rejected():
    settings = Settings.parse(brokers="kafka://a:1, [::1]:2,b", memory_limit="1.5GiB", sasl_password=" none")
    assert settings.brokers == ("a:1", "[::1]:2", "b") and settings.memory_limit == 1.5 * 2**30
    assert settings.sasl_password == " none" and " none" not in repr(settings)
    for invalid in (
        {"brokers": "ssl://a:1"},
        {"memory_limit": "500"},
        {"start_from": "latest"},
        {"scores_topic": "a b"},
    ):
        with pytest.raises(StreamerError, match=next(iter(invalid))):
            Settings.parse(**invalid)


@pytest.mark.parametrize(
    ("mode", "memory_limit", "expected"), [("0", "1GB", UNLIMITED), ("2", "1GB", 2e9), ("2", "9GB", 4.096e9)]
)
def test_under_strict_overcommit_address_space_follows_the_memory_limit(tmp_path, mode, memory_limit, expected):
    (tmp_path / "sys/vm").mkdir(parents=True)
    (tmp_path / "sys/vm/overcommit_memory").write_text(f"{mode}\n")
    (tmp_path / "meminfo").write_text("CommitLimit:    9000000 kB\nCommitted_AS:   1000000 kB\n")
    assert get_address_space_bytes(Settings.parse(memory_limit=memory_limit), tmp_path) == expected
