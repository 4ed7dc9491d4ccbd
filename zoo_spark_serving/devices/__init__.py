"""Choosing a device, and running one model on each GPU for all of an executor's tasks."""
