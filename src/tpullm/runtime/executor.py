"""The executor that runs a model with JAX."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from tpullm.config import Limits
from tpullm.executor import NO_TOKEN, Batch, Edits, Masks, Scores, Selected, Selection
from tpullm.kernels.contract import AttentionBackend, Paging
from tpullm.layers.decoder import Decoder
from tpullm.progress import progress
from tpullm.ragged import Ragged
from tpullm.runtime.forward import Forward, Turns
from tpullm.runtime.groups import CacheLayout
from tpullm.runtime.platform import sizes_up_to
from tpullm.runtime.programs import Compiler
from tpullm.runtime.selector import NOT_FINITE, Selector


@dataclass(frozen=True)
class Hidden:
    turns: Turns
    draw_indices: Int32[np.ndarray, "draws"]


def paging_for(limits: Limits, dtype: np.dtype) -> Paging:
    return Paging(limits.num_blocks, limits.block_size, dtype, limits.max_rows, limits.max_blocks_per_row)


class JaxExecutor:
    """Call `reset_pool` before the first step."""

    def __init__(
        self,
        model: Decoder,
        layout: CacheLayout,
        backend: AttentionBackend,
        compiler: Compiler,
        limits: Limits,
        kv_dtype: np.dtype,
        num_tokens: int,
        max_logprobs: int,
    ) -> None:
        platform, budget = compiler.platform, limits.max_num_batched_tokens
        self._paging, self._vocab_size = paging_for(limits, kv_dtype), model.vocab_size
        self.token_sizes = sizes_up_to(platform.token_sizes, budget)
        draw_sizes = sizes_up_to(platform.draw_sizes, min(budget, platform.draw_sizes[-1]))
        self.model_pass = Forward(model, layout, backend, self._paging, compiler, draw_sizes[-1])
        self.selector = Selector(model, compiler, draw_sizes, num_tokens, max_logprobs)
        self.idle_batch = _idle_batch(len(layout.groups))
        self._caches: list[Array] = []
        self._in_doubt = False

    def forward(self, batch: Batch) -> Hidden:
        size = next(size for size in self.token_sizes if size >= len(batch.token_ids))
        inputs = self.model_pass.pack(batch, size)
        self._in_doubt = True
        turns, self._caches = self.model_pass.run(self.model_pass.weights, self._caches, inputs)
        return Hidden(turns, batch.draw_indices)

    def select(self, hidden: Hidden, selection: Selection) -> Selected:
        count, width = len(hidden.draw_indices), self.selector.sizes[-1]
        errors: dict[int, str] = {}
        # Each turn is fetched before the next begins, so that only one turn's logits exist at a time.
        parts = [
            jax.device_get(self.selector.select(turn, selection, range(at, min(at + width, count)), errors))
            for turn, at in zip(hidden.turns, range(0, count, width), strict=False)
        ]
        self._in_doubt = False
        tokens, scores = parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
        if scores is not None:
            ids, logprobs, ranks = scores
            columns = 1 + (selection.num_logprobs or 0)
            scores = Scores(
                ids[:count, :columns].astype(np.int32),
                logprobs[:count, :columns],
                ranks[:count].astype(np.int32),
            )
        tokens = tokens[:count].astype(np.int32)
        return Selected(
            hidden.draw_indices, np.maximum(tokens, NO_TOKEN), tokens != NOT_FINITE, scores, errors
        )

    def pool_lost(self) -> bool:
        if self._in_doubt:
            try:
                jax.block_until_ready(self._caches)
            except (
                RuntimeError,
                ValueError,
            ):  # donated to a call that never returned, or the result of one that failed
                return True
            self._in_doubt = False
        return not self._caches

    def reset_pool(self) -> None:
        self._caches, self._in_doubt = [], False
        self._caches = [jnp.zeros(t.shape, t.dtype, device=t.sharding) for t in self.model_pass.cache_types()]

    def warmup(self) -> None:
        sizes = self.token_sizes
        with progress("Compiling", len(sizes) + len(self.selector.sizes), "shape") as bar:
            for size in sizes:
                self._in_doubt = True
                inputs = self.model_pass.pack(self.idle_batch, size)
                turns, self._caches = self.model_pass.run(self.model_pass.weights, self._caches, inputs)
                jax.block_until_ready(turns)
                bar.update()
            for size in self.selector.sizes:
                for selection in every_kind_of_selection(size, self._vocab_size):
                    self.select(Hidden(turns, np.zeros(size, np.int32)), selection)
                bar.update()

    def close(self) -> None:
        for array in jax.tree.leaves((self._caches, self.model_pass.weights, self.selector.weights)):
            if not array.is_deleted():
                array.delete()


def _idle_batch(num_groups: int) -> Batch:
    """No rows: it is all padding, and so writes nothing."""
    nothing = np.zeros(0, np.int32)
    return Batch(nothing, (Ragged.of([], [], np.zeros((0, 1), np.int32), 1),) * num_groups, nothing)


def every_kind_of_selection(size: int, vocab_size: int) -> Iterator[Selection]:
    ints, ones = np.zeros(size, np.int32), np.ones(size, np.float32)
    greedy = Selection(
        0 * ones, ones, 0 * ones, ints, np.zeros((size, 2), np.int32), ints, ints, num_logprobs=0
    )
    masks = Masks(ints[:1], np.ones((1, -(-vocab_size // 32)), np.uint32))
    yield replace(greedy, masks=masks, bias=Edits(ints[:1], ints[:1], ones[:1], ones[:1]))
    yield replace(greedy, temperature=ones)
