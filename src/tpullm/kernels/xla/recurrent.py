"""Takes a recurrent layer through a ragged step whose states are in slots, or through a dense batch.

A layer's form is written once, against a `History`. That gives it a convolution over each token's
predecessors, and a scan of its `Rule` along each text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from tpullm.batch.plan import NO_BLOCK
from tpullm.kernels.operands import Texts
from tpullm.kernels.states import Mixed, RecurrentSpec, RecurrentState, SsmState, StateTable

Channels = Float32[Array, "tokens heads channels"]
Taps = Float32[Array, "width heads channels"]
RowState = Float32[Array, "heads _ _"]
BySlot = Float32[Array, "slots _ _ _"]
Carry = tuple[Mixed, SsmState]

CHUNK = 64
_DECODES_AT_ONCE = 8
_FORGET_ALL = -1e4
"""The log of a decay that leaves exactly nothing. It is finite, because it is multiplied by zeros."""


class Rule(Protocol):
    """Some tokens, and how they change and read a state. It is a named tuple of arrays with four axes."""

    @property
    def v(self) -> Mixed: ...

    @property
    def log_decay(self) -> Float32[Array, "tokens heads group _"]: ...

    def _replace(self, *, log_decay: Float32[Array, "tokens heads group _"]) -> Self: ...

    def step(self, state: RowState) -> tuple[RowState, Mixed]:
        """Apply the rule to one token."""

    def chunk(self, state: RowState) -> tuple[RowState, Mixed]:
        """Apply the rule to several tokens, as matmuls. A token that is all zeros changes nothing."""


SomeRule = TypeVar("SomeRule", bound=Rule)


class History(Protocol):
    """How each token of a pass reaches those before it. A layer calls each method at most once."""

    def convolve(self, x: Channels, taps: Taps) -> Channels:
        """The last tap multiplies a token's own input. Before a text's start, the inputs are zeros."""

    def scan(self, rule: Rule) -> Mixed: ...


@dataclass
class SlotHistory:
    """A ragged step's. Its methods replace `state` with the updated one."""

    state: RecurrentState
    table: StateTable
    ragged_scan: Callable[[SsmState, Rule, StateTable], Carry]

    def convolve(self, x: Channels, taps: Taps) -> Channels:
        first, count, kept, source, target = self.table.T
        num_rows, back = len(self.table), len(taps) - 1
        earlier = _read(self.state.conv_state, source).swapaxes(1, 2)
        inputs = jnp.concatenate([earlier.reshape(-1, *x.shape[1:]), x])

        def input_at(row: Int[Array, "n"], offset: Int[Array, "n"]) -> Float32[Array, "n heads channels"]:
            """Negative offsets reach into the row's state."""
            start = jnp.where(offset < 0, (row + 1) * back, num_rows * back + first[row])
            return inputs.at[start + offset].get(mode="clip")

        tokens = jnp.arange(len(x))
        rows = ((first <= tokens[:, None]) & (tokens[:, None] < first + count)).argmax(axis=1)
        offsets = tokens - first[rows] - back
        terms = [tap * input_at(rows, offsets + i) for i, tap in enumerate(taps)]
        latest = jnp.stack([input_at(jnp.arange(num_rows), kept - back + i) for i in range(back)], axis=2)
        conv_state = _write(self.state.conv_state, jnp.where(count > 0, target, NO_BLOCK), latest)
        self.state = self.state._replace(conv_state=conv_state)
        return sum(terms[1:], terms[0])

    def scan(self, rule: Rule) -> Mixed:
        assert self.state.ssm_state is not None
        out, ssm_state = self.ragged_scan(self.state.ssm_state, rule, self.table)
        self.state = self.state._replace(ssm_state=ssm_state)
        return out


