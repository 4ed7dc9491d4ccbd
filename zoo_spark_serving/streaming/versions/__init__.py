"""Taking up new model versions while a stream runs."""
