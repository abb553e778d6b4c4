"""The engine-side parts of a fleet. Nothing else in the engine imports them."""
