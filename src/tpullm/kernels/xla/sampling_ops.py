"""The arithmetic over the vocabulary that chooses a token. No row of logits is sorted.

Where each device holds a run of the vocabulary, it runs under `shard_map`. Groups are those of the whole
vocabulary, so a seed meets the same noise however that is split.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from tpullm.batch.sampling import NO_TOKEN, ArrayT, SamplingSettings, Scores
from tpullm.kernels.operands import TENSOR

Logits = Float[Array, "logits_rows vocab"]
WholeRows = Float[Array, "logits_rows whole_vocab"]
TokenIds = Int[Array, "logits_rows"]
Grouped = Float[Array, "logits_rows groups width"]
GROUP = 256
SPLIT = jax.P(None, TENSOR)


class TokenValues(NamedTuple, Generic[ArrayT]):
    """A number for each of some single logits. An entry whose row is out of range is padding."""

    logits_rows: Int[ArrayT, "entries"]
    token_ids: Int[ArrayT, "entries"]
    values: Float[ArrayT, "entries"]


class PenaltyStrengths(NamedTuple, Generic[ArrayT]):
    repetition: Float[ArrayT, "*rows"]
    frequency: Float[ArrayT, "*rows"]
    presence: Float[ArrayT, "*rows"]


class WholeVocab:
    """Reductions over rows of logits that a device holds whole. `VocabShard` has them for split rows."""

    def __init__(self, num_valid_ids: int) -> None:
        self.num_valid_ids = num_valid_ids

    def grouped(self, logits: Logits) -> Grouped:
        """Cut the logits of the first `num_valid_ids` tokens into groups of consecutive ids."""
        logits = logits[:, : self.num_valid_ids]
        padding = ((0, 0), (0, -logits.shape[1] % GROUP))
        return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(len(logits), -1, GROUP)

    def ungrouped(self, x: Grouped) -> Logits:
        return x.reshape(len(x), -1)[:, : self.num_valid_ids]

    def peaks(self, x: Grouped) -> Float[Array, "logits_rows all_groups"]:
        return x.max(axis=2)

    def sums(self, x: Grouped) -> Float[Array, "logits_rows all_groups"]:
        return x.sum(axis=2)

    def total(self, x: Grouped) -> Float[Array, "logits_rows"]:
        return x.sum(axis=(1, 2))

    def members(self, x: Grouped, group: Int[Array, "logits_rows"]) -> Float[Array, "logits_rows width"]:
        return _pick(x, group)

    def logit(self, logits: Logits, token_ids: Int[Array, "logits_rows"]) -> Float[Array, "logits_rows"]:
        return _pick(logits[:, : self.num_valid_ids], token_ids)


class VocabShard(WholeVocab):
    """One device's run of ids, with each group that it reaches into. Other devices' ids are -inf there."""

    def __init__(self, width: int, num_valid_ids: int) -> None:
        super().__init__(num_valid_ids)
        self.start, self._width = jax.lax.axis_index(TENSOR) * width, width
        self._first_group, self._offset = jnp.divmod(self.start, GROUP)

    def limited(self, logits: Logits, fill: float = -jnp.inf) -> Logits:
        """Replace the logits of the ids from `num_valid_ids` up."""
        return jnp.where(self.start + jnp.arange(self._width) < self.num_valid_ids, logits, fill)

    def grouped(self, logits: Logits) -> Grouped:
        empty = jnp.full((len(logits), (-(-self._width // GROUP) + 1) * GROUP), -jnp.inf, logits.dtype)
        placed = jax.lax.dynamic_update_slice_in_dim(empty, self.limited(logits), self._offset, 1)
        return placed.reshape(len(logits), -1, GROUP)

    def ungrouped(self, x: Grouped) -> Logits:
        return jax.lax.dynamic_slice_in_dim(x.reshape(len(x), -1), self._offset, self._width, 1)

    def peaks(self, x: Grouped) -> Float[Array, "logits_rows all_groups"]:
        return self.joined(x.max(axis=2), -jnp.inf, jax.lax.pmax)

    def sums(self, x: Grouped) -> Float[Array, "logits_rows all_groups"]:
        return self.joined(x.sum(axis=2), 0, jax.lax.psum)

    def total(self, x: Grouped) -> Float[Array, "logits_rows"]:
        return jax.lax.psum(x.sum(axis=(1, 2)), TENSOR)

    def members(self, x: Grouped, group: Int[Array, "logits_rows"]) -> Float[Array, "logits_rows width"]:
        return _from_owner(x, group - self._first_group)

    def logit(self, logits: Logits, token_ids: TokenIds) -> Float[Array, "logits_rows"]:
        return _from_owner(logits[..., None], jnp.maximum(token_ids, 0) - self.start)[:, 0]

    def joined(
        self, by_group: Shaped[Array, "logits_rows groups *rest"], fill: float, reduce: Callable
    ) -> Shaped[Array, "logits_rows all_groups *rest"]:
        """Join every device's value for each of its groups. `reduce` merges those of a shared group."""
        num_rows, num_local, *rest = by_group.shape
        num_groups = -(-self.num_valid_ids // GROUP)
        empty = jnp.full((num_rows, num_groups + num_local, *rest), fill, by_group.dtype)
        placed = jax.lax.dynamic_update_slice_in_dim(empty, by_group, self._first_group, 1)
        return reduce(placed[:, :num_groups], TENSOR)


class _Attempt(NamedTuple):
    """The state of rejection sampling for top_p."""

    number: Int[Array, ""]
    floor: Float[Array, "logits_rows"]
    """Logits up to this have been ruled out."""
    masses: Float[Array, "logits_rows groups"]
    """The mass of each group's tokens above the floor."""
    token_ids: TokenIds
    done: Bool[Array, "logits_rows"]


class SamplingOps:
    """The sampler's operations in their XLA forms. Ids from `num_valid_ids` up are never chosen."""

    def vocab(self, logits: Logits, num_valid_ids: int) -> WholeVocab:
        return WholeVocab(num_valid_ids)

    def local_entries(self, logits: Logits, entries: TokenValues[Array]) -> TokenValues[Array]:
        """Return the entries as indices into the logits that this device holds."""
        return entries

    def mask(self, logits: Logits, masks: UInt32[Array, "logits_rows words"]) -> Logits:
        allowed = (masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        return jnp.where(allowed.reshape(len(masks), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)

    def add_bias(self, logits: Logits, bias: TokenValues[Array]) -> Logits:
        rows, token_ids, values = self.local_entries(logits, bias)
        return logits.at[rows, token_ids].set(biased(logits[rows, token_ids], values), mode="drop")

    def penalize(
        self, logits: Logits, output_counts: TokenValues[Array], strengths: PenaltyStrengths[Array]
    ) -> Logits:
        """Penalize the tokens that `output_counts` lists, by the strengths of their rows."""
        rows, token_ids, counts = self.local_entries(logits, output_counts)
        new = penalized(logits[rows, token_ids], counts, jax.tree.map(lambda x: x[rows], strengths))
        return logits.at[rows, token_ids].set(new, mode="drop")

    def best(self, logits: Logits, num_valid_ids: int) -> tuple[TokenIds, Bool[Array, "logits_rows"]]:
        """Return each row's likeliest token, and whether all its logits are finite."""
        return _argmax(logits, self.vocab(logits, num_valid_ids)), jnp.isfinite(logits.sum(axis=1))

    def sample(self, logits: Logits, num_valid_ids: int, settings: SamplingSettings[Array]) -> TokenIds:
        """Draw exactly from the truncated distribution. Tokens that tie at a cut are all kept.

        Gumbel-max picks a group by its mass and then a token in it. That needs little noise, and a draw
        seldom changes when rounding moves the logits. top_p is met by rejection: a token outside the nucleus
        rules out itself and all below it, and the draw is made again among the rest.
        """
        vocab = self.vocab(logits, num_valid_ids)
        greedy, x = _argmax(logits, vocab), vocab.grouped(logits)
        mass = _mass(x, settings, vocab)
        masses = vocab.sums(mass)
        total = masses.sum(axis=1)
        seeds = jax.random.wrap_key_data(settings.seeds.astype(jnp.uint32), impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(seeds, settings.counters)
        noise_shape = (GROUP + masses.shape[1],)

        def attempt(last: _Attempt) -> _Attempt:
            attempt_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, last.number)
            noise = jax.vmap(lambda key: jax.random.gumbel(key, noise_shape, jnp.float32))(attempt_keys)
            group = (jnp.log(last.masses) + noise[:, GROUP:]).argmax(axis=1)
            members = vocab.members(x, group)
            weights = jnp.where(members > last.floor[:, None], vocab.members(mass, group), 0)
            member = (jnp.log(weights) + noise[:, :GROUP]).argmax(axis=1)
            logit = _pick(members, member)
            masses = vocab.sums(jnp.where(x > _column(logit), mass, 0))
            above = masses.sum(axis=1)
            outside = (settings.top_p < 1) & (above > 0) & (above >= settings.top_p * total)
            token_ids = jnp.where(last.done, last.token_ids, group * GROUP + member)
            return _Attempt(last.number + 1, logit, masses, token_ids, last.done | ~outside)

        settled = (settings.temperature == 0) | ~(total > 0) | ~jnp.isfinite(total)
        first = _Attempt(jnp.int32(0), jnp.full(len(x), -jnp.inf, x.dtype), masses, greedy, settled)
        return jax.lax.while_loop(lambda last: ~last.done.all(), attempt, first).token_ids

    def truncated(
        self, logits: Logits, num_valid_ids: int, chosen: TokenIds, settings: SamplingSettings[Array]
    ) -> Float[Array, "logits_rows num_valid_ids"]:
        """Return the logits of the distribution that `sample` draws from. A greedy row keeps all its own."""
        vocab = self.vocab(logits, num_valid_ids)
        x = vocab.grouped(logits)
        mass = _mass(x, settings, vocab)
        nucleus_mass = jnp.where(settings.top_p < 1, settings.top_p * vocab.total(mass), 0)
        # Rounding at the edge of the nucleus must not leave out the token that was drawn.
        floor = jnp.minimum(_threshold(x, mass, nucleus_mass, vocab), vocab.logit(logits, chosen))
        kept = ((mass > 0) | _column(settings.min_p + settings.top_k == 0)) & (x >= _column(floor))
        return vocab.ungrouped(jnp.where(kept, _scaled(x, settings.temperature, vocab), -jnp.inf))

    def score(self, logits: Logits, num_valid_ids: int, token_ids: TokenIds, num_top: int) -> Scores[Array]:
        """Score each row's token and its `num_top` likeliest.

        Padding from `num_valid_ids` up has its share of the probability, as in transformers, but no rank.
        """
        logit = _pick(logits, token_ids)[:, None]
        top, top_ids = _top_k(logits[:, :num_valid_ids], num_top)
        return Scores(
            jnp.concatenate([token_ids[:, None], top_ids], axis=1),
            jnp.concatenate([logit, top], axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True),
            1 + (logits[:, :num_valid_ids] > logit).sum(axis=1),
        )

    def entropy(self, logits: Logits) -> Float[Array, "logits_rows"]:
        logprobs = jax.nn.log_softmax(logits)
        return -jnp.where(logits > -jnp.inf, jnp.exp(logprobs) * logprobs, 0).sum(axis=1)

    def permitted(self, logits: Logits) -> UInt32[Array, "logits_rows words"]:
        """Return the masks of the tokens whose logits are not -inf."""
        flags = jnp.pad(logits > -jnp.inf, ((0, 0), (0, -logits.shape[1] % 32))).reshape(len(logits), -1, 32)
        return (flags.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)).sum(axis=2)


class ShardedSamplingOps(SamplingOps):
    """The sampler's operations on each device's own logits. Their other results are alike on all devices."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        """Ids from here up only pad the last device's run."""

    def vocab(self, logits: Logits, num_valid_ids: int | None = None) -> VocabShard:
        return VocabShard(logits.shape[1], num_valid_ids or self.vocab_size)

    def local_entries(self, logits: Logits, entries: TokenValues[Array]) -> TokenValues[Array]:
        local_ids = entries.token_ids - self.vocab(logits).start
        is_local = (local_ids >= 0) & (local_ids < logits.shape[1])
        return TokenValues(jnp.where(is_local, entries.logits_rows, len(logits)), local_ids, entries.values)

    def mask(self, logits: Logits, masks: UInt32[Array, "logits_rows words"]) -> Logits:
        num_rows, width = logits.shape
        first_word, first_bit = jnp.divmod(self.vocab(logits).start, 32)
        num_words = width // 32 + 2
        padded = jnp.pad(masks, ((0, 0), (0, num_words)))
        words = jax.lax.dynamic_slice_in_dim(padded, first_word, num_words, 1)
        allowed = super().mask(jnp.zeros((num_rows, 32 * num_words)), words) == 0
        return jnp.where(jax.lax.dynamic_slice_in_dim(allowed, first_bit, width, 1), logits, -jnp.inf)

    def best(self, logits: Logits, num_valid_ids: int) -> tuple[TokenIds, Bool[Array, "logits_rows"]]:
        total = jax.lax.psum(self.vocab(logits).limited(logits, 0).sum(axis=1), TENSOR)
        return _argmax(logits, self.vocab(logits, num_valid_ids)), jnp.isfinite(total)

    def score(self, logits: Logits, num_valid_ids: int, token_ids: TokenIds, num_top: int) -> Scores[Array]:
        shard = self.vocab(logits, num_valid_ids)
        logit, ranked = shard.logit(logits, token_ids)[:, None], shard.limited(logits)
        values, ids = _top_k(ranked, min(num_top, logits.shape[1]))
        if num_top:
            values, ids = jax.lax.all_gather((values, ids + shard.start), TENSOR, axis=1, tiled=True)
        top, places = jax.lax.top_k(values, num_top)
        return Scores(
            jnp.concatenate([token_ids[:, None], jnp.take_along_axis(ids, places, axis=1)], axis=1),
            self._logprobs(jnp.concatenate([logit, top], axis=1), logits),
            1 + jax.lax.psum((ranked > logit).sum(axis=1), TENSOR),
        )

    def entropy(self, logits: Logits) -> Float[Array, "logits_rows"]:
        logits = self.vocab(logits).limited(logits)
        logprobs = self._logprobs(logits, logits)
        terms = jnp.where(logits > -jnp.inf, jnp.exp(logprobs) * logprobs, 0)
        return -jax.lax.psum(terms.sum(axis=1), TENSOR)

    def permitted(self, logits: Logits) -> UInt32[Array, "logits_rows words"]:
        shard, num_rows = self.vocab(logits), len(logits)
        words = super().permitted(shard.grouped(logits).reshape(num_rows, -1))
        words = shard.joined(words.reshape(num_rows, -1, GROUP // 32), 0, jax.lax.psum)
        return words.reshape(num_rows, -1)[:, : -(-self.vocab_size // 32)]

    def gather_rows(self, logits: Logits, wanted: Bool[Array, "logits_rows"]) -> WholeRows:
        """Return whole rows where they are wanted, and zeros elsewhere."""
        rows = jnp.argsort(~wanted)

        def gather(i: Int[Array, ""], whole: WholeRows) -> WholeRows:
            row = jax.lax.all_gather(logits[rows[i]], TENSOR, tiled=True)
            return whole.at[rows[i]].set(row[: self.vocab_size])

        zeros = jnp.zeros((len(logits), self.vocab_size), logits.dtype)
        return jax.lax.fori_loop(0, wanted.sum(), gather, zeros)

    def scatter_rows(self, logits: Logits, whole: WholeRows, wanted: Bool[Array, "logits_rows"]) -> Logits:
        """Replace the wanted rows by this device's part of the whole ones."""
        width = logits.shape[1]
        padded = jnp.pad(whole, ((0, 0), (0, width * jax.lax.axis_size(TENSOR) - self.vocab_size)))
        local = jax.lax.dynamic_slice_in_dim(padded, self.vocab(logits).start, width, 1)
        return jnp.where(wanted[:, None], local, logits)

    def _logprobs(self, some: Float[Array, "logits_rows n"], logits: Logits) -> Float[Array, "logits_rows n"]:
        logits = self.vocab(logits).limited(logits)
        peak = jax.lax.pmax(logits.max(axis=1, keepdims=True), TENSOR)
        total = jax.lax.psum(jnp.exp(logits - peak).sum(axis=1, keepdims=True), TENSOR)
        return some - peak - jnp.log(total)


def biased(logits: Float[Array, "*shape"], bias: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.minimum(logits + bias, jnp.finfo(logits.dtype).max)


def penalized(
    logits: Float[Array, "*shape"], output_counts: Float[Array, "*shape"], strengths: PenaltyStrengths[Array]
) -> Float[Array, "*shape"]:
    """Apply the three penalties to the logits of tokens that have been seen."""
    # XLA may multiply by the reciprocal of a divisor that a whole row shares, which rounds otherwise.
    divisor = jnp.where(logits > 0, strengths.repetition, 1)
    logits = jnp.where(logits > 0, logits / divisor, logits * strengths.repetition)
    # The bound keeps XLA from fusing the product into the subtraction, so every program rounds alike.
    by_frequency = jnp.maximum(-strengths.frequency * output_counts, jnp.finfo(jnp.float32).min)
    return biased(logits, jnp.where(output_counts > 0, by_frequency - strengths.presence, 0))


def _argmax(logits: Logits, vocab: WholeVocab) -> TokenIds:
    """Find the first likeliest token, in two levels: a CPU finds a maximum far faster than its index."""
    grouped = vocab.grouped(logits)
    peaks = vocab.peaks(grouped)
    group = peaks.argmax(axis=1)
    token_ids = group * GROUP + vocab.members(grouped, group).argmax(axis=1)
    return jnp.where(peaks.max(axis=1) > -jnp.inf, token_ids, NO_TOKEN)


def _top_k(logits: Logits, k: int) -> tuple[Float[Array, "logits_rows k"], Int[Array, "logits_rows k"]]:
    """Do what `lax.top_k` does, which on a GPU sorts whole rows once `k` is above 16.

    The `k` largest logits lie in the `k` groups with the largest peaks, so only the peaks and those groups
    are ranked. The groups' width makes the two about equally many.
    """
    num_rows, size = logits.shape
    width = 1 << (math.isqrt(size // k).bit_length() - 1) if k else 1
    if width == 1:
        values, ids = jax.lax.top_k(logits, k)
        return values, ids
    padding = ((0, 0), (0, -size % width))
    grouped = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(num_rows, -1, width)
    groups = jnp.sort(jax.lax.top_k(grouped.max(axis=2), k)[1])  # so that a tie goes to the lower id
    members = jnp.take_along_axis(grouped, groups[..., None], axis=1, mode="clip")
    values, places = jax.lax.top_k(members.reshape(num_rows, -1), k)
    ids = jnp.take_along_axis(groups, places // width, axis=1, mode="clip") * width + places % width
    return values, jnp.minimum(ids, size - 1)  # padding can outrank NaN


def _scaled(x: Grouped, temperature: Float[Array, "logits_rows"], vocab: WholeVocab) -> Grouped:
    return (x - _column(vocab.peaks(x).max(axis=1))) / _column(jnp.where(temperature > 0, temperature, 1))


def _mass(x: Grouped, settings: SamplingSettings[Array], vocab: WholeVocab) -> Grouped:
    """Return each token's probability over the likeliest one's, and 0 where min_p or top_k cuts it."""
    mass = jnp.exp(_scaled(x, settings.temperature, vocab))
    in_top_k = x >= _column(_threshold(x, 1.0, settings.top_k, vocab))
    return jnp.where((mass >= _column(settings.min_p)) & in_top_k, mass, 0)


def _threshold(
    x: Grouped, weights: Grouped | float, k: Shaped[Array, "logits_rows"], vocab: WholeVocab
) -> Float[Array, "logits_rows"]:
    """Find the cut that keeps the fewest top logits whose weights sum to `k`, or -inf where `k` is 0.

    It bisects the floats' bit patterns, taken in the order of their values.
    """

    def as_float(order: UInt32[Array, "logits_rows"]) -> Float[Array, "logits_rows"]:
        sign = jnp.uint32(1 << 31)
        value = jax.lax.bitcast_convert_type(jnp.where(order >= sign, order ^ sign, ~order), jnp.float32)
        return jnp.where(jnp.isnan(value) & (order < sign), -jnp.inf, value)

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        bit, order, done = state
        count = vocab.total(jnp.where(x >= _column(as_float(order | bit)), weights, 0.0))
        return bit >> 1, jnp.where(~done & (count >= k), order | bit, order), done | (count == k)

    start = (jnp.uint32(1 << 31), jnp.zeros(len(x), jnp.uint32), k == 0)
    return as_float(jax.lax.while_loop(lambda state: (state[0] > 0) & ~state[2].all(), refine, start)[1])


def _pick(x: Float[Array, "logits_rows n *rest"], index: TokenIds) -> Float[Array, "logits_rows *rest"]:
    return x[jnp.arange(len(x)), index]


def _from_owner(x: Float[Array, "logits_rows n width"], index: TokenIds) -> Float[Array, "logits_rows width"]:
    """Take `x[row, index[row]]` from the one device whose range holds that index."""
    is_local = (index >= 0) & (index < x.shape[1])
    return jax.lax.pmax(jnp.where(is_local[:, None], _pick(x, index), -jnp.inf), TENSOR)


def _column(x: Shaped[Array, "logits_rows"]) -> Shaped[Array, "logits_rows 1 1"]:
    return x[:, None, None]
