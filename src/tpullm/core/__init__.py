"""The step, and the record of requests."""
