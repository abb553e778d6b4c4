"""Checks that find input which is valid but gives wrong metrics."""
