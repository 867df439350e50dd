"""Choosing tokens where each device holds a run of the vocabulary. It all runs under `shard_map`.

Groups are those of the whole vocabulary, so a seed meets the same noise however that is split.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from tpullm.batch.sampling import Scores
from tpullm.kernels.operands import TENSOR
from tpullm.kernels.xla.sampling_ops import (
    GROUP,
    Grouped,
    Logits,
    SamplingOps,
    TokenIds,
    TokenValues,
    WholeVocab,
    argmax,
    pick,
)

WholeRows = Float[Array, "logits_rows whole_vocab"]
SPLIT = jax.P(None, TENSOR)


class VocabShard(WholeVocab):
    """One device's run of ids, with each group that it reaches into. Other devices' ids are -inf there."""

    def __init__(self, width: int, num_tokens: int) -> None:
        super().__init__(num_tokens)
        self.start, self._width = jax.lax.axis_index(TENSOR) * width, width
        self._first_group, self._offset = jnp.divmod(self.start, GROUP)

    def limited(self, logits: Logits, fill: float = -jnp.inf) -> Logits:
        """Replace the logits of the ids from `num_tokens` up."""
        return jnp.where(self.start + jnp.arange(self._width) < self.num_tokens, logits, fill)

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
        num_groups = -(-self.num_tokens // GROUP)
        empty = jnp.full((num_rows, num_groups + num_local, *rest), fill, by_group.dtype)
        placed = jax.lax.dynamic_update_slice_in_dim(empty, by_group, self._first_group, 1)
        return reduce(placed[:, :num_groups], TENSOR)


class ShardedSamplingOps(SamplingOps):
    """The sampler's operations on each device's own logits. Their other results are alike on all devices."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        """Ids from here up only pad the last device's run."""

    def vocab(self, logits: Logits, num_tokens: int | None = None) -> VocabShard:
        return VocabShard(logits.shape[1], num_tokens or self.vocab_size)

    def local_entries(self, logits: Logits, entries: TokenValues[Array]) -> TokenValues[Array]:
        local_ids = entries.token_ids - self.vocab(logits).start
        is_local = (local_ids >= 0) & (local_ids < logits.shape[1])
        return TokenValues(jnp.where(is_local, entries.logits_rows, len(logits)), local_ids, entries.values)

    def mask(self, logits: Logits, masks: UInt32[Array, "logits_rows words"]) -> Logits:
        num_rows, width = logits.shape
        first_word, first_bit = jnp.divmod(self.vocab(logits).start, 32)
        num_words = width // 32 + 2
        words = jax.lax.dynamic_slice_in_dim(
            jnp.pad(masks, ((0, 0), (0, num_words))), first_word, num_words, 1
        )
        allowed = super().mask(jnp.zeros((num_rows, 32 * num_words)), words) == 0
        return jnp.where(jax.lax.dynamic_slice_in_dim(allowed, first_bit, width, 1), logits, -jnp.inf)

    def best(self, logits: Logits, num_tokens: int) -> tuple[TokenIds, Bool[Array, "logits_rows"]]:
        total = jax.lax.psum(self.vocab(logits).limited(logits, 0).sum(axis=1), TENSOR)
        return argmax(logits, self.vocab(logits, num_tokens)), jnp.isfinite(total)

    def score(self, logits: Logits, num_tokens: int, token_ids: TokenIds, num_top: int) -> Scores[Array]:
        shard = self.vocab(logits, num_tokens)
        logit, ranked = shard.logit(logits, token_ids)[:, None], shard.limited(logits)
        values, ids = jax.lax.top_k(ranked, min(num_top, logits.shape[1]))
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

    def _logprobs(
        self, values: Float[Array, "logits_rows n"], logits: Logits
    ) -> Float[Array, "logits_rows n"]:
        logits = self.vocab(logits).limited(logits)
        peak = jax.lax.pmax(logits.max(axis=1, keepdims=True), TENSOR)
        total = jax.lax.psum(jnp.exp(logits - peak).sum(axis=1, keepdims=True), TENSOR)
        return values - peak - jnp.log(total)


def _from_owner(x: Float[Array, "logits_rows n width"], index: TokenIds) -> Float[Array, "logits_rows width"]:
    """Take `x[row, index[row]]` from the one device whose range holds that index."""
    is_local = (index >= 0) & (index < x.shape[1])
    return jax.lax.pmax(jnp.where(is_local[:, None], pick(x, index), -jnp.inf), TENSOR)
