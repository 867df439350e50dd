"""Steps of a gated delta net, and what a plain loop in float64 makes of them."""

import jax
import numpy as np

from tpullm.batch.inputs import Ragged
from tpullm.kernels.states import (
    DeltaParams,
    RecurrentState,
    state_table,
)


def silu(x):
    return x / (1 + np.exp(-x))


def random_step(spec, rows, seed=0, same_keys=False):
    """A row is (tokens, how many are kept, whether it has a state). All that no row may read is NaN."""
    rng, (counts, kept, has_state) = np.random.default_rng(seed), np.array(rows, np.int32).T
    heads, size, slots = spec.key_heads, counts.sum() + 3, rng.permutation(2 * len(rows) + 1)
    source, target = np.where(has_state, slots[: len(rows)], -1), np.where(kept, slots[len(rows) : -1], -1)
    states = RecurrentState(*(np.full(kind.shape, np.nan, "f4") for kind in spec.state_types(len(slots))))
    for array in states:
        array[source[source >= 0]] = rng.normal(0, 0.5, (has_state.sum(), *array.shape[1:]))
    projected = rng.normal(0, 1, (size, heads, spec.channels + spec.group * spec.value_dim)).astype("f4")
    rates = rng.normal(0, 2, (size, heads, 2, spec.group)).astype("f4")
    if same_keys:
        projected[:, :, : 2 * spec.key_dim], rates[:, :, 0], rates[:, :, 1] = 1, 9, -9
    projected[counts.sum() :] = rates[counts.sum() :] = np.nan
    shapes = ((heads, spec.width, spec.channels), (heads, spec.group), (heads, spec.group), spec.value_dim)
    means = (0, -2, 0, 1)
    params = DeltaParams(*(rng.normal(m, 0.7, s).astype("f4") for m, s in zip(means, shapes, strict=True)))
    ragged = Ragged.of([0] * len(rows), counts, np.zeros((len(rows), 1), np.int32), 1000)
    table = state_table(ragged, np.column_stack([kept, source, target]).astype("i4"), len(rows) + 1)
    return states, projected, rates, table, params


def by_loop(states, projected, rates, table, params, spec):
    new, outputs = RecurrentState(*(array.copy() for array in states)), {}
    for first, count, kept, source, target in table:
        tail, memory = (
            array[source].astype(float) if source >= 0 else 0 * np.ones(array.shape[1:]) for array in states
        )
        memory = memory.reshape(spec.key_heads, spec.group, spec.key_dim, -1)
        for token in range(first, first + count):
            window = np.concatenate([tail, projected[token, :, None, : spec.channels]], axis=1)
            q, k, v = np.split(
                silu((window * params.conv_weight).sum(1)), [spec.key_dim, 2 * spec.key_dim], axis=1
            )
            q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
            softplus = np.logaddexp(0, rates[token, :, 1] + params.rate_bias)
            memory = memory * np.exp(-np.exp(params.log_rate) * softplus)[..., None, None]
            error = v.reshape(spec.key_heads, spec.group, -1) - np.einsum("hk,hgkv->hgv", k, memory)
            memory += np.einsum("hk,hgv,hg->hgkv", k, error, 1 / (1 + np.exp(-rates[token, :, 0])))
            out, tail = np.einsum("hk,hgkv->hgv", q, memory) / np.sqrt(spec.key_dim), window[:, 1:]
            out *= params.gain / np.sqrt((out * out).mean(2, keepdims=True) + spec.eps)
            outputs[token] = out * silu(projected[token, :, spec.channels :]).reshape(out.shape)
            if token - first + 1 == kept:
                new.conv_state[target], new.ssm_state[target] = tail, memory.reshape(new.ssm_state.shape[1:])
    return outputs, new


def check(backend, spec, rows, seed=0, same_keys=False, in_place=False):
    """A row of NaN is put after the first, and must spoil no other."""
    step = random_step(spec, [*rows[:1], (2, 1, False), *rows[1:]], seed, same_keys)
    step[1][rows[0][0] : rows[0][0] + 2] = np.nan
    if in_place:
        table = step[3]
        updates = (table[:, 1] == table[:, 2]) & (table[:, 3] >= 0)
        table[updates, 4] = table[updates, 3]
    with np.errstate(invalid="ignore"):
        wanted, wanted_states = by_loop(*step, spec)
    out, states = jax.device_get(jax.jit(backend.recur, static_argnums=5)(*step, spec))
    sound = [token for token, own in wanted.items() if np.isfinite(own).all()]
    assert len(sound) == sum(row[0] for row in rows)
    np.testing.assert_allclose(out[sound], [wanted[token] for token in sound], rtol=2e-4, atol=2e-4)
    for ours, theirs in zip(states, wanted_states, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-5)
