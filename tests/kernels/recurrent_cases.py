"""Steps of each kind of recurrent layer, and what a plain loop in float64 makes of them."""

from functools import partial

import jax
import numpy as np

from tpullm.batch.inputs import Ragged
from tpullm.kernels.states import ConvParams, DeltaParams, MambaParams, state_table


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def delta_token(spec, params, tail, memory, projected, rates):
    """Each of these takes a state and one token, and returns the token's result and the next state."""
    window = np.concatenate([tail, projected[:, None, : spec.channels]], axis=1)
    q, k, v = np.split(silu((window * params.conv_weight).sum(1)), [spec.key_dim, 2 * spec.key_dim], axis=1)
    q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
    softplus = np.logaddexp(0, rates[:, 1:] + params.rate_bias.reshape(rates[:, 1:].shape))
    decay = np.exp(-np.einsum("hg,hkg->hgk", np.exp(params.log_rate), softplus))
    by_head = memory.reshape(spec.key_heads, spec.group, spec.key_dim, -1) * decay[..., None]
    error = v.reshape(spec.mixed_shape) - np.einsum("hk,hgkv->hgv", k, by_head)
    by_head += np.einsum("hk,hgv,hg->hgkv", k, error, sigmoid(rates[:, 0]))
    out = np.einsum("hk,hgkv->hgv", q, by_head) / np.sqrt(spec.key_dim)
    out *= params.gain / np.sqrt((out * out).mean(2, keepdims=True) + spec.eps)
    gates = {"delta_net": silu, "kda": sigmoid}[spec.operation](projected[:, spec.channels :])
    return out * gates.reshape(out.shape), window[:, 1:], by_head.reshape(memory.shape)


def mamba_token(spec, params, tail, memory, projected, _):
    """In the paper's letters: h = exp(dt A) h + dt B x, and y = C h + D x."""
    window = np.concatenate([tail, projected[:, None, : spec.channels]], axis=1)
    convolved = np.einsum("hwc,whc->hc", window, params.conv_weight)
    convolved += 0 if params.conv_bias is None else params.conv_bias
    c, b, x = np.split(silu(convolved), [spec.key_dim, 2 * spec.key_dim], axis=1)
    z, dt = np.split(projected[:, spec.channels :], [x.shape[1]], axis=1)
    dt = np.clip(np.logaddexp(0, dt + params.step_bias.reshape(dt.shape)), spec.least_step, spec.largest_step)
    a, d = -np.exp(params.log_rate).reshape(dt.shape), params.skip.reshape(dt.shape)
    x, h = x.reshape(spec.mixed_shape), memory.reshape(spec.key_heads, spec.key_dim, spec.group, -1)
    h = np.einsum("hg,hkgv->hkgv", np.exp(dt * a), h) + np.einsum("hg,hk,hgv->hkgv", dt, b, x)
    y = np.einsum("hk,hkgv->hgv", c, h) + d[..., None] * x
    return y * silu(z).reshape(y.shape), window[:, 1:], h.reshape(memory.shape)


def conv_token(spec, params, tail, memory, projected, _):
    b, c, x = projected
    window = np.concatenate([tail[0], [b * x]])
    convolved = (window * params.conv_weight).sum(0) + (0 if params.conv_bias is None else params.conv_bias)
    return (c * convolved).reshape(spec.mixed_shape), window[None, 1:], None


ONE_TOKEN = {"delta_net": delta_token, "kda": delta_token, "mamba": mamba_token, "short_conv": conv_token}


