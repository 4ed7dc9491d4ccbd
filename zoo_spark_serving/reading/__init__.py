"""Reading a job's input columns into batches that the model can take. Start with ``reader.py``."""
