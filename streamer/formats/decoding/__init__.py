"""Decodes messages and table rows into event batches."""
