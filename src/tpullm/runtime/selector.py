"""From the last layer to chosen tokens. Its programs are keyed by the padded number of draws."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tpullm.config import EngineConfig
from tpullm.executor import NO_TOKEN, Edits, Masks, Processing, Selection
from tpullm.layers.decoder import Decoder, Ends, FeedForward
from tpullm.layers.lora import Deltas, adapted
from tpullm.ragged import padded
from tpullm.runtime import choice
from tpullm.runtime.choice import Logits
from tpullm.runtime.forward import LayerDeltas, Leaves, Slots
from tpullm.runtime.programs import WHOLE, Compiler, Flat, Packed

NOT_FINITE = -2
"""In place of a token, so that one array brings back both."""

Tokens = Int[Array, "draws"]
_EDITS_AT_ONCE = 4096


class Turn(NamedTuple):
    """As many draws as are turned into logits at once."""

    hidden: Float[Array, "turn hidden"]
    """Before the last feed-forward."""
    slots: Slots
    shift: Float[Array, "turn hidden"]
    """What is added after it."""


class Selector:
    def __init__(
        self,
        top: Flat,
        compiler: Compiler,
        sizes: Sequence[int],
        num_tokens: int,
        config: EngineConfig,
    ) -> None:
        self.sizes, self._num_tokens = sizes, num_tokens
        self._num_top = min(config.max_logprobs, num_tokens)
        self.head = {size: compiler.jit(compiler.stage(self._head_of(size), top, [WHOLE])) for size in sizes}
        self.mask = compiler.jit(choice.mask)
        self.edit = compiler.jit(_edit)
        self.best = compiler.jit(self._best)
        self.sample = compiler.jit(self._sample)
        self.score = compiler.jit(self._score)
        self.as_sampled = (
            compiler.jit(self._as_sampled) if config.logprobs_mode == "processed_logprobs" else None
        )

    def select(
        self, weights: Leaves, state: Turn, selection: Selection, turn: range, errors: dict[int, str]
    ) -> tuple[Tokens, tuple[Array, Array, Array] | None]:
        """Tokens and scores for the draws in `turn`, still padded and on the device."""
        size, part = next(size for size in self.sizes if size >= len(turn)), slice(turn.start, turn.stop)
        raw, tokens = self.head[size](weights, state)
        logits = self._masked(raw, selection.masks, turn)
        logits = self._edited(logits, selection.bias, turn)
        logits = self._processed(logits, [p for p in selection.processing if p.draw in turn], turn, errors)
        logits = self._edited(logits, selection.penalties, turn)
        if selection.temperature[part].any():
            tokens = self.sample(logits, tokens, sampling_settings(selection, turn, size))
        elif logits is not raw:
            tokens = self.best(logits, tokens)
        if selection.num_logprobs is None:
            return tokens, None
        given = padded(selection.given[part], size)
        if self.as_sampled:
            raw = self.as_sampled(raw, logits, tokens, given, sampling_settings(selection, turn, size))
        return tokens, self.score(raw, tokens, given)

    def _masked(self, logits: Logits, masks: Masks | None, turn: range) -> Logits:
        if masks is None or not (ours := _within(masks.draws, turn)).any():
            return logits
        bits = np.full((len(logits), masks.bits.shape[1]), 0xFFFFFFFF, np.uint32)
        bits[masks.draws[ours] - turn.start] = masks.bits[ours]
        return self.mask(logits, bits)

    def _edited(self, logits: Logits, edits: Edits | None, turn: range) -> Logits:
        if edits is None:
            return logits
        ours = np.flatnonzero(_within(edits.draws, turn))
        for at in range(0, len(ours), _EDITS_AT_ONCE):
            some = ours[at : at + _EDITS_AT_ONCE]
            draws = padded(edits.draws[some] - turn.start, _EDITS_AT_ONCE, fill=len(logits))
            rest = (
                padded(column[some], _EDITS_AT_ONCE)
                for column in (edits.token_ids, edits.penalty, edits.shift)
            )
            logits = self.edit(logits, Packed.of([draws, *rest]))
        return logits

    def _processed(
        self, logits: Logits, processing: Sequence[Processing], turn: range, errors: dict[int, str]
    ) -> Logits:
        if not processing:
            return logits
        rows = np.array(logits)
        for job in processing:
            result = job.run(rows[job.draw - turn.start])
            if isinstance(result, str):
                errors[job.draw] = result
            else:
                rows[job.draw - turn.start] = result
        return jax.make_array_from_callback(rows.shape, logits.sharding, rows.__getitem__)

    def _head_of(self, size: int) -> Callable:
        def head(top: tuple[FeedForward, Deltas | None, Ends], state: Turn) -> tuple[Logits, Tokens]:
            (feed_forward, deltas, ends), (hidden, slots, shift) = (
                top,
                jax.tree.map(lambda x: x[:size], state),
            )
            logits = ends.logits(adapted(feed_forward, deltas, slots)(hidden) + shift)
            return logits, jnp.where(
                jnp.isfinite(logits.sum(axis=1)), choice.best(self._real(logits)), NOT_FINITE
            )

        return head

    def _best(self, logits: Logits, before: Tokens) -> Tokens:
        return jnp.where(before == NOT_FINITE, before, choice.best(self._real(logits)))

    def _sample(self, logits: Logits, before: Tokens, settings: Packed) -> Tokens:
        return jnp.where(before == NOT_FINITE, before, choice.sample(self._real(logits), *settings.unpack()))

    def _score(self, logits: Logits, chosen: Tokens, given: Tokens) -> tuple[Array, Array, Array]:
        return choice.score(
            logits, jnp.where(given == NO_TOKEN, chosen, given), self._num_top, self._num_tokens
        )

    def _as_sampled(
        self, raw: Logits, logits: Logits, chosen: Tokens, given: Tokens, settings: Packed
    ) -> Logits:
        """A given token was not sampled, so it keeps the raw logits."""
        cut = choice.truncated(self._real(logits), chosen, *settings.unpack()[:4])
        cut = jnp.pad(cut, ((0, 0), (0, raw.shape[1] - self._num_tokens)), constant_values=-jnp.inf)
        return jnp.where(given[:, None] == NO_TOKEN, cut, raw)

    def _real(self, logits: Logits) -> Logits:
        """Without the padding past the tokenizer's vocabulary."""
        return logits[:, : self._num_tokens]


def top_of(model: Decoder, deltas: LayerDeltas) -> Flat:
    return Flat((model.layers[-1].feed_forward, deltas[-1][1], model.ends))


def sampling_settings(s: Selection, turn: range, size: int) -> Packed:
    columns = (s.temperature, s.top_p, s.min_p, s.top_k, s.seeds, s.counters)
    return Packed.of([padded(column[turn.start : turn.stop], size) for column in columns])


def _edit(logits: Logits, edits: Packed) -> Logits:
    return choice.edit(logits, *edits.unpack())


def _within(draws: Int[np.ndarray, "n"], turn: range) -> Bool[np.ndarray, "n"]:
    return (draws >= turn.start) & (draws < turn.stop)
