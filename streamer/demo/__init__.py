"""Simulated traffic for trying streamer out."""
