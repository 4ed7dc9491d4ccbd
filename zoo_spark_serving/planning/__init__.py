"""What the driver decides before a job: the signature, the checks and the engine. Start with ``planner.py``."""
