"""Arrow columns to and from NumPy batches."""
