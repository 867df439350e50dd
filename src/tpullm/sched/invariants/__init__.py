"""The rules that the scheduler's state and plans obey. docs/invariants.md explains each.

Everything is worked out again here from the samples, the slow and obvious way.
"""
