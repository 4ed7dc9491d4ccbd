"""The worker's side: from input columns to one result per row."""
