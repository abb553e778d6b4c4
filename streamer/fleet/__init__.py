"""Several workers in one consumer group, each with some shards of the users. docs/scaling.md has the method."""
