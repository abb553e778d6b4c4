"""Reads Avro, Protobuf and JSON Schema with a Confluent-compatible Schema Registry. It needs the extra `registry`."""
