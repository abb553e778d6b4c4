"""The one runner behind `run`, `replay`, `backfill` and the Python API, and what it needs to start."""
