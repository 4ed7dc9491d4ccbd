"""Kafka as a source and a sink, and a broker for development."""
