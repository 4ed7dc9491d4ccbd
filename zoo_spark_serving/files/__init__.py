"""The command's input: files or a table, as the rows to score."""
