"""The delta rule as a Pallas kernel. A head's state stays in VMEM for all of a row's chunks."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32, Int

from tpullm.batch.plan import NO_BLOCK
from tpullm.kernels.pallas.layout import LANES
from tpullm.kernels.states import Mixed, SsmState, StateTable
from tpullm.kernels.xla.head_rules import delta_chunk, delta_step
from tpullm.kernels.xla.recurrent import CHUNK
from tpullm.kernels.xla.recurrent_forms import DeltaRule

Ref = Array
"""A piece of HBM, VMEM or SMEM."""


@partial(jax.jit, static_argnames="interpret")
def ragged_delta_rule(
    ssm_state: SsmState, inputs: DeltaRule, table: StateTable, interpret: bool | pltpu.InterpretParams
) -> tuple[Mixed, SsmState]:
    q, k, v, log_decay, beta = inputs
    num_tokens, key_heads, group, value_dim = v.shape
    # Planes, since a copy may start at any row of one: the query, the key, each value, and the rates.
    rates = jnp.concatenate([log_decay, beta], axis=3).reshape(num_tokens, key_heads, 1, -1)
    padded = [jnp.pad(x, ((0, CHUNK), (0, 0), (0, 0), (0, LANES - x.shape[3]))) for x in (q, k, v, rates)]
    planes = jnp.concatenate(padded, axis=2).transpose(1, 2, 0, 3)
    smem, hbm = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pltpu.HBM)
    out, ssm_state = pl.pallas_call(
        _kernel,
        out_shape=(
            jax.ShapeDtypeStruct((key_heads, group, *planes.shape[2:]), jnp.float32),
            jax.ShapeDtypeStruct(ssm_state.shape, jnp.float32),
        ),
        grid=(key_heads,),
        in_specs=[smem, hbm, hbm],
        out_specs=(hbm, hbm),
        scratch_shapes=[
            pltpu.VMEM((group + 3, CHUNK, LANES), jnp.float32),
            pltpu.VMEM((group, CHUNK, LANES), jnp.float32),
            pltpu.VMEM(ssm_state.shape[2:], jnp.float32),
        ],
        input_output_aliases={2: 1},
        interpret=interpret,
        name="delta_rule",
    )(table, planes, ssm_state)
    return out[:, :, :num_tokens, :value_dim].transpose(2, 0, 1, 3), ssm_state


def _kernel(
    table: Ref, planes: Ref, _: Ref, out: Ref, ssm_state: Ref, chunk_in: Ref, chunk_out: Ref, state: Ref
) -> None:
    """Run one key head. A chunk's output overhangs its row, and the rows that follow write over that."""
    head, group = pl.program_id(0), chunk_out.shape[0]
    key_dim, value_dim = state.shape[0] // group, state.shape[1]

    def run(rule: Callable, size: int, start: Int[Array, ""], count: Int[Array, ""]) -> None:
        pltpu.sync_copy(planes.at[head, :, pl.ds(start, size)], chunk_in.at[:, pl.ds(0, size)])
        real = jax.lax.broadcasted_iota(jnp.int32, (size, LANES), 0) < count

        def plane(index: int) -> Float32[Array, "size 128"]:
            return jnp.where(real, chunk_in[index, :size], 0)

        q, k, rates = plane(0)[:, :key_dim], plane(1)[:, :key_dim], plane(group + 2)
        for i in range(group):
            keys, v = pl.ds(i * key_dim, key_dim), plane(2 + i)[:, :value_dim]
            log_decay, beta = rates[:, 2 * i : 2 * i + 1], rates[:, 2 * i + 1 : 2 * i + 2]
            state[keys], chunk_out[i, :size, :value_dim] = rule(state[keys], q, k, v, log_decay, beta)
        pltpu.sync_copy(chunk_out.at[:, pl.ds(0, size)], out.at[head, :, pl.ds(start, size)])

    def one_row(row: Int[Array, ""]) -> None:
        first, count, kept, source, target = (table[row, column] for column in range(5))
        pl.when(source != NO_BLOCK)(lambda: pltpu.sync_copy(ssm_state.at[source, head], state))

        @pl.when(source == NO_BLOCK)
        def clear() -> None:
            state[...] = jnp.zeros(state.shape, jnp.float32)

        def piece(start: Int[Array, ""]) -> Int[Array, ""]:
            size = jnp.minimum(jnp.where(start < kept, kept, count) - start, CHUNK)
            pl.when(size == 1)(lambda: run(delta_step, 1, first + start, size))
            pl.when(size > 1)(lambda: run(delta_chunk, CHUNK, first + start, size))
            keeps = (start + size == kept) & (target != NO_BLOCK)
            pl.when(keeps)(lambda: pltpu.sync_copy(state, ssm_state.at[target, head]))
            return start + size

        jax.lax.while_loop(lambda start: start < count, piece, jnp.int32(0))

    pl.loop(0, table.shape[0])(lambda row: pl.when(table[row, 1] > 0)(lambda: one_row(row)))
