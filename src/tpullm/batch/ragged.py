"""MOVED."""

from tpullm.batch.inputs import Mask, Ragged, padded  # noqa: F401
