"""Composed models in files and saved folders."""
