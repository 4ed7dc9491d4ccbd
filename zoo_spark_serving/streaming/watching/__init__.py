"""A running stream as its operator sees it: the log, metrics and health."""
