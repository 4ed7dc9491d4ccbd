"""Scoring in a sandbox, so that a row which hangs or crashes the process costs only that row."""
