"""Events: messages that hold much more than the model takes, from which fields are picked by name."""
