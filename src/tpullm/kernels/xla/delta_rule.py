"""The gated delta rule for one value head, in operations that both XLA and Pallas have.

A head's state is a matrix from keys to values. Each token lets it decay, moves what it holds for the
token's key towards the token's value, and then reads it with the token's query.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

State = Float[Array, "key_dim value_dim"]
Keys = Float[Array, "tokens key_dim"]
Values = Float[Array, "tokens value_dim"]
Column = Float[Array, "tokens 1"]

CHUNK = 64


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


def _indices(size: int) -> tuple[Array, Array]:
    return tuple(jax.lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))  # type: ignore[return-value]


def _dot(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    return jnp.dot(a, b, precision=jax.lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
