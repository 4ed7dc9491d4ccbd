"""The ways in which Spark hands columns to Python."""
