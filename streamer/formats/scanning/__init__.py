"""Locates the mapped values in a batch of messages with compiled scanners, without a Python object per value."""
