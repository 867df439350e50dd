"""MOVED."""

from tpullm.kernels.xla.sampling_ops import SPLIT, ShardedSamplingOps  # noqa: F401
