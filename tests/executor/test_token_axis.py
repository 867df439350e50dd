"""An edit is refused, or gives for one token at a time what it gives for a whole sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import or_when_thorough
from tpullm import RequestError
from tpullm.executor.functions import trace_edit

SHAPE, LENGTH, MAX_LENGTH = (3, 4), 9, 64
RNG = np.random.default_rng(0)
X = RNG.normal(size=(1, LENGTH, *SHAPE)).astype("f4")
POSITIONS = np.arange(LENGTH, dtype="i4")[None]
V, W, TABLE = (RNG.normal(size=shape).astype("f4") for shape in (SHAPE, (4, 4), (MAX_LENGTH, *SHAPE)))
KEY = jax.random.key(0)


def at(chosen):
    return chosen[..., None, None]


def top_two(x, positions):
    values, indices = jax.lax.top_k(x, 2)
    return jnp.put_along_axis(jnp.zeros_like(x), indices, values, -1, inplace=False)


def best_of_each_row(x, positions, arange=jnp.arange):
    rows = x.reshape(-1, 4)
    return rows.at[arange(len(rows)), rows.argmax(-1)].set(0).reshape(x.shape)


def noise_by_position(x, positions):
    noise = jax.vmap(lambda position: jax.random.normal(jax.random.fold_in(KEY, position), SHAPE))
    return x + noise(positions.ravel()).reshape(x.shape)


def each_token(function):
    return jax.vmap(jax.vmap(function))


PER_TOKEN = {
    "a head": lambda x, p: x.at[:, :, 1].set(0),
    "some heads": lambda x, p: x.at[..., np.array([0, 2]), :].multiply(2.0),
    "the last features": lambda x, p: x.at[..., -2:].add(1),
    "a vector": lambda x, p: x + 0.5 * V,
    "the size of a token": lambda x, p: x + np.arange(x[0, 0].size).reshape(x.shape[2:]),
    "a position": lambda x, p: jnp.where(at(p == 3), x + V, x),
    "every fifth position": lambda x, p: x * at(p % 5 == 0),
    "a table": lambda x, p: x + jnp.asarray(TABLE)[p],
    "a projection": lambda x, p: x - jnp.einsum("bthd,hd->bt", x, V)[..., None, None] * V,
    "an autoencoder": lambda x, p: jax.nn.relu(x @ W) @ W.T,
    "rows": lambda x, p: (x.reshape(-1, 4) @ W).reshape(x.shape),
    "flat tokens": lambda x, p: jax.nn.softmax(x.reshape(*x.shape[:2], -1)).reshape(x.shape),
    "a norm": lambda x, p: x / (1 + jnp.linalg.norm(x, axis=-1, keepdims=True)),
    "the mean head": lambda x, p: jnp.broadcast_to(x.mean(2, keepdims=True), x.shape),
    "a median": lambda x, p: x - jnp.median(x, -1, keepdims=True),
    "along features": lambda x, p: jnp.roll(jnp.sort(x, -1).cumsum(2)[..., ::-1], 1, -1),
    "a spectrum": lambda x, p: jnp.fft.fft(x).real,
    "top_k": top_two,
    "take_along_axis": lambda x, p: jnp.take_along_axis(x, x.argsort(-1), -1),
    "arange as an index": best_of_each_row,
    "the one sequence": lambda x, p: x.at[0].add(V),
    "transposed": lambda x, p: (W @ x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
    "stacked": lambda x, p: jnp.stack([x[:, :, 2], x[:, :, 0], x[:, :, 1]], 2),
    "zeros from NumPy": lambda x, p: x * np.ones(x.shape) + np.zeros(x.shape),
    "one noise for all": lambda x, p: x + jax.random.normal(KEY, x.shape[2:]),
    "noise by position": noise_by_position,
    "vmap": each_token(lambda x, p: jax.lax.cond(p > 2, lambda: x.at[p % 3].set(x.mean()), lambda: x)),
    "a loop in vmap": each_token(lambda x, p: jax.lax.fori_loop(0, p, lambda _, x: jnp.sin(x), x)),
    "map": lambda x, p: jax.lax.map(lambda token: token - token.mean(), x[0])[None],
    "a loop": lambda x, p: jax.lax.fori_loop(0, 5, lambda _, x: jnp.tanh(x), x),
    "a gradient": lambda x, p: x + jax.grad(lambda x: jnp.tanh(x @ W).sum())(x),
    "jit": jax.jit(lambda x, p: jax.checkpoint(jax.nn.gelu)(x)),
}
ACROSS_TOKENS = {
    "token 3": lambda x, p: x.at[:, 3].add(V),
    "token 0": lambda x, p: x.at[:, 0].add(V),
    "the last token": lambda x, p: x.at[:, -1].add(V),
    "a far token": lambda x, p: x.at[:, 50].set(0),
    "all but the first": lambda x, p: x.at[:, 1:].add(V),
    "the first forty": lambda x, p: x.at[:, :40].add(V),
    "the last forty": lambda x, p: x.at[:, -40:].add(V),
    "from forty": lambda x, p: x.at[:, 40:].add(V),
    "every other": lambda x, p: x.at[:, ::2].set(0),
    "a copy of a far token": lambda x, p: x + x[:, 50, None],
    "another run's span": lambda x, p: x.at[:, 2:9].set(X[:, 2:9]),
    "another run's end": lambda x, p: x.at[:, 2:].set(X[:, 2:]),
    "a list": lambda x, p: x.at[:, np.array([1, 2])].set(0),
    "less the first": lambda x, p: x - x[:, :1],
    "indexed by position": lambda x, p: x[0][p],
    "a mean": lambda x, p: x - x.mean(1, keepdims=True),
    "a mean at one far position": lambda x, p: jnp.where(at(p == 60), x.mean(1, keepdims=True), x),
    "the whole norm": lambda x, p: x / jnp.linalg.norm(x),
    "cumsum": lambda x, p: x.cumsum(1),
    "a flat cumsum": lambda x, p: x.cumsum().reshape(x.shape),
    "roll": lambda x, p: jnp.roll(x, 1, 1),
    "a shift by padding": lambda x, p: jax.lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "reversed": lambda x, p: x[:, ::-1],
    "sorted": lambda x, p: jnp.sort(x, 1),
    "a spectrum": lambda x, p: jnp.fft.fft(x, axis=1).real,
    "a window": lambda x, p: jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 3, 1, 1), (1,) * 4, "SAME"),
    "attention": lambda x, p: jnp.einsum("bthd,bshd,bshe->bthe", x, x, x),
    "a wrong reshape": lambda x, p: x.swapaxes(1, 2).reshape(x.shape),
    "dynamic_update_slice": lambda x, p: jax.lax.dynamic_update_slice(x, V[None, None], (0, 3, 0, 0)),
    "a scan": lambda x, p: jax.lax.scan(lambda total, row: (total + row,) * 2, V, x[0])[1][None],
    "in a branch": lambda x, p: jax.lax.cond(jnp.asarray(V)[0, 0] > 0, jnp.flip, jnp.flip, x),
    "a Python loop": lambda x, p: jnp.stack([x[:, t] * t for t in range(x.shape[1])], 1),
    "the length": lambda x, p: x * x.shape[1],
    "its root": lambda x, p: x / x.shape[1] ** 0.5,
    "the last position by length": lambda x, p: x * at(p == x.shape[1] - 1),
    "the last position by max": lambda x, p: x * at(p == p.max()),
    "the first of the positions": lambda x, p: x * p[0, 0],
    "only when decoding": lambda x, p: x + V if x.shape[1] == 1 else x,
    "only when long": lambda x, p: x * (2.0 if x.shape[1] > 40 else 1.0),
    "arange": lambda x, p: x * at(jnp.arange(x.shape[1])),
    "NumPy's arange": lambda x, p: x * at(np.arange(x.shape[1])),
    "a shifted index": lambda x, p: best_of_each_row(x, p, lambda count: jnp.arange(count) - 3),
    "a sliced table": lambda x, p: x + jnp.asarray(TABLE)[: x.shape[1]],
    "a sliced NumPy table": lambda x, p: x + TABLE[: x.shape[1]],
    "another run's values": lambda x, p: X,
    "another run's head": lambda x, p: x.at[:, :, 1].set(X[:, :, 1]),
    "noise": lambda x, p: x + jax.random.normal(KEY, x.shape),
    "NumPy's noise": lambda x, p: x + np.random.default_rng(0).normal(size=x.shape),
    "one token's reshape": lambda x, p: x.reshape(SHAPE)[None, None],
}


def assert_as_on_the_whole_sequence(function):
    traced = trace_edit("it", function, SHAPE, MAX_LENGTH).traced
    values = [*traced.small, *traced.large.values]
    by_token = jax.vmap(
        lambda x, p: traced.computation.hoisted.run(values, x[None, None], p[None, None])[0, 0]
    )
    ours, wanted = jax.jit(lambda x, p: (by_token(x[0], p[0]), function(x, p)[0]))(X, POSITIONS)
    np.testing.assert_allclose(ours, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", PER_TOKEN)
def test_an_edit_that_treats_each_token_alone_is_taken(name):
    assert trace_edit("it", PER_TOKEN[name], SHAPE, MAX_LENGTH).error is None


@pytest.mark.parametrize("name", ACROSS_TOKENS)
def test_an_edit_that_depends_on_the_token_axis_is_refused(name):
    with pytest.raises(RequestError, match=r"depends on the token axis.*positions == 3"):
        trace_edit("it", ACROSS_TOKENS[name], SHAPE, MAX_LENGTH)


def test_a_numpy_array_as_long_as_a_huge_context_is_not_built():
    with pytest.raises(RequestError, match="makes a NumPy array with a token axis"):
        trace_edit("it", lambda x: np.zeros(x.shape), (4096,), 2**20)


def along(axis):
    """Make steps that keep the shape. Whether they mix tokens depends on the axis."""
    return [
        lambda x, p: jnp.flip(x, axis),
        lambda x, p: jnp.roll(x, 1, axis),
        lambda x, p: x.cumsum(axis),
        lambda x, p: x - x.max(axis, keepdims=True),
        lambda x, p: x.at[(slice(None),) * axis + (-1,)].add(1),
        lambda x, p: x.swapaxes(axis, 3).reshape(x.shape),
        lambda x, p: x.reshape(*x.shape[:axis], -1)[..., ::-1].reshape(x.shape),
        lambda x, p: x + jax.lax.broadcasted_iota(x.dtype, x.shape, axis),
        lambda x, p: x * x.shape[axis],
    ]


@pytest.mark.slow
@or_when_thorough("examples", 20, 400)
def test_any_composition_is_refused_or_right(examples):
    safe = [*PER_TOKEN.values(), *along(2), *along(3)]
    steps = st.sampled_from(safe) | st.sampled_from([*safe, *along(0), *along(1), *ACROSS_TOKENS.values()])

    @settings(max_examples=examples)
    @given(st.lists(steps, min_size=1, max_size=3))
    def check(chosen):
        def composed(x, positions):
            for step in chosen:
                x = jnp.asarray(step(x, positions))
            return x

        try:
            assert_as_on_the_whole_sequence(composed)
        except RequestError:
            assert not all(step in safe for step in chosen)

    check()


@pytest.mark.thorough
@pytest.mark.parametrize("name", PER_TOKEN)
def test_each_edit_that_is_taken_is_right(name):
    assert_as_on_the_whole_sequence(PER_TOKEN[name])
