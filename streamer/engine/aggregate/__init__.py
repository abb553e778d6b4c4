"""Aggregates the scores of single lists into metric values for each segment and window."""
