"""MOVED."""

from tpullm.batch.sampling import Choices, packed, unpacked  # noqa: F401
