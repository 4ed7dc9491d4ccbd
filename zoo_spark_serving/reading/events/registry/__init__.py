"""Confluent's wire format: a zero byte, the id of a schema in a registry, and Avro, Protobuf or JSON."""
