"""Scoring files into files: what the ``score`` command runs."""
