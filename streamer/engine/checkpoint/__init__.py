"""The per-user records in an engine's checkpoint: how they are split into shards, and how increments are merged."""
