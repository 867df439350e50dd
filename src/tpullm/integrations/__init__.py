"""Adapters for other libraries, each of which needs an extra."""
