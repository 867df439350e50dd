"""Ragged paged attention: one contract and its back ends."""
