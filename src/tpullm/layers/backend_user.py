"""Modules that compute through a `Backend`, and how a model is told its backend and its padding."""

from typing import TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Int

from tpullm.kernels.backend import XLA, Backend

Module = TypeVar("Module", bound=nnx.Module)


class BackendUser(nnx.Module):
    backend: Backend = XLA

    def use(self, backend: Backend) -> None:
        self.backend = backend


class SkipsPadding(nnx.Module):
    live_rows: Int[Array, ""] | None = None
    """Rows from this one on are padding, which may come back as any finite numbers."""


def with_backend(module: Module, backend: Backend) -> Module:
    """Return a copy, which shares every array that the two backends lay out alike."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for user in [node for _, node in nnx.iter_graph(copy) if isinstance(node, BackendUser)]:
        user.use(backend)
    return copy


def with_live_rows(module: Module, count: Int[Array, ""]) -> Module:
    """Return a copy, for use in one trace, whose matmuls and experts skip the rows from `count` on."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    pending: list[object] = [copy]
    while pending:
        node = pending.pop()
        # A user's class may reshape or sort its rows before it multiplies them, so its parts take them all.
        if isinstance(node, nnx.Module) and type(node).__module__.startswith("tpullm."):
            pending += vars(node).values()
            if isinstance(node, SkipsPadding):
                node.live_rows = nnx.data(count)
    return copy
