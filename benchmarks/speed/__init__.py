"""Throughput, latency and memory of every interface, and of other stream processors that only parse the messages."""
