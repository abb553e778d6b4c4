from tests.worker.conftest import harness, movietweetings

__all__ = ["harness", "movietweetings"]
