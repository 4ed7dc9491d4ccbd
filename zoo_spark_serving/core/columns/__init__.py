"""Converting Arrow columns to and from what models work with: NumPy batches and pandas DataFrames."""
