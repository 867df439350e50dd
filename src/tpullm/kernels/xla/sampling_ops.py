"""The arithmetic over the vocabulary that chooses a token. Nothing here sorts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from tpullm.batch.sampling import NO_TOKEN

Logits = Float[Array, "draws vocab"]
Grouped = Float[Array, "draws groups width"]
GROUP = 256


class Held:
    """The part of each row that a device holds, which here is all of it. `Shard` is the other kind."""

    def grouped(self, logits: Logits) -> Grouped:
        padding = ((0, 0), (0, -logits.shape[1] % GROUP))
        return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(len(logits), -1, GROUP)

    def ungrouped(self, x: Grouped, like: Logits) -> Logits:
        return x.reshape(len(x), -1)[:, : like.shape[1]]

    def peaks(self, x: Grouped) -> Float[Array, "draws all_groups"]:
        return x.max(axis=2)

    def sums(self, x: Grouped) -> Float[Array, "draws all_groups"]:
        return x.sum(axis=2)

    def total(self, x: Grouped) -> Float[Array, "draws"]:
        return x.sum(axis=(1, 2))

    def members(self, x: Grouped, group: Int[Array, "draws"]) -> Float[Array, "draws width"]:
        return pick(x, group)

    def logit(self, logits: Logits, token_ids: Int[Array, "draws"]) -> Float[Array, "draws"]:
        return pick(logits, token_ids)


ALL = Held()


def mask(logits: Logits, bits: UInt32[Array, "draws words"]) -> Logits:
    allowed = (bits[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(allowed.reshape(len(bits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def edit(
    logits: Logits,
    draws: Int[Array, "edits"],
    token_ids: Int[Array, "edits"],
    penalty: Float[Array, "edits"],
    shift: Float[Array, "edits"],
) -> Logits:
    """An edit of a draw that is out of range is padding."""
    return logits.at[draws, token_ids].set(edited(logits[draws, token_ids], penalty, shift), mode="drop")


def edited(old: Array, penalty: Array | int, shift: Array) -> Array:
    return jnp.minimum(jnp.where(old > 0, old / penalty, old * penalty) + shift, jnp.finfo(old.dtype).max)


def best(logits: Logits, held: Held = ALL) -> Int[Array, "draws"]:
    """The first likeliest token, in two levels: a CPU finds a maximum far faster than its index."""
    grouped = held.grouped(logits)
    peaks = held.peaks(grouped)
    group = peaks.argmax(axis=1)
    token = group * GROUP + held.members(grouped, group).argmax(axis=1)
    return jnp.where(peaks.max(axis=1) > -jnp.inf, token, NO_TOKEN)


class _Attempt(NamedTuple):
    number: Int[Array, ""]
    floor: Float[Array, "draws"]
    masses: Float[Array, "draws groups"]
    """Of each group's tokens above the floor."""
    token: Int[Array, "draws"]
    done: Bool[Array, "draws"]


def sample(
    logits: Logits,
    temperature: Float[Array, "draws"],
    top_p: Float[Array, "draws"],
    min_p: Float[Array, "draws"],
    top_k: Int[Array, "draws"],
    seeds: Int[Array, "draws 2"],
    counters: Int[Array, "draws"],
    *,
    held: Held = ALL,
) -> Int[Array, "draws"]:
    """An exact draw from the truncated distribution. Tokens that tie at a cut are all kept.

    Gumbel-max picks a group by its mass and then a token in it. That needs little noise, and a draw
    seldom changes when rounding moves the logits. top_p is met by rejection: a token outside the nucleus
    rules out itself and all below it, and the draw is made again among the rest.
    """
    greedy, x = best(logits, held), held.grouped(logits)
    mass = _mass(x, temperature, min_p, top_k, held)
    masses = held.sums(mass)
    total = masses.sum(axis=1)
    keys = jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(seeds.astype(jnp.uint32), impl="threefry2x32"), counters
    )

    def attempt(last: _Attempt) -> _Attempt:
        noise = jax.vmap(
            lambda key: jax.random.gumbel(
                jax.random.fold_in(key, last.number), (last.masses.shape[1] + GROUP,), jnp.float32
            )
        )(keys)
        group = (jnp.log(last.masses) + noise[:, GROUP:]).argmax(axis=1)
        members = held.members(x, group)
        weights = jnp.where(members > last.floor[:, None], held.members(mass, group), 0)
        place = (jnp.log(weights) + noise[:, :GROUP]).argmax(axis=1)
        logit = pick(members, place)
        masses = held.sums(jnp.where(x > _column(logit), mass, 0))
        above = masses.sum(axis=1)
        outside = (top_p < 1) & (above > 0) & (above >= top_p * total)
        token = jnp.where(last.done, last.token, group * GROUP + place)
        return _Attempt(last.number + 1, logit, masses, token, last.done | ~outside)

    settled = (temperature == 0) | ~(total > 0) | ~jnp.isfinite(total)
    first = _Attempt(jnp.int32(0), jnp.full(len(x), -jnp.inf, x.dtype), masses, greedy, settled)
    return jax.lax.while_loop(lambda last: ~last.done.all(), attempt, first).token


