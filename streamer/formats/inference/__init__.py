"""Infers the field mapping of a file or data frame, and rejects ambiguous input."""
