"""Modules that compute through `Backend`, and how a model changes from some to others."""

from typing import TypeVar

import jax
from flax import nnx

from tpullm.kernels.backend import XLA, Backend

Module = TypeVar("Module", bound=nnx.Module)


class KernelUser(nnx.Module):
    kernels: Backend = XLA

    def use(self, kernels: Backend) -> None:
        self.kernels = kernels


def with_kernels(module: Module, kernels: Backend) -> Module:
    """A copy, which shares every array that the two kinds of kernels lay out alike."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for user in [node for _, node in nnx.iter_graph(copy) if isinstance(node, KernelUser)]:
        user.use(kernels)
    return copy
