"""The stores that are keyed by item."""
