"""Detects streams whose timestamps differ by a time zone offset."""
