"""Where a job's rows go: files, a Parquet table, or a table with commits of its own."""
