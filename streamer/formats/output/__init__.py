"""Serializes scores."""
