"""Saved state on disk: its file format, its directory, and the migrations from earlier formats."""
