"""A gated delta net between its projections: a short convolution, the delta rule and a gated norm.

This is the XLA form, for a ragged step whose states are in slots. Slots that a row does not read, and other
rows' tokens, may hold NaN: neither may change its result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Int32

from tpullm.batch.plan import NO_BLOCK
from tpullm.batch.ragged import Ragged, padded
from tpullm.kernels import delta_rule

Projected = Float32[Array, "tokens key_heads channels+values"]
"""Each key head's query, key and values, and then the gates of its outputs."""
Rates = Float32[Array, "tokens key_heads 2 group"]
"""Before their activations: how strongly a token is written, and how much is forgotten."""
Outputs = Float32[Array, "tokens key_heads group value_dim"]
Memories = Float32[Array, "slots key_heads group*key_dim value_dim"]
Table = Int[Array, "rows 5"]
"""A row's first token, its number of tokens, how many of them enter its state, and its `StateSlots`."""

_STEPS_AT_ONCE = 8


@dataclass(frozen=True)
class DeltaSpec:
    """One layer's, as one device sees it. Each key head serves `group` value heads."""

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    width: int
    """Of the convolution, in tokens."""
    eps: float

    @property
    def channels(self) -> int:
        """Of one key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    def state_types(self, slots: int) -> "States":
        tails = (slots, self.key_heads, self.width - 1, self.channels)
        memories = (slots, self.key_heads, self.group * self.key_dim, self.value_dim)
        return States(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in (tails, memories)))  # type: ignore[arg-type]


class DeltaParams(NamedTuple):
    taps: Float32[Array, "key_heads width channels"]
    log_rate: Float32[Array, "key_heads group"]
    rate_bias: Float32[Array, "key_heads group"]
    gain: Float[Array, "value_dim"]


class States(NamedTuple):
    tails: Float32[Array, "slots key_heads width-1 channels"]
    """The convolution's latest inputs."""
    memories: Memories


class Operands(NamedTuple):
    """What the delta rule takes."""

    q: Float32[Array, "tokens key_heads 1 key_dim"]
    k: Float32[Array, "tokens key_heads 1 key_dim"]
    v: Outputs
    log_decay: Float32[Array, "tokens key_heads group 1"]
    beta: Float32[Array, "tokens key_heads group 1"]

    @classmethod
    def of(
        cls,
        convolved: Float32[Array, "tokens key_heads channels"],
        rates: Rates,
        params: DeltaParams,
        spec: DeltaSpec,
    ) -> "Operands":
        q, k, v = jnp.split(jax.nn.silu(convolved)[:, :, None], [spec.key_dim, 2 * spec.key_dim], axis=3)
        q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(axis=3, keepdims=True) + 1e-6) for x in (q, k))
        log_decay = -jnp.exp(params.log_rate) * jax.nn.softplus(rates[:, :, 1] + params.rate_bias)
        v, beta = v.reshape(*log_decay.shape, -1), jax.nn.sigmoid(rates[:, :, 0])
        return cls(q * spec.key_dim**-0.5, k, v, log_decay[..., None], beta[..., None])

    def taken(self, tokens: Int[Array, "some"], real: Bool[Array, "some"]) -> "Operands":
        """Those that are not `real` become zeros."""
        return Operands(
            *(jnp.where(real[:, None, None, None], x.at[tokens].get(mode="clip"), 0) for x in self)
        )


def on_every_head(
    rule: Callable, memory: Float32[Array, "key_heads group*key_dim value_dim"], operands: Operands
) -> tuple[Float32[Array, "key_heads group*key_dim value_dim"], Outputs]:
    q, k, v, log_decay, beta = operands
    over_group = jax.vmap(rule, (0, None, None, 1, 1, 1), (0, 1))
    by_head = memory.reshape(len(memory), -1, k.shape[3], v.shape[3])
    new, out = jax.vmap(over_group, (0, 1, 1, 1, 1, 1), (0, 1))(
        by_head, q[:, :, 0], k[:, :, 0], v, log_decay, beta
    )
    return new.reshape(memory.shape), out


def gated(out: Outputs, projected: Projected, params: DeltaParams, spec: DeltaSpec) -> Outputs:
    out *= jax.lax.rsqrt(jnp.square(out).mean(axis=3, keepdims=True) + spec.eps) * params.gain
    return out * jax.nn.silu(projected[..., spec.channels :]).reshape(out.shape)


def table_for(
    ragged: Ragged, states: Int32[np.ndarray, "rows 3"], max_rows: int
) -> Int32[np.ndarray, "max_rows 5"]:
    """Rows of several tokens come first, in order, and rows of none pad it."""
    table = np.column_stack([ragged.query_starts[:-1], np.diff(ragged.query_starts), states])
    return padded(table[np.argsort(table[:, 1] == 1, kind="stable")], max_rows)


