"""Our own model folder."""
