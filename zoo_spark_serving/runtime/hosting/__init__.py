"""Where a worker runs its models, and how long it keeps them."""