def random_layer(spec, size, rng, *, bias=True, same_keys=False, fast_decays=False):
    """Return the projections of `size` tokens, their rates and the parameters.

    With `fast_decays`, one decay in five leaves nothing of the state, and the others leave most of it.
    """

    def normal(mean, deviation, *shape):
        return rng.normal(mean, deviation, shape).astype("f4")

    if spec.operation == "short_conv":
        taps, conv_bias = normal(0, 0.7, spec.width, spec.channels), normal(0, 0.7, spec.channels)
        return normal(0, 1, size, 3, spec.channels), None, ConvParams(taps, conv_bias if bias else None)
    heads, group, is_mamba = spec.key_heads, spec.group, spec.operation == "mamba"
    projected = normal(0, 1, size, heads, spec.channels + group * (spec.value_dim + is_mamba))
    if same_keys:
        projected[:, :, : 2 * spec.key_dim] = 1
    if is_mamba:
        taps, conv_bias = (
            normal(0, 0.4, spec.width, heads, spec.channels),
            normal(0, 0.4, heads, spec.channels),
        )
        by_head = [normal(mean, 0.7, heads * group) for mean in (-2, -1, 1)]
        params, rates = MambaParams(taps, conv_bias if bias else None, *by_head), None
        if fast_decays:
            params.log_rate[...] += 9
            projected[:, :, -group:] -= 12 * (rng.random((size, heads, group)) > 0.2)
        return projected, rates, params
    rates = normal(0, 2, size, heads, 1 + spec.decays, group)
    if same_keys:
        rates[:, :, 0], rates[:, :, 1:] = 9, -9
    if fast_decays:
        rates[:, :, 1:] += 3000 * (rng.random(rates[:, :, 1:].shape) < 0.2)
    shapes = (
        (heads, spec.width, spec.channels),
        (heads, group),
        (heads, spec.decays * group),
        (spec.value_dim,),
    )
    params = (normal(mean, 0.7, *shape) for mean, shape in zip((0, -2, 0, 1), shapes, strict=True))
    return projected, rates, DeltaParams(*params)


def random_step(spec, rows, seed=0, **traits):
    """A row is (tokens, how many are kept, whether it has a state). All that no row may read is NaN."""
    rng, (counts, kept, has_state) = np.random.default_rng(seed), np.array(rows, np.int32).T
    slots = rng.permutation(2 * len(rows) + 1)
    source, target = np.where(has_state, slots[: len(rows)], -1), np.where(kept, slots[len(rows) : -1], -1)
    states = jax.tree.map(lambda kind: np.full(kind.shape, np.nan, "f4"), spec.state_types(len(slots)))
    for array in jax.tree.leaves(states):
        array[source[source >= 0]] = rng.normal(0, 0.5, (has_state.sum(), *array.shape[1:]))
    projected, rates, params = random_layer(spec, counts.sum() + 3, rng, **traits)
    for array in jax.tree.leaves((projected, rates)):
        array[counts.sum() :] = np.nan
    ragged = Ragged.of([0] * len(rows), counts, np.zeros((len(rows), 1), np.int32), 1000)
    table = state_table(ragged, np.column_stack([kept, source, target]).astype("i4"), len(rows) + 1)
    return states, projected, rates, table, params


def empty_state(spec):
    return [shape and np.zeros(shape) for shape in spec.state_shapes]


def advanced(spec, params, state, projected, rates, token):
    """Return a token's result, and the state after it."""
    own = projected[token], None if rates is None else rates[token]
    params, state, own = jax.tree.map(lambda array: array.astype(float), (params, state, own))
    out, *state = ONE_TOKEN[spec.operation](spec, params, *state, *own)
    return out, state


def by_loop(states, projected, rates, table, params, spec):
    new, outputs = jax.tree.map(np.copy, states), {}
    for first, count, kept, source, target in table:
        state = empty_state(spec) if source < 0 else jax.tree.map(lambda x, slot=source: x[slot], [*states])
        for token in range(first, first + count):
            outputs[token], state = advanced(spec, params, state, projected, rates, token)
            if token - first + 1 == kept:
                for pool, array in zip(jax.tree.leaves(new), jax.tree.leaves(state), strict=True):
                    pool[target] = array
    return outputs, new


def check(backend, spec, rows, seed=0, *, in_place=False, **traits):
    """A row of NaN is put after the first, and must spoil no other."""
    step = random_step(spec, [*rows[:1], (2, 1, False), *rows[1:]], seed, **traits)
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
    jax.tree.map(partial(np.testing.assert_allclose, atol=5e-5), states, wanted_states)
