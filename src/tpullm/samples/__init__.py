"""A request's state: its samples, their rules and their text."""
