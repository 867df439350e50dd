"""Several decode steps in one program, with no visit to the host between them.

Where a token goes does not depend on what it is, so the host lays out every pass beforehand. What a step's
requests ask for is data, so there is one program for each padded number of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jaxtyping import Array, Bool, Float, Int

from tpullm.batch.inputs import Batch
from tpullm.batch.loop import later_pass, selection_at
from tpullm.batch.ragged import padded
from tpullm.batch.sampling import NO_TOKEN, NUM_STOP_IDS, LogitAdjustments, Loop, SamplingMetadata
from tpullm.executor.forward import Forward, LogitsChunk
from tpullm.executor.paged import LayerCache
from tpullm.executor.programs import Compiler, Packed
from tpullm.executor.sampler import SampledTokens, Sampler, Tokens, sampling_settings
from tpullm.executor.stages import FlatWeights, Leaves
from tpullm.kernels.xla import sampling_ops
from tpullm.kernels.xla.sampling_ops import Logits


class Decoded(NamedTuple):
    """`found` has an axis of steps in front. Those from `num_steps` on were not run."""

    found: SampledTokens
    num_steps: Int[Array, ""]


class Looper:
    def __init__(
        self,
        forward: Forward,
        sampler: Sampler,
        compiler: Compiler,
        token_sizes: Sequence[int],
        max_steps: int,
    ) -> None:
        self._forward, self._selector, self._max_steps = forward, sampler, max_steps
        self._token_sizes = token_sizes
        self.max_rows = min(sampler.sizes[-1], token_sizes[-1])
        """More are run as several loops, which bounds the memory of their logits."""
        self._gather, self._unscored = compiler.jit(_gather), compiler.jit(self._no_scores)
        self.program = compiler.jit(self._decode, donate=(2,))

    def arguments(
        self,
        top: Leaves,
        batch: Batch,
        part: range,
        turns: Sequence[tuple[LogitsChunk, int]],
        slots: Sequence[int],
    ) -> tuple[Any, ...]:
        """What `program` takes after the caches, for some of the rows. This chooses their first tokens."""
        loop, sampler, own = batch.loop, self._selector, slice(part.start, part.stop)
        assert loop
        _, width = self.sizes(len(part))
        state = self._states(turns, loop.draws[own])
        sampling = selection_at(loop.sampling, np.array(part))
        raw, best = sampler.head[width](top, state)
        first = sampler.choose(raw, best, sampling, range(width), {})
        if first.scores is None:
            first = SampledTokens(first.tokens, self._unscored(first.tokens))
        # Where there is none, any array of the shape will do, as it is not read.
        bias = seen = raw
        if sampling.masks or sampling.bias:
            bias = sampler.masked(jnp.zeros_like(raw), sampling.masks, range(width))
            bias = sampler.edited(bias, sampling.bias, range(width))
        if _any_penalized(loop, own):
            seen = sampler.edited(jnp.zeros_like(raw), loop.seen, part)
        return first, bias, seen, *self.inputs(batch, part, slots)

    def inputs(self, batch: Batch, part: range, slots: Sequence[int]) -> tuple[Packed, Packed, Packed]:
        """Each later step's pass and sampling settings, a row of words a step; and what holds for all."""
        loop, own = batch.loop, slice(part.start, part.stop)
        assert loop
        size, width = self.sizes(len(part))
        sampling = selection_at(loop.sampling, np.array(part))
        passes, settings = [], []
        for step in range(1, max(2, loop.num_steps[part.start])):
            later = later_pass(batch, loop, step, own)
            passes.append(self._forward.pack(later, range(len(later.token_ids)), size, slots))
            counted = replace(sampling, counters=sampling.counters + np.int32(step))
            settings.append(sampling_settings(counted, range(width), width))
        wants = (
            sampling.masks or sampling.bias,
            _any_penalized(loop, own),
            sampling.temperature.any(),
            sampling.num_logprobs is not None,
        )
        rules = [padded(array[own], width) for array in (loop.num_steps, loop.stop_ids, loop.penalties)]
        flags = np.array(list(map(bool, wants)), np.int32)
        count = self._max_steps - 1
        return Packed.stacked(passes, count), Packed.stacked(settings, count), Packed.of([*rules, flags])

    def sizes(self, num_rows: int) -> tuple[int, int]:
        """The padded numbers of tokens and of draws. The first decides the second."""
        size = next(size for size in self._token_sizes if size >= num_rows)
        return size, next(width for width in self._selector.sizes if width >= min(size, self.max_rows))

    def row_counts(self, most: int) -> list[int]:
        """A number of rows for each program that up to `most` can need."""
        most = min(most, self.max_rows)
        return [*(size for size in self._token_sizes if size < most), most]

    def _states(
        self, turns: Sequence[tuple[LogitsChunk, int]], draws: Int[np.ndarray, "rows"]
    ) -> LogitsChunk:
        state, at = turns[0][0], 0
        for turn, count in turns:
            ours = (draws >= at) & (draws < at + count)
            if ours.any():
                places = padded(np.where(ours, draws - at, -1).astype(np.int32), len(turn.hidden), fill=-1)
                state = self._gather(state, turn, places)
            at += count
        return state

    def _no_scores(self, tokens: Tokens) -> tuple[Array, Array, Array]:
        # Made from the tokens so as to be placed as real scores are, or the loop would compile again.
        zeros = 0 * tokens
        ids = jnp.broadcast_to(zeros[:, None], (len(tokens), 1 + self._selector.num_top)).astype(jnp.int32)
        return ids, ids.astype(jnp.float32), zeros

    def _decode(
        self,
        weights: FlatWeights,
        top: Leaves,
        caches: list[LayerCache],
        first: SampledTokens,
        bias: Logits,
        seen: Logits,
        passes: Packed,
        settings: Packed,
        rules: Packed,
    ) -> tuple[Decoded, list[LayerCache]]:
        """A row that has stopped runs on in its own blocks while any other has not. The host cuts it."""
        num_steps, stop_ids, penalties, flags = rules.unpack()
        biased, penalized, sampled, scored = flags > 0
        ((size,), _), width = passes.layout[0], len(first.tokens)

        def ends(tokens: Tokens, step: Int[Array, ""] | int) -> Bool[Array, "draws"]:
            return (tokens < 0) | (tokens[:, None] == stop_ids).any(axis=1) | (num_steps <= step + 1)

        def one_step(
            carry: tuple[Decoded, list[LayerCache], Array],
        ) -> tuple[Decoded, list[LayerCache], Array]:
            (found, step), caches, ended = carry
            made = jnp.maximum(found.tokens, 0)
            inputs = passes.at(step - 1).unpack()
            token_ids = inputs.token_ids.at[: min(size, width)].set(made[step - 1, :size])
            [state, *_], caches, _ = self._forward.traced(
                weights, caches, inputs._replace(token_ids=token_ids)
            )
            raw, best = _inlined(self._selector.head[width])(top, state)

            def adjusted() -> Logits:
                logits = jax.lax.cond(biased, lambda: sampling_ops.edited(raw, 1, bias), lambda: raw)
                return jax.lax.cond(
                    penalized, lambda: _penalized(logits, seen, made, step, penalties), lambda: logits
                )

            def choose(changed: Callable[[], Logits] | None) -> SampledTokens:
                own = settings.at(step - 1)
                return self._choose(raw, changed() if changed else raw, best, own, sampled, scored)

            new = jax.lax.cond(biased | penalized, lambda: choose(adjusted), lambda: choose(None))
            found = jax.tree.map(lambda steps, one: steps.at[step].set(one), found, new)
            return Decoded(found, step + 1), caches, ended | ends(new.tokens, step)

        found = jax.tree.map(lambda x: jnp.broadcast_to(x, (self._max_steps, *x.shape)), _narrow(first))
        start = Decoded(found, jnp.int32(1)), caches, ends(first.tokens, 0)
        decoded, caches, _ = jax.lax.while_loop(lambda carry: ~carry[2].all(), one_step, start)
        return decoded, caches

    def _choose(
        self, raw: Logits, logits: Logits, best: Tokens, settings: Packed, sampled: Array, scored: Array
    ) -> SampledTokens:
        sampler, none = self._selector, jnp.full(len(best), NO_TOKEN, jnp.int32)

        def scores() -> tuple[Array, Array, Array]:
            cut = raw
            if sampler.scores_as_sampled:
                cut = _inlined(sampler.as_sampled)(raw, logits, tokens, none, settings)
            return _narrow(_inlined(sampler.score)(cut, tokens, none))

        tokens = jax.lax.cond(
            sampled,
            lambda: _narrow(_inlined(sampler.sample_logits)(logits, best, settings)),
            lambda: _narrow(best if logits is raw else _inlined(sampler.best)(logits, best)),
        )
        return SampledTokens(tokens, jax.lax.cond(scored, scores, lambda: self._no_scores(tokens)))


