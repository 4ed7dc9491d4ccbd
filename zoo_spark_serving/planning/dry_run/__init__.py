"""Trying the model on the driver before a job: its checks, and the supervised process in which they may run."""