def truncated(
    logits: Logits,
    chosen: Int[Array, "draws"],
    temperature: Float[Array, "draws"],
    top_p: Float[Array, "draws"],
    min_p: Float[Array, "draws"],
    top_k: Int[Array, "draws"],
    *,
    held: Held = ALL,
) -> Logits:
    """The logits of the distribution that `sample` draws from. A greedy draw keeps its own."""
    x = held.grouped(logits)
    mass = _mass(x, temperature, min_p, top_k, held)
    floor = _threshold(x, mass, jnp.where(top_p < 1, top_p * held.total(mass), 0), held)
    # Rounding at the edge of the nucleus must not leave out the token that was drawn.
    kept = ((mass > 0) | _column(min_p + top_k == 0)) & (
        x >= _column(jnp.minimum(floor, held.logit(logits, chosen)))
    )
    return held.ungrouped(jnp.where(kept, _scaled(x, temperature, held), -jnp.inf), logits)


def score(
    logits: Logits, token_ids: Int[Array, "draws"], num_top: int, num_tokens: int
) -> tuple[Int[Array, "draws 1+num_top"], Float[Array, "draws 1+num_top"], Int[Array, "draws"]]:
    """The ids and logprobs of each draw's token and of the likeliest ones, and the token's rank.

    Padding from `num_tokens` up has its share of the probability, as in transformers, but no rank.
    """
    own = pick(logits, token_ids)[:, None]
    top, top_ids = jax.lax.top_k(logits[:, :num_tokens], num_top)
    logprobs = jnp.concatenate([own, top], axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True)
    return (
        jnp.concatenate([token_ids[:, None], top_ids], axis=1),
        logprobs,
        1 + (logits[:, :num_tokens] > own).sum(axis=1),
    )


def permitted(logits: Logits) -> UInt32[Array, "draws words"]:
    flags = jnp.pad(logits > -jnp.inf, ((0, 0), (0, -logits.shape[1] % 32))).reshape(len(logits), -1, 32)
    return (flags.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)).sum(axis=2)


def _scaled(x: Grouped, temperature: Float[Array, "draws"], held: Held) -> Grouped:
    return (x - _column(held.peaks(x).max(axis=1))) / _column(jnp.where(temperature > 0, temperature, 1))


def _mass(
    x: Grouped,
    temperature: Float[Array, "draws"],
    min_p: Float[Array, "draws"],
    top_k: Int[Array, "draws"],
    held: Held,
) -> Grouped:
    """Against the likeliest token's, and 0 where min_p or top_k cuts."""
    mass = jnp.exp(_scaled(x, temperature, held))
    return jnp.where((mass >= _column(min_p)) & (x >= _column(_threshold(x, 1.0, top_k, held))), mass, 0)


def _threshold(
    x: Grouped, weights: Grouped | float, k: Shaped[Array, "draws"], held: Held
) -> Float[Array, "draws"]:
    """A value that just the fewest largest that weigh `k` reach, or -inf where `k` is 0, a bit at a time."""

    def as_float(order: UInt32[Array, "draws"]) -> Float[Array, "draws"]:
        sign = jnp.uint32(1 << 31)
        value = jax.lax.bitcast_convert_type(jnp.where(order >= sign, order ^ sign, ~order), jnp.float32)
        return jnp.where(jnp.isnan(value) & (order < sign), -jnp.inf, value)

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bit, order, done = state
        count = held.total(jnp.where(x >= _column(as_float(order | bit)), weights, 0.0))
        return bit >> 1, jnp.where(~done & (count >= k), order | bit, order), done | (count == k)

    start = (jnp.uint32(1 << 31), jnp.zeros(len(x), jnp.uint32), k == 0)
    return as_float(jax.lax.while_loop(lambda state: (state[0] > 0) & ~state[2].all(), refine, start)[1])


def pick(x: Float[Array, "draws n *rest"], index: Int[Array, "draws"]) -> Float[Array, "draws *rest"]:
    return x[jnp.arange(len(x)), index]


def _column(x: Shaped[Array, "draws"]) -> Shaped[Array, "draws 1 1"]:
    return x[:, None, None]
