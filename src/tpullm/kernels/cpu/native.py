"""MOVED."""

from tpullm.kernels.cpu.backend import NativeBackend  # noqa: F401