@dataclass(frozen=True)
class Recurrence:
    def empty_states(self, spec: DeltaSpec, slots: int) -> States:
        """Under `jit`, for one device. They may hold anything."""
        return States(*(jnp.zeros(kind.shape, kind.dtype) for kind in spec.state_types(slots)))

    def run(
        self,
        states: States,
        projected: Projected,
        rates: Rates,
        table: Table,
        params: DeltaParams,
        spec: DeltaSpec,
    ) -> tuple[Outputs, States]:
        """Under `jit`, with the states donated. A slot that a row writes is read by no row."""
        convolved, tails = _convolved(states.tails, projected[..., : spec.channels], table, params.taps)
        out, memories = self.remember(states.memories, Operands.of(convolved, rates, params, spec), table)
        return gated(out, projected, params, spec), States(tails, memories)

    def remember(self, memories: Memories, operands: Operands, table: Table) -> tuple[Outputs, Memories]:
        """The delta rule: in chunks for a row of several tokens, and a step for a row of one."""
        num_tokens, counts = len(operands.v), table[:, 1]
        size, batch = min(delta_rule.CHUNK, num_tokens), min(_STEPS_AT_ONCE, len(table))
        num_long, num_rows = (counts > 1).sum(), (counts > 0).sum()

        def long_row(row: Int[Array, ""], carry: tuple[Outputs, Memories]) -> tuple[Outputs, Memories]:
            first, count, kept, source, target = table[row]
            num_kept_chunks = -(-kept // size)

            def one_chunk(
                i: Int[Array, ""], carry: tuple[Outputs, Array, Array]
            ) -> tuple[Outputs, Array, Array]:
                out, memory, to_keep = carry
                keeps = i < num_kept_chunks
                offsets = jnp.where(keeps, i * size, kept + (i - num_kept_chunks) * size) + jnp.arange(size)
                real = offsets < jnp.where(keeps, kept, count)
                memory, own = on_every_head(delta_rule.chunk, memory, operands.taken(first + offsets, real))
                out = out.at[jnp.where(real, first + offsets, num_tokens)].set(own, mode="drop")
                return out, memory, jnp.where(keeps, memory, to_keep)

            (out, memories), num_chunks = carry, num_kept_chunks - (kept - count) // size
            memory = _read(memories, source)
            out, _, memory = jax.lax.fori_loop(0, num_chunks, one_chunk, (out, memory, memory))
            return out, _written(memories, target, memory)

        def short_rows(i: Int[Array, ""], carry: tuple[Outputs, Memories]) -> tuple[Outputs, Memories]:
            (out, memories), rows = carry, num_long + i * batch + jnp.arange(batch)
            first, _, _, source, target = table.at[rows].get(mode="clip").T
            own = jax.tree.map(lambda x: x[:, None], operands.taken(first, rows < num_rows))
            new, found = jax.vmap(lambda *one: on_every_head(delta_rule.step, *one))(
                _read(memories, source), own
            )
            out = out.at[jnp.where(rows < num_rows, first, num_tokens)].set(found[:, 0], mode="drop")
            return out, _written(memories, jnp.where(rows < num_rows, target, NO_BLOCK), new)

        carry = jax.lax.fori_loop(0, num_long, long_row, (jnp.zeros_like(operands.v), memories))
        return jax.lax.fori_loop(0, -((num_long - num_rows) // batch), short_rows, carry)


def _convolved(
    tails: Float32[Array, "slots key_heads width-1 channels"],
    x: Float32[Array, "tokens key_heads channels"],
    table: Table,
    taps: Float32[Array, "key_heads width channels"],
) -> tuple[Float32[Array, "tokens key_heads channels"], Float32[Array, "slots key_heads width-1 channels"]]:
    (first, count, kept, source, target), back, tokens = table.T, tails.shape[2], jnp.arange(len(x))
    inputs = jnp.concatenate([_read(tails, source).swapaxes(1, 2).reshape(-1, *x.shape[1:]), x])

    def at(row: Int[Array, "n"], offset: Int[Array, "n"]) -> Float32[Array, "n key_heads channels"]:
        start = jnp.where(offset < 0, (row + 1) * back, len(table) * back + first[row])
        return inputs.at[start + offset].get(mode="clip")

    owner = ((first <= tokens[:, None]) & (tokens[:, None] < first + count)).argmax(axis=1)
    terms = [taps[:, i] * at(owner, tokens - first[owner] - back + i) for i in range(back + 1)]
    new = jnp.stack([at(jnp.arange(len(table)), kept - back + i) for i in range(back)], axis=2)
    return sum(terms[1:], terms[0]), _written(tails, jnp.where(count > 0, target, NO_BLOCK), new)


def _read(array: Float32[Array, "slots _ _ _"], slots: Int[Array, "*rows"]) -> Float32[Array, "*rows _ _ _"]:
    return jnp.where((slots == NO_BLOCK)[..., None, None, None], 0, array[slots])


def _written(
    array: Float32[Array, "slots _ _ _"], slots: Int[Array, "*rows"], values: Float32[Array, "*rows _ _ _"]
) -> Float32[Array, "slots _ _ _"]:
    return array.at[jnp.where(slots == NO_BLOCK, len(array), slots)].set(values, mode="drop")
