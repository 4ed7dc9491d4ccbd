"""Parquet files that the Python workers read themselves."""
