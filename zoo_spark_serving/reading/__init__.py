"""From columns and payloads to the model's inputs."""
