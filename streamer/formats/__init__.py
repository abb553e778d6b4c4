"""Reads messages and files into the engine's batches. What cannot be read is rejected with a reason."""