def fetched(decoded: Decoded, num_rows: int, with_scores: bool) -> SampledTokens:
    """By row and step, on the host. A step that was not run repeats the last that was."""
    found = decoded.found if with_scores else SampledTokens(decoded.found.tokens)
    found, num_steps = jax.device_get((found, decoded.num_steps))
    steps = np.minimum(np.arange(len(found.tokens)), num_steps - 1)
    return jax.tree.map(lambda array: array[steps, :num_rows].swapaxes(0, 1), found)


def idle_loop(batch: Batch, num_rows: int) -> Batch:
    """For a batch of no rows: a loop of padding, which compiles all that a real one could use."""
    ints, ones = np.zeros(num_rows, np.int32), np.ones(num_rows, np.float32)
    edits = LogitAdjustments(ints[:1], ints[:1], ones[:1], ones[:1])
    sampling = SamplingMetadata(
        ones, ones, 0 * ones, ints, np.zeros((num_rows, 2), np.int32), ints, ints, bias=edits
    )
    stop_ids, penalties = np.zeros((num_rows, NUM_STOP_IDS), np.int32), np.ones((num_rows, 3), np.float32)
    return replace(batch, loop=Loop(ints, ints, ints, sampling, stop_ids, penalties, None, None, 1))


def _any_penalized(loop: Loop, rows: slice) -> bool:
    return bool((loop.penalties[rows] != (1, 0, 0)).any())


