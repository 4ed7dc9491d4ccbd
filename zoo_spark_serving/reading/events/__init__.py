"""Reading events: a stream's messages that hold more than the model takes, so that fields are picked by name."""
