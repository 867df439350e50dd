"""Choosing tokens where each device holds a run of the vocabulary. It all runs under `shard_map`.

Groups are those of the whole vocabulary, so a seed meets the same noise however that is split.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from tpullm.kernels.backend import Backend
from tpullm.kernels.operands import TENSOR
from tpullm.kernels.xla import sampling_ops
from tpullm.kernels.xla.sampling_ops import GROUP, Grouped, Held, Logits

WholeRows = Float[Array, "draws whole_vocab"]


class Shard(Held):
    """It has each group that its run reaches into. Other devices' ids, and those from `limit`, are -inf."""

    def __init__(self, width: int, limit: int) -> None:
        self.start, self._width, self._limit = jax.lax.axis_index(TENSOR) * width, width, limit
        self._first, self._offset = jnp.divmod(self.start, GROUP)

    def limited(self, logits: Logits, fill: float = -jnp.inf) -> Logits:
        return jnp.where(self.start + jnp.arange(self._width) < self._limit, logits, fill)

    def grouped(self, logits: Logits) -> Grouped:
        empty = jnp.full((len(logits), (-(-self._width // GROUP) + 1) * GROUP), -jnp.inf, logits.dtype)
        placed = jax.lax.dynamic_update_slice_in_dim(empty, self.limited(logits), self._offset, 1)
        return placed.reshape(len(logits), -1, GROUP)

    def ungrouped(self, x: Grouped, like: Logits) -> Logits:
        return jax.lax.dynamic_slice_in_dim(x.reshape(len(x), -1), self._offset, self._width, 1)

    def peaks(self, x: Grouped) -> Float[Array, "draws all_groups"]:
        return self.joined(x.max(axis=2), -jnp.inf, jax.lax.pmax)

    def sums(self, x: Grouped) -> Float[Array, "draws all_groups"]:
        return self.joined(x.sum(axis=2), 0, jax.lax.psum)

    def total(self, x: Grouped) -> Float[Array, "draws"]:
        return jax.lax.psum(x.sum(axis=(1, 2)), TENSOR)

    def members(self, x: Grouped, group: Int[Array, "draws"]) -> Float[Array, "draws width"]:
        return _from_owner(x, group - self._first)

    def logit(self, logits: Logits, token_ids: Int[Array, "draws"]) -> Float[Array, "draws"]:
        return _from_owner(logits[..., None], jnp.maximum(token_ids, 0) - self.start)[:, 0]

    def joined(
        self, by_group: Shaped[Array, "draws groups *rest"], fill: float, reduce: Callable
    ) -> Shaped[Array, "draws all_groups *rest"]:
        count, (draws, own, *rest) = -(-self._limit // GROUP), by_group.shape
        empty = jnp.full((draws, count + own, *rest), fill, by_group.dtype)
        return reduce(jax.lax.dynamic_update_slice_in_dim(empty, by_group, self._first, 1)[:, :count], TENSOR)


@dataclass(frozen=True, kw_only=True)
class ShardedChoice(Backend):
    """Logits are a device's own, and other results are alike on all. Ids from `vocab_size` up are padding."""

    vocab_size: int

    def best(self, logits: Logits, num_tokens: int) -> tuple[Int[Array, "draws"], Bool[Array, "draws"]]:
        total = jax.lax.psum(self._shard(logits).limited(logits, 0).sum(axis=1), TENSOR)
        return sampling_ops.best(logits, Shard(logits.shape[1], num_tokens)), jnp.isfinite(total)

    def sample(self, logits: Logits, num_tokens: int, *settings: Array) -> Int[Array, "draws"]:
        return sampling_ops.sample(logits, *settings, held=Shard(logits.shape[1], num_tokens))

    def truncated(
        self, logits: Logits, num_tokens: int, chosen: Int[Array, "draws"], *settings: Array
    ) -> Logits:
        return sampling_ops.truncated(logits, chosen, *settings, held=Shard(logits.shape[1], num_tokens))

    def score(
        self, logits: Logits, num_tokens: int, token_ids: Int[Array, "draws"], num_top: int
    ) -> tuple[Array, Array, Array]:
        shard = Shard(logits.shape[1], num_tokens)
        own, ranked = shard.logit(logits, token_ids)[:, None], shard.limited(logits)
        values, ids = jax.lax.top_k(ranked, min(num_top, logits.shape[1]))
        if num_top:
            values, ids = jax.lax.all_gather((values, ids + shard.start), TENSOR, axis=1, tiled=True)
        top, places = jax.lax.top_k(values, num_top)
        return (
            jnp.concatenate([token_ids[:, None], jnp.take_along_axis(ids, places, axis=1)], axis=1),
            self._logprobs(jnp.concatenate([own, top], axis=1), logits),
            1 + jax.lax.psum((ranked > own).sum(axis=1), TENSOR),
        )

    def entropy(self, logits: Logits) -> Float[Array, "draws"]:
        logits = self._shard(logits).limited(logits)
        logprobs = self._logprobs(logits, logits)
        return -jax.lax.psum(
            jnp.where(logits > -jnp.inf, jnp.exp(logprobs) * logprobs, 0).sum(axis=1), TENSOR
        )

    def mask(self, logits: Logits, bits: UInt32[Array, "draws words"]) -> Logits:
        (draws, width), (word, bit) = logits.shape, jnp.divmod(self._shard(logits).start, 32)
        words = width // 32 + 2
        own = jax.lax.dynamic_slice_in_dim(jnp.pad(bits, ((0, 0), (0, words))), word, words, 1)
        allowed = sampling_ops.mask(jnp.zeros((draws, 32 * words)), own) == 0
        return jnp.where(jax.lax.dynamic_slice_in_dim(allowed, bit, width, 1), logits, -jnp.inf)

    def edit(
        self, logits: Logits, draws: Int[Array, "edits"], token_ids: Int[Array, "edits"], *rest: Array
    ) -> Logits:
        local = token_ids - self._shard(logits).start
        ours = (local >= 0) & (local < logits.shape[1])
        return sampling_ops.edit(logits, jnp.where(ours, draws, len(logits)), local, *rest)

    def permitted(self, logits: Logits) -> UInt32[Array, "draws words"]:
        shard, draws = self._shard(logits), len(logits)
        words = sampling_ops.permitted(shard.grouped(logits).reshape(draws, -1)).reshape(
            draws, -1, GROUP // 32
        )
        return shard.joined(words, 0, jax.lax.psum).reshape(draws, -1)[:, : -(-self.vocab_size // 32)]

    def gathered(self, logits: Logits, wanted: Bool[Array, "draws"]) -> WholeRows:
        """Whole rows where they are wanted, and zeros elsewhere."""
        rows = jnp.argsort(~wanted)

        def gather(turn: Int[Array, ""], whole: WholeRows) -> WholeRows:
            row = jax.lax.all_gather(logits[rows[turn]], TENSOR, tiled=True)
            return whole.at[rows[turn]].set(row[: self.vocab_size])

        return jax.lax.fori_loop(
            0, wanted.sum(), gather, jnp.zeros((len(logits), self.vocab_size), logits.dtype)
        )

    def with_rows(self, logits: Logits, whole: WholeRows, wanted: Bool[Array, "draws"]) -> Logits:
        width = logits.shape[1]
        padded = jnp.pad(whole, ((0, 0), (0, width * jax.lax.axis_size(TENSOR) - self.vocab_size)))
        own = jax.lax.dynamic_slice_in_dim(padded, self._shard(logits).start, width, 1)
        return jnp.where(wanted[:, None], own, logits)

    def _shard(self, logits: Logits) -> Shard:
        return Shard(logits.shape[1], self.vocab_size)

    def _logprobs(self, values: Float[Array, "draws n"], logits: Logits) -> Float[Array, "draws n"]:
        logits = self._shard(logits).limited(logits)
        peak = jax.lax.pmax(logits.max(axis=1, keepdims=True), TENSOR)
        return (
            values - peak - jnp.log(jax.lax.psum(jnp.exp(logits - peak).sum(axis=1, keepdims=True), TENSOR))
        )


def _from_owner(x: Float[Array, "draws n width"], index: Int[Array, "draws"]) -> Float[Array, "draws width"]:
    ours = (index >= 0) & (index < x.shape[1])
    return jax.lax.pmax(jnp.where(ours[:, None], sampling_ops.pick(x, index), -jnp.inf), TENSOR)
