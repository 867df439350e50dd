"""Runs a draft head over paged KV.

The head's KV for a position is in that position's slot, under the model's own block ids, so whatever the
prefix cache has is there for both. A chain head's entry also depends on the next token, so the last slot of a
shared block may be another text's. That can cost a draft, and nothing else.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from tpullm.batch.drafts import DraftContext
from tpullm.batch.ragged import Ragged, padded
from tpullm.batch.sampling import GREEDY, SamplingMetadata, Settings
from tpullm.config import Limits
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.paged import LayerCache, PagedContext, PoolKeeper, Pools
from tpullm.executor.platform import sizes_up_to
from tpullm.executor.programs import WHOLE, Compiler, Flat, Packed
from tpullm.executor.sampler import sampling_settings
from tpullm.layers.decoder import Ends, Residual
from tpullm.layers.heads import BlockHead, ChainHead, DraftHead, Logits, Tapped
from tpullm.layers.rope import MRope

Parts = tuple[DraftHead, Ends]


class _HeadDrafter(PoolKeeper):
    """What all heads share: taking in the model's step."""

    def __init__(
        self,
        head: DraftHead,
        target: JaxExecutor,
        pools: Pools,
        compiler: Compiler,
        limits: Limits,
        num_drafts: int,
    ) -> None:
        super().__init__(pools)
        self.hidden_layers, self.head, self._target = head.taps, head, target
        self._limits, self._num_drafts, self._compiler = limits, num_drafts, compiler
        self._specs = [layer.mixer.attention.spec for layer in head.layers]
        self._sizes = sizes_up_to(compiler.platform.token_sizes, limits.max_num_batched_tokens)
        self._widths = sizes_up_to(compiler.platform.draw_sizes, self._most_draws())
        self._flat: tuple[object, Flat] | None = None
        self._absorb = self._program(self._absorbed, 2)
        self._guess = self._program(self._guessed, 3)

    @on_own_mesh
    def propose(self, contexts: Sequence[DraftContext]) -> Sequence[Sequence[int]]:
        # Those with the most drafts come first, so that each depth's rows are the first so many.
        order = sorted(range(len(contexts)), key=lambda i: -contexts[i].max_drafts)
        ours = [contexts[i] for i in order if len(contexts[i].hidden_states[self.hidden_layers[0]])]
        drafts: list[Sequence[int]] = [()] * len(contexts)
        if ours:
            self._in_doubt = True
            turns = self._take_in(ours)
            for i, own in zip(order, self._drafts([c for c in ours if c.max_drafts], turns), strict=False):
                drafts[i] = own
        return drafts

    @on_own_mesh
    def warmup(self) -> None:
        for size in self._sizes:
            turns = self._take_in([], size)
        for width in self._widths:
            jax.block_until_ready(self._launch([], turns[0], width))

    def set_head(self, head: DraftHead) -> None:
        """Draft with other weights of the same shapes."""
        self.head, self._flat = head, None

    def close(self) -> None:
        self.release_pool()
        self._flat = None
        vars(self).pop("head", None)

    # Each kind of head has these of its own.

    def _most_draws(self) -> int:
        raise NotImplementedError

    def _drafts(self, contexts: Sequence[DraftContext], turns: Sequence[Residual]) -> Iterator[Sequence[int]]:
        raise NotImplementedError

    def _launch(self, contexts: Sequence[DraftContext], x: Residual, width: int) -> Array:
        raise NotImplementedError

    def _guessed(
        self, parts: Parts, caches: list[LayerCache], x: Residual, inputs: Packed, settings: Packed
    ) -> tuple[Array, list[LayerCache]]:
        raise NotImplementedError

    # On the host

    def _take_in(self, contexts: Sequence[DraftContext], size: int = 0) -> Sequence[Residual]:
        """The head's state at each row's last token, a turn of rows at a time."""
        counts = [len(context.hidden_states[self.hidden_layers[0]]) for context in contexts]
        ragged = self._ragged(contexts, [context.row.start for context in contexts], counts)
        size = size or next(size for size in self._sizes if size >= ragged.num_tokens)
        tapped: Float32[np.ndarray, "tokens taps hidden"] = np.zeros(
            (size, len(self.hidden_layers), self._target.model.hidden_size), np.float32
        )
        next_ids = np.zeros(size, np.int32)
        for context, at, count in zip(contexts, ragged.query_starts.tolist(), counts, strict=False):
            following = context.token_ids[context.row.start + 1 : context.row.start + 1 + count]
            next_ids[at : at + len(following)] = following
            for index, layer in enumerate(self.hidden_layers):
                tapped[at : at + count, index] = context.hidden_states[layer]
        inputs = self._packed(ragged, size, next_ids, padded(ragged.query_starts[1:] - 1, size))
        turns, self._caches = self._absorb(self._weights(), self._caches, tapped.reshape(size, -1), inputs)
        return turns

    def _ragged(
        self, contexts: Sequence[DraftContext], starts: Sequence[int], counts: Sequence[int]
    ) -> Ragged:
        tables = np.zeros((len(contexts), max((len(c.row.block_ids) for c in contexts), default=1)), np.int32)
        for table, context in zip(tables, contexts, strict=True):
            table[: len(context.row.block_ids)] = context.row.tables[0].array
        return Ragged.of(starts, counts, tables, self._limits.block_size)

    def _packed(self, ragged: Ragged, size: int, *own: np.ndarray) -> Packed:
        """Two arrays of the caller's, the positions, and each layer's metadata."""
        causal = replace(ragged, ahead=None)
        metadata: list[np.ndarray] = []
        for spec in self._specs:
            metadata += self.pools.prepare([ragged if spec.bidirectional else causal], 0, size, spec)
        return Packed.of([*own, padded(ragged.positions, size), *metadata])

    def _settings(self, settings: Sequence[Settings], width: int) -> Packed:
        return sampling_settings(SamplingMetadata.of([*settings, GREEDY]), range(len(settings)), width)

    def _weights(self) -> Sequence[Array]:
        """The model's ends may have been replaced."""
        ends = self._target.model.ends
        if self._flat is None or self._flat[0] is not ends:
            self._flat = ends, Flat((self.head, ends))
        return self._flat[1].leaves

    def _program(self, function: Callable, num_inputs: int) -> Callable:
        held, parts = self.pools.spec_of(0), Flat((self.head, self._target.model.ends))
        stage = self._compiler.stage("draft", function, parts, [held, *[WHOLE] * num_inputs], (WHOLE, held))
        return self._compiler.jit(stage, donate=(1,))

    # In a program

    def _unpacked(
        self, head: DraftHead, caches: list[LayerCache], inputs: Packed
    ) -> tuple[Array, Array, list[PagedContext]]:
        first, second, positions, *rest = inputs.unpack()
        arrays, contexts = iter(rest), []
        for layer, held in zip(head.layers, caches, strict=True):
            rope, metadata = layer.mixer.rope, tuple(islice(arrays, len(rest) // len(caches)))
            axes = jnp.stack([positions] * 3) if isinstance(rope, MRope) else positions
            rotations = {rope: rope(axes)} if rope else {}
            contexts.append(
                PagedContext(self.pools, self.pools.pagings[0], held, metadata, rotations, None, None)
            )
        return first, second, contexts

    def _absorbed(
        self, parts: Parts, caches: list[LayerCache], tapped: Tapped, inputs: Packed
    ) -> tuple[list[Residual], list[LayerCache]]:
        (head, ends), width = parts, self._widths[-1]
        next_ids, lasts, contexts = self._unpacked(head, caches, inputs)
        x, lasts = head.absorb(ends, tapped, next_ids, contexts), lasts[: self._limits.max_rows]
        turns = jnp.pad(lasts, (0, -len(lasts) % width)).reshape(-1, width)
        return [x[turn] for turn in turns], [ctx.held for ctx in contexts]

    def _sampled(self, logits: Logits, settings: Packed) -> Int[Array, "tokens"]:
        """With the model's own keys, so that the two tend to agree."""
        tokens = self.head.norm.kernels.sample(logits, self._target.sampler.num_tokens, *settings.unpack())
        return jnp.maximum(tokens, 0).astype(jnp.int32)


class ChainDrafter(_HeadDrafter):
    """One program makes all of a step's drafts, each from the last."""

    def _most_draws(self) -> int:
        return min(self._limits.max_rows, self._compiler.platform.draw_sizes[-1])

    def _drafts(self, contexts: Sequence[DraftContext], turns: Sequence[Residual]) -> Iterator[Sequence[int]]:
        for at, x in zip(range(0, len(contexts), self._widths[-1]), turns, strict=False):
            some = contexts[at : at + self._widths[-1]]
            tokens = self._launch(some, x, next(width for width in self._widths if width >= len(some)))
            yield from np.asarray(tokens).T[: len(some)].tolist()

    def _launch(self, contexts: Sequence[DraftContext], x: Residual, width: int) -> Array:
        """Where a draft goes does not depend on what it is, so every pass is laid out beforehand."""
        passes, settings = [], []
        depth = np.array([contexts[0].max_drafts if contexts else 0], np.int32)
        for step in range(max(1, int(depth[0]))):
            rows = [context for context in contexts if context.max_drafts > step]
            settings.append(self._settings([context.settings[step] for context in rows], width))
            starts = [len(context.token_ids) - 2 + step for context in rows]
            passes.append(self._packed(self._ragged(rows, starts, [1] * len(rows)), width, depth, depth))
        stacked = (Packed.stacked(steps, self._num_drafts) for steps in (passes, settings))
        tokens, self._caches = self._guess(self._weights(), self._caches, x, *stacked)
        return tokens

    def _guessed(
        self, parts: Parts, caches: list[LayerCache], x: Residual, inputs: Packed, settings: Packed
    ) -> tuple[Int[Array, "drafts rows"], list[LayerCache]]:
        """The first draft needs no pass, since its position has been absorbed."""
        (head, ends), ((width,), _) = parts, settings.layout[0]
        assert isinstance(head, ChainHead)

        def chosen(step: Array | int, x: Residual, tokens: Array) -> tuple[Residual, Array]:
            features, logits = head.finish(ends, x)
            return features, tokens.at[step].set(self._sampled(logits, settings.at(step)))

        def one_more(step: Array, carry: tuple[Residual, Array, list[LayerCache]]) -> tuple:
            features, tokens, caches = carry
            *_, (ctx,) = self._unpacked(head, caches, inputs.at(step))
            return *chosen(step, head.mix(ends, features, tokens[step - 1], ctx), tokens), [ctx.held]

        first = chosen(0, x[:width], jnp.zeros((self._num_drafts, width), jnp.int32))
        _, tokens, caches = jax.lax.fori_loop(1, inputs.words[0, 0], one_more, (*first, caches))
        return tokens, caches


class BlockDrafter(_HeadDrafter):
    """One pass makes them all."""

    def _most_draws(self) -> int:
        block = 1 + self._num_drafts
        return max(block, min(self._limits.max_rows * block, self._compiler.platform.draw_sizes[-1]))

    def _drafts(self, contexts: Sequence[DraftContext], turns: Sequence[Residual]) -> Iterator[Sequence[int]]:
        while contexts:
            count = self._widths[-1] // (1 + contexts[0].max_drafts)
            some, contexts = contexts[:count], contexts[count:]
            needed = sum(1 + context.max_drafts for context in some)
            tokens = self._launch(some, turns[0], next(width for width in self._widths if width >= needed))
            blocks = iter(np.asarray(tokens).tolist())
            yield from (list(islice(blocks, 1, 1 + context.max_drafts)) for context in some)

    def _launch(self, contexts: Sequence[DraftContext], x: Residual, width: int) -> Array:
        assert isinstance(self.head, BlockHead)
        counts = [1 + context.max_drafts for context in contexts]
        ragged = self._ragged(contexts, [len(context.token_ids) - 1 for context in contexts], counts)
        ahead = (ragged.seq_lens - 1).repeat(counts) - ragged.positions
        token_ids = np.full(width, self.head.mask_token_id, np.int32)
        token_ids[ragged.query_starts[:-1]] = [context.token_ids[-1] for context in contexts]
        inputs = self._packed(replace(ragged, ahead=ahead), width, token_ids, token_ids[:1])
        settings = self._settings([own for context in contexts for own in (GREEDY, *context.settings)], width)
        tokens, self._caches = self._guess(self._weights(), self._caches, x, inputs, settings)
        return tokens

    def _guessed(
        self, parts: Parts, caches: list[LayerCache], x: Residual, inputs: Packed, settings: Packed
    ) -> tuple[Int[Array, "block_tokens"], list[LayerCache]]:
        head, ends = parts
        assert isinstance(head, BlockHead)
        token_ids, _, contexts = self._unpacked(head, caches, inputs)
        logits = head.fill(ends, token_ids, contexts)
        return self._sampled(logits, settings), [ctx.held for ctx in contexts]
