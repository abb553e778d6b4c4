"""Converters for ids, timestamps, numbers and labels, shared by Kafka messages, files and data frames."""
