"""Zoo's Redis queue as a source and a sink."""
