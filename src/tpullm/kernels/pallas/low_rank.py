"""Adapters' products. A tile of rows reads the slots that its rows use, and no others."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32, Int32

from tpullm.kernels.pallas.layout import round_up
from tpullm.kernels.pallas.matmul import Target

MOST_OUTPUTS = 8192


def row_tile(rows: int) -> int:
    return min(round_up(rows, 8), 64)


@partial(jax.jit, static_argnames="target")
def adapter_product(
    x: Float32[Array, "rows in"],
    down: Float32[Array, "slots rank in"],
    up: Float32[Array, "slots rank out"],
    slots: Int32[Array, "rows 1"],
    *,
    target: Target,
) -> Float32[Array, "rows out"]:
    """The rows are whole tiles. Those in slot -1 become anything."""
    (count, rank, outputs), height = up.shape, row_tile(len(x))
    width = min(outputs, MOST_OUTPUTS)
    # A visit is one slot's work on one tile of rows. Those that are needed come first, in order.
    needed = (slots.reshape(-1, height, 1) == jnp.arange(count)).any(axis=1).ravel()
    tiles, visited = jnp.divmod(jnp.argsort(~needed, stable=True)[: len(x)].astype(jnp.int32), count)

    def of_rows(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((height, size), lambda j, v, tiles, visited: (tiles[v], 0))

    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(outputs, width), needed.sum(dtype=jnp.int32)),
            in_specs=[
                of_rows(x.shape[1]),
                pl.BlockSpec((None, rank, x.shape[1]), lambda j, v, tiles, visited: (visited[v], 0, 0)),
                pl.BlockSpec((None, rank, width), lambda j, v, tiles, visited: (visited[v], 0, j)),
                of_rows(1),
            ],
            out_specs=pl.BlockSpec((height, width), lambda j, v, tiles, visited: (tiles[v], j)),
        ),
        compiler_params=target.compiler_params("parallel", "arbitrary"),
        interpret=target.interpret,
        name="low_rank",
    )(tiles, visited, x, down, up, slots)


def _kernel(
    _: jax.Ref, visited: jax.Ref, x: jax.Ref, down: jax.Ref, up: jax.Ref, slots: jax.Ref, out: jax.Ref
) -> None:
    dot = partial(jax.lax.dot_general, precision=jax.lax.Precision.HIGHEST)
    low = dot(x[...], down[...], (((1,), (1,)), ((), ())))
    in_slot = jnp.broadcast_to(slots[...], out.shape) == visited[pl.program_id(1)]
    out[...] = jnp.where(in_slot, dot(low, up[...], (((1,), (0,)), ((), ()))), out[...])
