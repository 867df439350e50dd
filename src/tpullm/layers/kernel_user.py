"""Old names, until their callers use layers/backend_user.py."""

from tpullm.layers.backend_user import Module
from tpullm.layers.backend_user import with_backend as with_kernels

__all__ = ["Module", "with_kernels"]
