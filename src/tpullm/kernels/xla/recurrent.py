"""The parts of a gated delta net, for a ragged step whose states are in slots."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from tpullm.batch.plan import NO_BLOCK
from tpullm.kernels.operands import (
    ConvState,
    DeltaOutputs,
    DeltaParams,
    DeltaSpec,
    Projected,
    Rates,
    SsmState,
    StateTable,
)
from tpullm.kernels.xla import delta_rule

Convolved = Float32[Array, "tokens key_heads channels"]
RowState = Float32[Array, "key_heads group*key_dim value_dim"]
Carry = tuple[DeltaOutputs, SsmState]

_DECODES_AT_ONCE = 8


class DeltaInputs(NamedTuple):
    """What the delta rule takes."""

    q: Float32[Array, "tokens key_heads 1 key_dim"]
    k: Float32[Array, "tokens key_heads 1 key_dim"]
    v: DeltaOutputs
    log_decay: Float32[Array, "tokens key_heads group 1"]
    beta: Float32[Array, "tokens key_heads group 1"]

    @classmethod
    def of(cls, convolved: Convolved, rates: Rates, params: DeltaParams, spec: DeltaSpec) -> "DeltaInputs":
        q, k, v = jnp.split(jax.nn.silu(convolved)[:, :, None], [spec.key_dim, 2 * spec.key_dim], axis=3)
        q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(axis=3, keepdims=True) + 1e-6) for x in (q, k))
        log_decay = -jnp.exp(params.log_rate) * jax.nn.softplus(rates[:, :, 1] + params.rate_bias)
        beta = jax.nn.sigmoid(rates[:, :, 0])
        v = v.reshape(*log_decay.shape, -1)
        return cls(q * spec.key_dim**-0.5, k, v, log_decay[..., None], beta[..., None])

    def take(self, tokens: Int[Array, "some"], real: Bool[Array, "some"]) -> "DeltaInputs":
        """Gather some tokens. Those that are not `real` become zeros."""
        real = real[:, None, None, None]
        return DeltaInputs(*(jnp.where(real, x.at[tokens].get(mode="clip"), 0) for x in self))


def convolve(
    conv_state: ConvState, projected: Projected, table: StateTable, params: DeltaParams, spec: DeltaSpec
) -> tuple[Convolved, ConvState]:
    first, count, kept, source, target = table.T
    x, back = projected[..., : spec.channels], spec.width - 1
    earlier = _read(conv_state, source).swapaxes(1, 2)
    inputs = jnp.concatenate([earlier.reshape(-1, *x.shape[1:]), x])

    def input_at(row: Int[Array, "n"], offset: Int[Array, "n"]) -> Float32[Array, "n key_heads channels"]:
        """Negative offsets reach into the row's state."""
        start = jnp.where(offset < 0, (row + 1) * back, len(table) * back + first[row])
        return inputs.at[start + offset].get(mode="clip")

    tokens = jnp.arange(len(x))
    rows = ((first <= tokens[:, None]) & (tokens[:, None] < first + count)).argmax(axis=1)
    offsets = tokens - first[rows] - back
    terms = [params.conv_weight[:, i] * input_at(rows, offsets + i) for i in range(spec.width)]
    latest = jnp.stack([input_at(jnp.arange(len(table)), kept - back + i) for i in range(back)], axis=2)
    conv_state = _write(conv_state, jnp.where(count > 0, target, NO_BLOCK), latest)
    return sum(terms[1:], terms[0]), conv_state


def ragged_delta_rule(ssm_state: SsmState, inputs: DeltaInputs, table: StateTable) -> Carry:
    """Run the rule in chunks for each row of several tokens, and then as steps for the rows of one."""
    num_tokens, batch = len(inputs.v), min(_DECODES_AT_ONCE, len(table))
    counts = table[:, 1]
    num_prefills, num_rows = (counts > 1).sum(), (counts > 0).sum()

    def decodes(i: Int[Array, ""], carry: Carry) -> Carry:
        out, ssm_state = carry
        rows = num_prefills + i * batch + jnp.arange(batch)
        real = rows < num_rows
        first, _, _, source, target = table.at[rows].get(mode="clip").T
        by_row = jax.tree.map(lambda x: x[:, None], inputs.take(first, real))
        states, outputs = jax.vmap(partial(on_every_head, delta_rule.step))(_read(ssm_state, source), by_row)
        out = out.at[jnp.where(real, first, num_tokens)].set(outputs[:, 0], mode="drop")
        return out, _write(ssm_state, jnp.where(real, target, NO_BLOCK), states)

    carry = (jnp.zeros_like(inputs.v), ssm_state)
    carry = jax.lax.fori_loop(0, num_prefills, partial(_prefill, inputs, table), carry)
    return jax.lax.fori_loop(0, -((num_prefills - num_rows) // batch), decodes, carry)


def _prefill(inputs: DeltaInputs, table: StateTable, row: Int[Array, ""], carry: Carry) -> Carry:
    """Run one row. Its drafts start a chunk of their own, so that the state before them can be kept."""
    first, count, kept, source, target = table[row]
    size = min(delta_rule.CHUNK, len(inputs.v))
    num_kept_chunks = -(-kept // size)

    def one_chunk(i: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, state, kept_state = carry
        keeps = i < num_kept_chunks
        offsets = jnp.where(keeps, i * size, kept + (i - num_kept_chunks) * size) + jnp.arange(size)
        real = offsets < jnp.where(keeps, kept, count)
        state, outputs = on_every_head(delta_rule.chunk, state, inputs.take(first + offsets, real))
        out = out.at[jnp.where(real, first + offsets, len(out))].set(outputs, mode="drop")
        return out, state, jnp.where(keeps, state, kept_state)

    out, ssm_state = carry
    state = _read(ssm_state, source)
    num_chunks = num_kept_chunks - (kept - count) // size
    out, _, state = jax.lax.fori_loop(0, num_chunks, one_chunk, (out, state, state))
    return out, _write(ssm_state, target, state)


def on_every_head(rule: Callable, state: RowState, inputs: DeltaInputs) -> tuple[RowState, DeltaOutputs]:
    q, k, v, log_decay, beta = inputs
    over_group = jax.vmap(rule, (0, None, None, 1, 1, 1), (0, 1))
    over_heads = jax.vmap(over_group, (0, 1, 1, 1, 1, 1), (0, 1))
    by_head = state.reshape(len(state), -1, k.shape[3], v.shape[3])
    by_head, out = over_heads(by_head, q[:, :, 0], k[:, :, 0], v, log_decay, beta)
    return by_head.reshape(state.shape), out


def gated_norm(out: DeltaOutputs, projected: Projected, params: DeltaParams, spec: DeltaSpec) -> DeltaOutputs:
    out *= jax.lax.rsqrt(jnp.square(out).mean(axis=3, keepdims=True) + spec.eps) * params.gain
    return out * jax.nn.silu(projected[..., spec.channels :]).reshape(out.shape)


def _read(array: Float32[Array, "slots _ _ _"], slots: Int[Array, "*rows"]) -> Float32[Array, "*rows _ _ _"]:
    return jnp.where((slots == NO_BLOCK)[..., None, None, None], 0, array[slots])


def _write(
    array: Float32[Array, "slots _ _ _"], slots: Int[Array, "*rows"], values: Float32[Array, "*rows _ _ _"]
) -> Float32[Array, "slots _ _ _"]:
    return array.at[jnp.where(slots == NO_BLOCK, len(array), slots)].set(values, mode="drop")
