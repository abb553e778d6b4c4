"""The plain data that the engine takes and returns."""
