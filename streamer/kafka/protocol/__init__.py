"""Kafka's wire protocol: requests, record batches and compression."""
