"""What the driver and the workers share for checking a model: inputs to try it on, and comparing its answers."""
