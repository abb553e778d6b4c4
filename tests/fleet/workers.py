import re

from streamer.engine.shards import SHARD_COUNT


def fleet_settings(harness):
    topic = harness.new_topic("fleet", 2, {"cleanup.policy": "compact"})
    return {"fleet_dir": harness.directory / "shared", "fleet_topic": topic, "session_timeout": "4s"}


def share_of(worker):
    """Returns the worker's number of shards and of partners in its latest run, or None if it has had none."""
    runs = re.findall(r"keeping (\d+) of the \d+ shards, beside (\d+) others", worker.log)
    return tuple(map(int, runs[-1])) if runs else None


def until_shared_out(*workers):
    expected = {(SHARD_COUNT // len(workers), len(workers) - 1)}

    def is_even():
        return {worker.wait_until(lambda w=worker: [share_of(w)], "its log")[0] for worker in workers} == expected

    workers[-1].wait_until(is_even, "an even assignment")
    for worker in workers:
        worker.wait_until_ready()
