"""Decides where the first two stages of a step run: updating the stores, and scoring the lists."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from streamer.engine.engine import Engine, EngineCheckpoint, ScoredStep
from streamer.event_time.reorder_buffer import STEP_EVENTS
from streamer.model.events import Step
from streamer.runtime.resources import count_usable_cores

MAX_STEPS_IN_FLIGHT = 2
# A step of lower weight is not part of a backlog, and is not worth handing to another thread.
_MIN_LARGE_STEP_WEIGHT = STEP_EVENTS // 8
# Each pair shard reads the entire change log. That pays only if the other three threads leave a core free.
_MIN_CORES_FOR_PAIR_THREADS = 4
_MAX_PAIR_THREADS = 8


class StepExecutor(Protocol):
    """Runs the stores and the scorer on behalf of one runner, which calls every method from its own thread."""

    @property
    def is_distributed(self) -> bool:
        """Whether some stores are in other processes. If so, reports use the latest step's summary and never wait."""

    def submit_step(self, step: Step, in_flight: Sequence[Future[ScoredStep]], summarize: bool) -> Future[ScoredStep]:
        """Starts `step` after the steps in `in_flight`. With `summarize`, the result must include a summary."""

    def wait_for_step(self, future: Future[ScoredStep]) -> ScoredStep:
        """Returns the result of the oldest step in flight. It is called exactly once for each step."""

    def free_unused_ids(self) -> None:
        """See `Engine.free_unused_ids`. No step may be in flight."""

    def restore(self, checkpoint: EngineCheckpoint, pair_sample: float | None, history_only: bool) -> list[str]:
        """See `Engine.restore`."""

    def shutdown(self) -> None: ...


class ThreadExecutor:
    """Updates the stores on one thread and scores on another. With enough cores, more threads count the item pairs."""

    is_distributed = False

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stores_thread = ThreadPoolExecutor(1, "stores")
        self._scoring_thread = ThreadPoolExecutor(1, "scoring")
        self._pair_threads = start_pair_threads(engine)

    def submit_step(self, step: Step, in_flight: Sequence[Future[ScoredStep]], summarize: bool) -> Future[ScoredStep]:
        """A small step runs on the calling thread if no step is in flight.

        A large step always gets a summary, so that a report during a backlog need not wait for later steps.
        """
        engine = self._engine
        is_large = step.interactions.weight + step.lists.weight >= _MIN_LARGE_STEP_WEIGHT
        if not is_large and not in_flight:
            finished = Future[ScoredStep]()
            finished.set_result(engine.score_step(engine.update_stores(step)))
            return finished
        if len(in_flight) == MAX_STEPS_IN_FLIGHT and not in_flight[0].done():
            engine.prefault_memory()  # The calling thread would otherwise only wait for the oldest step.
        updated = self._stores_thread.submit(engine.update_stores, step, summarize=is_large or summarize)
        return self._scoring_thread.submit(lambda: engine.score_step(updated.result()))

    def wait_for_step(self, future: Future[ScoredStep]) -> ScoredStep:
        return future.result()

    def free_unused_ids(self) -> None:
        self._engine.free_unused_ids()

    def restore(self, checkpoint: EngineCheckpoint, pair_sample: float | None, history_only: bool) -> list[str]:
        return self._engine.restore(checkpoint, pair_sample, history_only)

    def shutdown(self) -> None:
        self._stores_thread.shutdown()
        self._scoring_thread.shutdown()
        self._pair_threads.shutdown()


def start_pair_threads(engine: Engine) -> ThreadPoolExecutor:
    """Returns a pool on which `engine` counts item pairs if there are enough cores. The caller shuts it down."""
    pool = ThreadPoolExecutor(_MAX_PAIR_THREADS, "pairs")
    core_count = count_usable_cores()
    if core_count >= _MIN_CORES_FOR_PAIR_THREADS:
        engine.use_threads(pool.map, min(core_count, _MAX_PAIR_THREADS))
    return pool
