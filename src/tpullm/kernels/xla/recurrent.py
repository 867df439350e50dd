"""A gated delta net, for a ragged step whose states are in slots, and for a dense batch.

A head's state is a matrix from keys to values. Each token lets it decay, moves what it holds for the
token's key towards the token's value, and then reads it with the token's query. `step` and `chunk` apply
that rule to one value head, in operations that both XLA and Pallas have.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

from tpullm.batch.plan import NO_BLOCK
from tpullm.kernels import operands
from tpullm.kernels.operands import DeltaOutputs, DeltaParams, DeltaSpec, Projected, Rates, StateTable

Convolved = Float32[Array, "tokens key_heads channels"]
RowState = Float32[Array, "key_heads group*key_dim value_dim"]
BySlot = Float32[Array, "slots _ _ _"]
Carry = tuple[DeltaOutputs, operands.SsmState]
State = Float[Array, "key_dim value_dim"]
Keys = Float[Array, "tokens key_dim"]
Values = Float[Array, "tokens value_dim"]
Column = Float[Array, "tokens 1"]

CHUNK = 64
_DECODES_AT_ONCE = 8
_FORGET_ALL = -1e4
"""The log of a decay that leaves exactly nothing. It is finite, because it is multiplied by zeros."""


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


def step(state: State, q: Keys, k: Keys, v: Values, log_decay: Column, beta: Column) -> tuple[State, Values]:
    """Apply the rule to one token."""
    state, key = state * jnp.exp(log_decay.sum()), _as_column(k)
    state += key * ((v - (key * state).sum(axis=0, keepdims=True)) * beta.sum())
    return state, (_as_column(q) * state).sum(axis=0, keepdims=True)


def chunk(state: State, q: Keys, k: Keys, v: Values, log_decay: Column, beta: Column) -> tuple[State, Values]:
    """Apply the rule to several tokens, as matmuls. A token that is all zeros changes nothing."""
    later, earlier = _indices(len(k))
    # Sums over each stretch itself: a difference of two running sums would lose a small decay.
    between = _dot((later >= earlier).astype(jnp.float32), jnp.where(later > earlier, log_decay, 0))
    decay = jnp.where(later >= earlier, jnp.exp(between), 0)
    from_start, to_end = jnp.exp(between[:, :1] + log_decay[:1]), _as_column(decay[len(k) - 1 :])
    # What a token writes depends on what those before it wrote, which is a triangular system.
    overlaps = jnp.where(later > earlier, beta * decay * _dot(k, k.T), 0)
    written = _dot(_inverse_of_one_plus(overlaps), beta * (v - from_start * _dot(k, state)))
    out = from_start * _dot(q, state) + _dot(decay * _dot(q, k.T), written)
    return jnp.exp(log_decay.sum()) * state + _dot((k * to_end).T, written), out


def convolve(
    conv_state: operands.ConvState, x: Projected, table: StateTable, params: DeltaParams, spec: DeltaSpec
) -> tuple[Convolved, operands.ConvState]:
    first, count, kept, source, target = table.T
    x, back = x[..., : spec.channels], spec.width - 1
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


def ragged_delta_rule(ssm_state: operands.SsmState, inputs: DeltaInputs, table: StateTable) -> Carry:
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
        states, outputs = jax.vmap(partial(_on_every_head, step))(_read(ssm_state, source), by_row)
        out = out.at[jnp.where(real, first, num_tokens)].set(outputs[:, 0], mode="drop")
        return out, _write(ssm_state, jnp.where(real, target, NO_BLOCK), states)

    carry = (jnp.zeros_like(inputs.v), ssm_state)
    carry = jax.lax.fori_loop(0, num_prefills, partial(_prefill, inputs, table), carry)
    return jax.lax.fori_loop(0, -((num_prefills - num_rows) // batch), decodes, carry)


def _prefill(inputs: DeltaInputs, table: StateTable, row: Int[Array, ""], carry: Carry) -> Carry:
    """Run one row. Its drafts start a chunk of their own, so that the state before them can be kept."""
    first, count, kept, source, target = table[row]
    size = min(CHUNK, len(inputs.v))
    num_kept_chunks = -(-kept // size)

    def one_chunk(i: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, state, kept_state = carry
        keeps = i < num_kept_chunks
        offsets = jnp.where(keeps, i * size, kept + (i - num_kept_chunks) * size) + jnp.arange(size)
        real = offsets < jnp.where(keeps, kept, count)
        state, outputs = _on_every_head(chunk, state, inputs.take(first + offsets, real))
        out = out.at[jnp.where(real, first + offsets, len(out))].set(outputs, mode="drop")
        return out, state, jnp.where(keeps, state, kept_state)

    out, ssm_state = carry
    state = _read(ssm_state, source)
    num_chunks = num_kept_chunks - (kept - count) // size
    out, _, state = jax.lax.fori_loop(0, num_chunks, one_chunk, (out, state, state))
    return out, _write(ssm_state, target, state)


def dense_delta_net(
    projected: Projected, rates: Rates, params: DeltaParams, spec: DeltaSpec, texts: operands.Texts
) -> DeltaOutputs:
    """The tokens come a row after another."""
    assert texts.chunks
    (batch, length), (columns, sources, targets) = texts.positions.shape, texts.chunks
    num_slots = 1 + len(sources) - -(-length // columns.shape[2])

    def one_chunk(states: operands.SsmState, chunk_of: tuple) -> tuple[operands.SsmState, DeltaOutputs]:
        inputs, source, target = chunk_of
        state, out = jax.checkpoint(partial(_on_every_head, chunk))(states[source], inputs)
        return states.at[0].set(state).at[target].set(state), out

    def one_row(projected: Array, rates: Array, positions: Array, parents: Array, columns: Array) -> Array:
        # The convolution reads a token's ancestors, and the state is emptied at the start of each text.
        x, ancestors, terms = projected[..., : spec.channels], jnp.arange(length), []
        for tap in reversed(range(spec.width)):
            terms.append(
                params.conv_weight[:, tap] * jnp.where(ancestors[:, None, None] < 0, 0, x[ancestors])
            )
            ancestors = jnp.where(ancestors < 0, -1, parents[ancestors])
        inputs = DeltaInputs.of(sum(terms[1:], terms[0]), rates, params, spec)
        log_decay = jnp.where(positions[:, None, None, None] == 0, _FORGET_ALL, inputs.log_decay)
        chunks = jax.vmap(inputs._replace(log_decay=log_decay).take)(columns, columns < length)
        empty = jnp.zeros(spec.state_types(num_slots).ssm_state.shape, jnp.float32)
        _, out = jax.lax.scan(one_chunk, empty, (chunks, sources, targets))
        return jnp.zeros_like(inputs.v).at[columns].add(out, mode="drop")

    by_row = [x.reshape(batch, length, *x.shape[1:]) for x in (projected, rates)]
    places = [jnp.asarray(x) for x in (texts.positions, texts.parents, columns)]
    out = jax.vmap(one_row)(*by_row, *places)
    return gated_norm(out.reshape(-1, *out.shape[2:]), projected, params, spec)


def _on_every_head(rule: Callable, state: RowState, inputs: DeltaInputs) -> tuple[RowState, DeltaOutputs]:
    q, k, v, log_decay, beta = inputs
    over_group = jax.vmap(rule, (0, None, None, 1, 1, 1), (0, 1))
    over_heads = jax.vmap(over_group, (0, 1, 1, 1, 1, 1), (0, 1))
    by_head = state.reshape(len(state), -1, k.shape[3], v.shape[3])
    by_head, out = over_heads(by_head, q[:, :, 0], k[:, :, 0], v, log_decay, beta)
    return by_head.reshape(state.shape), out


def gated_norm(out: DeltaOutputs, projected: Projected, params: DeltaParams, spec: DeltaSpec) -> DeltaOutputs:
    out *= jax.lax.rsqrt(jnp.square(out).mean(axis=3, keepdims=True) + spec.eps) * params.gain
    return out * jax.nn.silu(projected[..., spec.channels :]).reshape(out.shape)


def _read(array: BySlot, slots: Int[Array, "*rows"]) -> Float32[Array, "*rows _ _ _"]:
    return jnp.where((slots == NO_BLOCK)[..., None, None, None], 0, array[slots])


def _write(array: BySlot, slots: Int[Array, "*rows"], values: Float32[Array, "*rows _ _ _"]) -> BySlot:
    return array.at[jnp.where(slots == NO_BLOCK, len(array), slots)].set(values, mode="drop")


def _inverse_of_one_plus(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Invert by diagonal blocks of doubling size. A series in its powers overflows when keys repeat."""
    row, column = _indices(len(lower))
    inverse = (row == column).astype(jnp.float32) - jnp.where(row ^ column == 1, lower, 0)
    for level in range(1, (len(lower) - 1).bit_length()):
        joining = jnp.where((row ^ column) >> level == 1, lower, 0)
        inverse -= _dot(_dot(inverse, joining), inverse)
    return inverse


def _as_column(row: Float[Array, "1 n"]) -> Float[Array, "n 1"]:
    """A TPU transposes only whole tiles."""
    first, second = _indices(row.shape[1])
    return jnp.where(first == second, row, 0).sum(axis=1, keepdims=True)


def _indices(size: int) -> list[Int[Array, "size size"]]:
    return [jax.lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1)]


def _dot(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    return jnp.dot(a, b, precision=jax.lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
