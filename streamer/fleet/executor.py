"""Drives a sharded engine in step with those of the other workers.

All work on the engine's stores and scores is done on one thread. Two more threads only wait for what the others send,
so that several steps can be on their way at the same time.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Protocol

from streamer.columnar.serialization import SerializedTree
from streamer.engine.engine import EngineCheckpoint, ScoredStep
from streamer.engine.fleet.sharded_engine import Gathered, OwnScores, PendingStep, ShardedEngine
from streamer.model.events import Step
from streamer.runtime.executor import start_pair_threads

LOG, SUMS, NEEDS, CENSUS = "log", "sums", "needs", "census"


class Peers(Protocol):
    def share(self, kind: str, number: int, tree: SerializedTree) -> None:
        """Sends the tree to the other workers. Any thread may call it."""

    def gather(self, kind: str, number: int) -> Gathered:
        """Waits until all others have shared that. Any thread may call it."""

    def busy(self, task: str) -> AbstractContextManager[None]:
        """Marks long work on the caller's thread."""

    def wait_for(self, future: Future[Any]) -> None:
        """Waits on the caller's thread, which goes on with its other duties meanwhile."""


class FleetExecutor:
    """A StepExecutor. Set `peers` before the first step, and then call `take_census`."""

    peers: Peers
    is_distributed = True

    def __init__(self, engine: ShardedEngine) -> None:
        self.engine, self._censuses = engine, 0
        self.started = self.finished = 0  # These count steps.
        self.largest_sample = 0.0  # Workers with different memory limits may restore with different samples.
        self._stores_thread = ThreadPoolExecutor(1, "stores")
        self._log_waiter, self._sums_waiter = ThreadPoolExecutor(1, "logs"), ThreadPoolExecutor(1, "sums")
        self._pair_threads = start_pair_threads(engine.engine)

    def shutdown(self) -> None:
        """The peers must have stopped waiting by now."""
        self._log_waiter.shutdown(cancel_futures=True)
        self._sums_waiter.shutdown(cancel_futures=True)
        self._stores_thread.shutdown()
        self._pair_threads.shutdown()

    def free_unused_ids(self) -> None:
        self.engine.free_ids()

    def restore(self, checkpoint: EngineCheckpoint, pair_sample: float | None, history_only: bool) -> list[str]:
        return self.engine.restore(checkpoint, pair_sample, history_only)

    def take_census(self, pair_sample: float | None = None) -> None:
        """Brings the other workers' users into the item stores. With `pair_sample`, all count the pairs again.

        No step may be in flight.
        """
        self._censuses += 1
        engine, is_needed = self.engine, bool(pair_sample) or self._any_needs_census()
        with self.peers.busy("counting the other workers' users"):
            self.peers.share(CENSUS, self._censuses, engine.census(is_needed, pair_sample))
        censuses = self._gathered(CENSUS)
        with self.peers.busy("counting the other workers' users"):
            engine.take_census(censuses, pair_sample)
        samples = [census["pair_sample"] for census in censuses if census]
        self.largest_sample = max([engine.engine.pair_sample, *samples])

    def submit_step(self, step: Step, in_flight: Sequence[Future[ScoredStep]], summarize: bool) -> Future[ScoredStep]:
        engine, peers, number = self.engine, self.peers, self.started

        def shared[Kept](kind: str, kept: Kept, sent: SerializedTree) -> Kept:
            peers.share(kind, number, sent)
            return kept

        def score(pending: Future[PendingStep]) -> Future[OwnScores]:
            own, logs = pending.result(), peers.gather(LOG, number)
            return self._stores_thread.submit(lambda: shared(SUMS, *engine.score_lists(own, logs)))

        def combine(scored: Future[Future[OwnScores]]) -> ScoredStep:
            arguments = scored.result().result(), peers.gather(SUMS, number)
            return self._stores_thread.submit(engine.combine, *arguments).result()

        updated = self._stores_thread.submit(lambda: shared(LOG, *engine.update_users(step)))
        self.started += 1
        return self._sums_waiter.submit(combine, self._log_waiter.submit(score, updated))

    def wait_for_step(self, future: Future[ScoredStep]) -> ScoredStep:
        self.peers.wait_for(future)
        self.finished += 1
        return future.result()

    def _any_needs_census(self) -> bool:
        self.peers.share(NEEDS, self._censuses, own := {"census": self.engine.needs_census})
        return any((each or own)["census"] for each in self._gathered(NEEDS))

    def _gathered(self, kind: str) -> Gathered:
        self.peers.wait_for(gathered := self._log_waiter.submit(self.peers.gather, kind, self._censuses))
        return gathered.result()
