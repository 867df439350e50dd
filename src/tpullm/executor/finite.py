"""Finds weights that hold an infinity or a NaN."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from tpullm.base.resources import allowed_cores

_CACHED_BYTES = 1 << 19
_THREADS = 4
"""One core cannot use all of the memory's bandwidth."""


def are_finite(arrays: Sequence[Array]) -> list[bool]:
    if all(a.is_fully_addressable and next(iter(a.devices())).platform == "cpu" for a in arrays):
        # XLA's reductions on a CPU take several times as long, and NumPy reads the same memory.
        shards = [[np.asarray(s.data) for s in a.addressable_shards if not s.replica_id] for a in arrays]
        with ThreadPoolExecutor(min(allowed_cores(), _THREADS)) as pool:
            return list(pool.map(lambda own: all(map(_on_host, own)), shards))
    return np.asarray(_on_device(list(arrays))).tolist()


@jax.jit
def _on_device(arrays: list[Array]) -> Bool[Array, "arrays"]:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays])


def _on_host(array: np.ndarray) -> bool:
    """Read as integers, the floats of one sign are in order of size, and those not finite come last."""
    dtype = array.dtype
    unsigned, signed = f"u{dtype.itemsize}", f"i{dtype.itemsize}"
    largest, lowest = np.array([jnp.finfo(dtype).max, jnp.finfo(dtype).min], dtype).view(unsigned).tolist()
    bits, step = array.reshape(-1).view(unsigned), _CACHED_BYTES // dtype.itemsize
    pieces = (bits[at : at + step] for at in range(0, len(bits), step))
    return all(piece.max() <= lowest and piece.view(signed).max() <= largest for piece in pieces)
