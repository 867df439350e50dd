"""MOVED."""

from tpullm.executor.sampler import padded_settings  # noqa: F401
