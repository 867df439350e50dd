"""MOVED."""

from tpullm.batch.inputs import Adapter  # noqa: F401
