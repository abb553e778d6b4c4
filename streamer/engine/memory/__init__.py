"""Containers for compiled code: they hold millions of small values without a Python object for each."""