def _inlined(program: Wrapped) -> Callable:
    """A program's function, to be traced as part of another."""
    return program.__wrapped__  # type: ignore[attr-defined]


def _narrow(tree: Any) -> Any:
    """With `jax_enable_x64`, some results would be wider than others."""
    return jax.tree.map(lambda x: x.astype(jnp.int32 if x.dtype.kind == "i" else jnp.float32), tree)


def _gather(into: LogitsChunk, turn: LogitsChunk, places: Int[Array, "turn"]) -> LogitsChunk:
    rows = jax.tree.map(lambda old, new: jnp.where(places >= 0, new[places].T, old.T).T, into[:2], turn[:2])
    return LogitsChunk(*rows, jnp.int32(len(places)))


def _penalized(
    logits: Logits,
    seen: Logits,
    made: Int[Array, "steps draws"],
    step: Int[Array, ""],
    penalties: Float[Array, "draws 3"],
) -> Logits:
    """To the bit as the host's edits would leave them."""
    known = (jnp.arange(len(made)) < step)[:, None].astype(seen.dtype)
    seen = seen.at[jnp.arange(len(logits)), made].add(known)
    (repetition, frequency, presence), counts = penalties.T[:, :, None], jnp.floor(seen)
    # The bound keeps the product from being fused into the subtraction, which would round otherwise.
    shift = jnp.maximum(-frequency * counts, jnp.finfo(jnp.float32).min) - presence
    return jnp.where(
        seen > 0, sampling_ops.edited(logits, repetition, jnp.where(counts > 0, shift, 0)), logits
    )
