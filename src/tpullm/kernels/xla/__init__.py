"""The XLA form of every operation, which the other kernels are tested against."""

from tpullm.kernels.xla.attention import XlaAttention

__all__ = ["XlaAttention"]