@dataclass(frozen=True)
class TextHistory:
    """That of a pass with no cache, whose tokens come a row after another."""

    texts: Texts
    spec: RecurrentSpec

    def convolve(self, x: Channels, taps: Taps) -> Channels:
        def one_row(x: Channels, parents: Int[Array, "length"]) -> Channels:
            ancestors, terms = jnp.arange(len(x)), []
            for tap in taps[::-1]:
                terms.append(tap * jnp.where(ancestors[:, None, None] < 0, 0, x[ancestors]))
                ancestors = jnp.where(ancestors < 0, -1, parents[ancestors])
            return sum(terms[1:], terms[0])

        return jax.vmap(one_row)(self._by_row(x), jnp.asarray(self.texts.parents)).reshape(x.shape)

    def scan(self, rule: Rule) -> Mixed:
        assert self.texts.chunks
        length, (columns, sources, targets) = self.texts.positions.shape[1], self.texts.chunks
        num_slots = 1 + len(sources) - -(-length // columns.shape[2])
        _, state_shape = self.spec.state_shapes
        assert state_shape is not None

        def one_chunk(states: SsmState, chunk_of: tuple) -> tuple[SsmState, Mixed]:
            tokens, source, target = chunk_of
            state, out = jax.checkpoint(type(tokens).chunk)(tokens, states[source])
            return states.at[0].set(state).at[target].set(state), out

        def one_row(row: Rule, columns: Int[Array, "chunks size"]) -> Mixed:
            chunks = jax.vmap(partial(_take, row))(columns, columns < length)
            empty = jnp.zeros((num_slots, *state_shape), jnp.float32)
            _, out = jax.lax.scan(one_chunk, empty, (chunks, sources, targets))
            return jnp.zeros_like(row.v).at[columns].add(out, mode="drop")

        begins_text = self.texts.positions.reshape(-1, 1, 1, 1) == 0
        rule = rule._replace(log_decay=jnp.where(begins_text, _FORGET_ALL, rule.log_decay))
        return jax.vmap(one_row)(jax.tree.map(self._by_row, rule), jnp.asarray(columns)).reshape(rule.v.shape)

    def _by_row(self, x: Float32[Array, "tokens ..."]) -> Float32[Array, "batch length ..."]:
        return x.reshape(*self.texts.positions.shape, *x.shape[1:])


def ragged_scan(ssm_state: SsmState, rule: Rule, table: StateTable) -> Carry:
    """Run the rule in chunks for each row of several tokens, and then as steps for the rows of one."""
    num_tokens, batch = len(rule.v), min(_DECODES_AT_ONCE, len(table))
    counts = table[:, 1]
    num_prefills, num_rows = (counts > 1).sum(), (counts > 0).sum()

    def decodes(i: Int[Array, ""], carry: Carry) -> Carry:
        out, ssm_state = carry
        rows = num_prefills + i * batch + jnp.arange(batch)
        real = rows < num_rows
        first, _, _, source, target = table.at[rows].get(mode="clip").T
        by_row = jax.tree.map(lambda x: x[:, None], _take(rule, first, real))
        states, outputs = jax.vmap(type(rule).step)(by_row, _read(ssm_state, source))
        out = out.at[jnp.where(real, first, num_tokens)].set(outputs[:, 0], mode="drop")
        return out, _write(ssm_state, jnp.where(real, target, NO_BLOCK), states)

    carry = (jnp.zeros_like(rule.v), ssm_state)
    carry = jax.lax.fori_loop(0, num_prefills, partial(_prefill, rule, table), carry)
    return jax.lax.fori_loop(0, -((num_prefills - num_rows) // batch), decodes, carry)


def _prefill(rule: Rule, table: StateTable, row: Int[Array, ""], carry: Carry) -> Carry:
    """Run one row. Its drafts start a chunk of their own, so that the state before them can be kept."""
    first, count, kept, source, target = table[row]
    size = min(CHUNK, len(rule.v))
    num_kept_chunks = -(-kept // size)

    def one_chunk(i: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, state, kept_state = carry
        keeps = i < num_kept_chunks
        offsets = jnp.where(keeps, i * size, kept + (i - num_kept_chunks) * size) + jnp.arange(size)
        real = offsets < jnp.where(keeps, kept, count)
        state, outputs = _take(rule, first + offsets, real).chunk(state)
        out = out.at[jnp.where(real, first + offsets, len(out))].set(outputs, mode="drop")
        return out, state, jnp.where(keeps, state, kept_state)

    out, ssm_state = carry
    state = _read(ssm_state, source)
    num_chunks = num_kept_chunks - (kept - count) // size
    out, _, state = jax.lax.fori_loop(0, num_chunks, one_chunk, (out, state, state))
    return out, _write(ssm_state, target, state)


def _take(rule: SomeRule, tokens: Int[Array, "some"], real: Bool[Array, "some"]) -> SomeRule:
    """Gather some tokens. Those that are not `real` become zeros."""
    return jax.tree.map(
        lambda x: jnp.where(real[:, None, None, None], x.at[tokens].get(mode="clip"), 0), rule
    )


def _read(array: BySlot, slots: Int[Array, "*rows"]) -> Float32[Array, "*rows _ _ _"]:
    return jnp.where((slots == NO_BLOCK)[..., None, None, None], 0, array[slots])


def _write(array: BySlot, slots: Int[Array, "*rows"], values: Float32[Array, "*rows _ _ _"]) -> BySlot:
    return array.at[jnp.where(slots == NO_BLOCK, len(array), slots)].set(values, mode="drop")
