"""How tokens change and read the state of one value head, which is a matrix from keys to values.

Each token lets the state decay, writes to it at its key, and then reads it with its query. Mamba-2 adds the
token's value there. The delta rule moves what is there towards the value. Each rule has a form for one token,
and one for a chunk as matmuls. Those with one decay a head use only operations that Pallas has too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

State = Float[Array, "key_dim value_dim"]
Keys = Float[Array, "tokens key_dim"]
Values = Float[Array, "tokens value_dim"]
Column = Float[Array, "tokens 1"]
Square = Float[Array, "tokens tokens"]
Result = tuple[State, Values]

_KDA_CHUNK = 16
"""A decay for each channel makes a chunk's arithmetic grow with the square of this, outside any matmul."""


def mamba_step(state: State, q: Keys, k: Keys, v: Values, log_decay: Column) -> Result:
    state = state * jnp.exp(log_decay) + k.T * v
    return state, (q.T * state).sum(axis=0, keepdims=True)


def mamba_chunk(state: State, q: Keys, k: Keys, v: Values, log_decay: Column) -> Result:
    decay, from_start, to_end = _Decays.of(log_decay)
    out = from_start * _dot(q, state) + _dot(decay * _dot(q, k.T), v)
    return jnp.exp(log_decay.sum()) * state + _dot(k.T, v * to_end), out


def delta_step(state: State, q: Keys, k: Keys, v: Values, log_decay: Column, beta: Column) -> Result:
    return _write_and_read(state * jnp.exp(log_decay.sum()), q, k, v, beta)


def delta_chunk(state: State, q: Keys, k: Keys, v: Values, log_decay: Column, beta: Column) -> Result:
    decay, from_start, to_end = _Decays.of(log_decay)
    written = _written(decay * _dot(k, k.T), v - from_start * _dot(k, state), beta)
    out = from_start * _dot(q, state) + _dot(decay * _dot(q, k.T), written)
    return jnp.exp(log_decay.sum()) * state + _dot((k * to_end).T, written), out


def kda_step(state: State, q: Keys, k: Keys, v: Values, log_decay: Keys, beta: Column) -> Result:
    return _write_and_read(state * jnp.exp(log_decay.T), q, k, v, beta)


def kda_chunk(state: State, q: Keys, k: Keys, v: Values, log_decay: Keys, beta: Column) -> Result:
    def in_pieces(x: Float[Array, "tokens size"]) -> Float[Array, "pieces few size"]:
        return jnp.pad(x, ((0, -len(x) % size), (0, 0))).reshape(-1, size, x.shape[1])

    size = min(_KDA_CHUNK, len(k))
    pieces = tuple(map(in_pieces, (q, k, v, log_decay, beta)))
    state, out = jax.lax.scan(lambda state, piece: _kda_piece(state, *piece), state, pieces)
    return state, out.reshape(-1, v.shape[1])[: len(v)]


def _kda_piece(state: State, q: Keys, k: Keys, v: Values, log_decay: Keys, beta: Column) -> Result:
    """The decay between two tokens is never split into a factor for each, since one would overflow."""
    decay, from_start, to_end = jax.vmap(_Decays.of, 1, -1)(log_decay[..., None])
    from_start, to_end = from_start[:, 0], to_end[:, 0]
    written = _written((k[:, None] * decay * k).sum(axis=2), v - _dot(from_start * k, state), beta)
    out = _dot(from_start * q, state) + _dot((q[:, None] * decay * k).sum(axis=2), written)
    return from_start[-1:].T * state + _dot((k * to_end).T, written), out


class _Decays(NamedTuple):
    """The shares of a state that are left after stretches of a chunk."""

    between: Square
    """At each token, of what each token up to it wrote. Later tokens have 0."""
    from_start: Column
    to_end: Column

    @classmethod
    def of(cls, log_decay: Column) -> "_Decays":
        later, earlier = _indices(len(log_decay))
        # Sums over each stretch itself: a difference of two running sums would lose a small decay.
        sums = _dot((later >= earlier).astype(jnp.float32), jnp.where(later > earlier, log_decay, 0))
        between = jnp.where(later >= earlier, jnp.exp(sums), 0)
        return cls(between, jnp.exp(sums[:, :1] + log_decay[:1]), _as_column(between[len(between) - 1 :]))


def _write_and_read(state: State, q: Keys, k: Keys, v: Values, beta: Column) -> Result:
    key = _as_column(k)
    state += key * ((v - (key * state).sum(axis=0, keepdims=True)) * beta.sum())
    return state, (_as_column(q) * state).sum(axis=0, keepdims=True)


def _written(overlaps: Square, errors: Values, beta: Column) -> Values:
    """What a token writes depends on what those before it wrote, which is a triangular system."""
    later, earlier = _indices(len(overlaps))
    return _dot(_inverse_of_one_plus(jnp.where(later > earlier, beta * overlaps, 0)), beta * errors)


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
