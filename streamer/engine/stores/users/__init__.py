"""The stores that are keyed by user."""
