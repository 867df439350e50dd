"""Low-rank adapters on a layer's linears. Each token of a batch may have a different one, or none."""

from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tpullm.layers import products
from tpullm.layers.linear import Linear, Origin
from tpullm.layers.sharding import sharding_for

Module = TypeVar("Module")


class Factors(NamedTuple):
    """An adapter adds `b @ a` to one stored matrix."""

    a: Float[Array | np.ndarray, "rank in"]
    b: Float[Array | np.ndarray, "out rank"]


class Delta(NamedTuple):
    """Every slot's factors for one Linear, in float32. The ranks of fused matrices lie side by side."""

    down: Float[Array, "slots ranks in"]
    up: Float[Array, "slots ranks *out"]


Deltas = dict[str, Delta]
"""By the keys of `origins`."""


def adapted(module: Module, deltas: Deltas | None, slots: Int[Array, "tokens"] | None) -> Module:
    """Changes `module`, which must be a trace's own copy. A token in slot -1 has no adapter."""
    if deltas is not None and slots is not None:
        for key, (linear, _) in _linears(module).items():
            if key in deltas:
                linear.correction = partial(_correction, deltas[key], slots)
    return module


def origins(module: object) -> dict[str, Origin]:
    """Those of the linears in `module` that can be adapted: all but routers and stacks of experts."""
    return {key: origin for key, (_, origin) in _linears(module).items()}


def delta_types(origin: Origin, count: int, rank: int, mesh: Mesh) -> Delta:
    def array(shape: tuple[int, ...], axes: tuple[str | None, ...]) -> Array:
        shape, sharding = (count, len(origin.sizes) * rank, *shape), sharding_for(mesh, (None, None, *axes))
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)  # type: ignore[return-value]

    return Delta(array((origin.in_size,), (origin.in_axis,)), array(origin.out_shape, origin.out_axes))


def fused(origin: Origin, factors: Mapping[str, Factors], rank: int, xp: ModuleType) -> Delta:
    """One slot's worth, made with NumPy or jax.numpy. Lower ranks and missing matrices leave zeros."""
    downs, ups, ranks = [], [], len(origin.sizes) * rank
    for index, (name, size) in enumerate(origin.sizes):
        nothing = Factors(np.zeros((0, origin.in_size), np.float32), np.zeros((size, 0), np.float32))
        a, b = factors.get(name, nothing)
        downs.append(xp.pad(a, ((0, rank - len(a)), (0, 0))))
        ups.append(xp.pad(b, ((0, 0), (index * rank, ranks - index * rank - len(a)))))
    return Delta(xp.concatenate(downs)[None], xp.moveaxis(xp.concatenate(ups)[origin.rows], -1, 0)[None])


def _linears(module: object) -> dict[str, tuple[Linear, Origin]]:
    nodes = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Linear))
    return {n.origin.sizes[0][0]: (n, n.origin) for n in nodes if isinstance(n, Linear) and n.origin}


def _correction(delta: Delta, slots: Int[Array, "tokens"], x: products.Inputs) -> products.Product:
    """Every slot's product is taken: slots are few and thin, and gathering each token's would cost more."""
    low = products.dot(x.astype(jnp.float32), delta.down)
    # A select and not a product: another slot's result may have overflowed.
    own = jnp.where((slots[:, None] == jnp.arange(len(delta.down)))[..., None], low, 0).reshape(len(x), -1)
    y = jnp.dot(own, delta.up.reshape(own.shape[1], -1), precision=jax.lax.Precision.HIGHEST)
    return y.reshape(len(x), *delta.up.shape[2:])
