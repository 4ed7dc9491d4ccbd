"""Resuming and increments: scoring only the keys that have no answer yet."""
