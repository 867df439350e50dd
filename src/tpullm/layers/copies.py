"""Values that a model holds more than once, so that each device has its own.

A trainer must see each of them once. Copies would get different gradients, and a gradient's norm would count
every one of them.
"""

from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, Shaped

from tpullm.layers.attention import Attention
from tpullm.layers.linear import Linear
from tpullm.layers.norms import AllHeadsRMSNorm


@dataclass(frozen=True, eq=False)
class Copies:
    """It says how some neighbouring axes of an array on the mesh follow from those that one device has."""

    first_axis: int
    shape: tuple[int, ...]
    """The sizes of those axes on one device."""
    sources: Int[np.ndarray, "*on_mesh"]
    """For each place on the mesh, the flat index of its value on one device."""

    @classmethod
    def side_by_side(cls, axis: int, size: int, count: int) -> "Copies":
        """Describe an axis of `size` places, along which each value comes `count` times."""
        return cls(axis, (size // count,), np.arange(size) // count)

    @property
    def axes(self) -> range:
        return range(self.first_axis, self.first_axis + len(self.shape))

    @cached_property
    def originals(self) -> Int[np.ndarray, "*on_one_device"]:
        """For each value, the flat index of its first copy on the mesh."""
        return np.unique(self.sources, return_index=True)[1].reshape(self.shape)


def gather(
    x: Shaped[Array, "..."], indices: Int[Array | np.ndarray, "..."], axes: range
) -> Shaped[Array, "..."]:
    """Return `x` with the values at these flat indices in place of its `axes`."""
    flat = x.reshape(*x.shape[: axes.start], -1, *x.shape[axes.stop :])
    return jnp.take(flat, indices, axes.start, mode="clip")


def copies_in(module: nnx.Module) -> dict[int, Copies]:
    """Return the copies in each array that has some, by the array's `id`."""
    found: list[tuple[nnx.Param | None, Copies]] = []
    for _, node in nnx.iter_graph(module):
        if isinstance(node, Attention) and node.kv_copies > 1:
            qkv, copies = node.qkv, _kv_head_copies(node)
            found += [(param, copies) for param in (qkv.weight, qkv.scale, qkv.zero, qkv.bias)]
        elif isinstance(node, AllHeadsRMSNorm) and node.copies > 1:
            found.append((node.weight, Copies.side_by_side(0, node.weight.get_value().shape[0], node.copies)))
        elif isinstance(node, Linear) and node.scale is not None and node.scale_copies > 1:
            *outputs, groups = node.scale.get_value().shape
            copies = Copies.side_by_side(len(outputs), groups, node.scale_copies)
            found += [(node.scale, copies), (node.zero, copies)]
    return {id(param.get_value()): copies for param, copies in found if param is not None}


def _kv_head_copies(attention: Attention) -> Copies:
    """Each copy of a KV head has its own share of the queries, and of their gates, before the shared rows."""
    spec, origin, count = attention.spec, attention.qkv.origin, attention.kv_copies
    stored_heads, width = attention.qkv.form.weight_type.shape[:2]
    # Gemma 4 has layers without values, or without keys and values.
    shared = 2 * spec.head_dim if origin is None else int(np.sum(origin.rows[0] == origin.rows[1]))
    heads, unshared = stored_heads // count, count * (width - shared)
    places = np.arange(heads * (unshared + shared)).reshape(heads, -1)
    queries = places[:, :unshared].reshape(heads, -1, count, spec.group * spec.head_dim).swapaxes(1, 2)
    keys_values = places[:, unshared:].repeat(count, axis=0)
    return Copies(0, places.shape, np.concatenate([queries.reshape(stored_heads, -1), keys_values], axis=1))
