"""The commands that run without a worker: replay, backfill, check and explain."""
