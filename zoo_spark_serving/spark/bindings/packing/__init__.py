"""Numbers cross to Python as bytes. Spark's Arrow writer takes each value, and each column of a row, by itself."""
