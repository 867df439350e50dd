"""Old names, until their callers use kernels/backend.py."""

from tpullm.kernels.backend import TPU_TUNING as TPU
from tpullm.kernels.backend import Tuning as Platform
from tpullm.kernels.backend import sizes_up_to
from tpullm.kernels.cpu.backend import CPU_TUNING

__all__ = ["TPU", "Platform", "for_depth", "platform_of", "sizes_up_to"]
for_depth = Platform.for_depth


def platform_of(device):
    return CPU_TUNING
