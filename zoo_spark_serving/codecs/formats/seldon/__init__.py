"""Seldon Core's v1 message."""
