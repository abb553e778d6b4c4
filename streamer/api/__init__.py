"""The Python API, for notebooks and programs. Import its public names from `streamer`, not from here."""
