"""Compares streamer's metric values with those of offline evaluation libraries, on the same data."""
