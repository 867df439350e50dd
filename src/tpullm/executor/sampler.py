"""From the last layer to chosen tokens. Its programs are keyed by the padded number of draws."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jaxtyping import Array, Bool, Float, Int, UInt32

from tpullm.batch.ragged import padded
from tpullm.batch.sampling import NO_TOKEN, LogitAdjustments, Masks, Processing, SamplingMetadata
from tpullm.config import EngineConfig
from tpullm.executor.forward import LogitsChunk
from tpullm.executor.function_runner import FunctionRunner
from tpullm.executor.programs import WHOLE, Compiler, Flat, Packed
from tpullm.executor.stages import LayerDeltas, Leaves
from tpullm.kernels.backend import Backend
from tpullm.kernels.xla import sampling_ops
from tpullm.kernels.xla.sampling_ops import Logits
from tpullm.layers.decoder import Decoder, Ends
from tpullm.layers.lora import Deltas, adapted

NOT_FINITE = -2
"""In place of a token, so that one array brings back both."""

Tokens = Int[Array, "draws"]
Top = tuple[Ends, Deltas | None]
_EDITS_AT_ONCE = 4096


class SampledTokens(NamedTuple):
    tokens: Int[Array, "*steps draws"]
    scores: tuple[Array, Array, Array] | None = None
    entropies: Float[Array, "draws"] | None = None
    permitted: UInt32[Array, "draws words"] | None = None


class Sampler:
    """Each device has whole rows of logits."""

    logits_spec = WHOLE

    def __init__(
        self,
        top: Flat,
        kernels: Backend,
        compiler: Compiler,
        sizes: Sequence[int],
        num_tokens: int,
        config: EngineConfig,
        runner: FunctionRunner,
    ) -> None:
        self.sizes, self.num_tokens, self._kernels = sizes, num_tokens, kernels
        self.num_top = min(config.max_logprobs, num_tokens)
        self._compiler, self._runner = compiler, runner
        self.head = self._heads(top)
        self.mask = compiler.jit(sampling_ops.mask)
        self.edit = compiler.jit(_edit)
        self.best = compiler.jit(self._best)
        self.sample_logits = compiler.jit(self._sample)
        self.score = compiler.jit(self._score)
        self.as_sampled = compiler.jit(self._as_sampled)
        self.entropy, self.permitted = compiler.jit(_entropy), compiler.jit(sampling_ops.permitted)
        self.scores_as_sampled = config.logprobs_mode == "processed_logprobs"

    def with_top(self, top: Flat) -> "Sampler":
        """For other adapters' sites. It shares every program but the head."""
        other = copy(self)
        other.head = self._heads(top)
        return other

    def sample(
        self,
        weights: Leaves,
        state: LogitsChunk,
        sampling: SamplingMetadata,
        turn: range,
        errors: dict[int, str],
    ) -> SampledTokens:
        """For the draws in `turn`, still padded and on the device."""
        raw, tokens = self.head[next(size for size in self.sizes if size >= len(turn))](weights, state)
        return self.choose(raw, tokens, sampling, turn, errors)

    def choose(
        self, raw: Logits, tokens: Tokens, sampling: SamplingMetadata, turn: range, errors: dict[int, str]
    ) -> SampledTokens:
        """From what a head gave."""
        size, part = len(raw), slice(turn.start, turn.stop)
        logits = self.masked(raw, sampling.masks, turn)
        logits = self.edited(logits, sampling.bias, turn)
        logits = self._processed(logits, [p for p in sampling.processing if p.draw in turn], turn, errors)
        logits = self.edited(logits, sampling.penalties, turn)
        if sampling.transforms:
            logits = self._transformed(logits, sampling, turn, errors)
        if sampling.temperature[part].any():
            tokens = self.sample_logits(logits, tokens, sampling_settings(sampling, turn, size))
        elif logits is not raw:
            tokens = self.best(logits, tokens)
        if sampling.num_logprobs is None and not sampling.wants_entropies and not sampling.wants_permitted:
            return SampledTokens(tokens)
        given, cut = padded(sampling.given[part], size), raw
        if self.scores_as_sampled or sampling.wants_permitted:
            cut = self.as_sampled(raw, logits, tokens, given, sampling_settings(sampling, turn, size))
        scored = cut if self.scores_as_sampled else raw
        return SampledTokens(
            tokens,
            None if sampling.num_logprobs is None else self.score(scored, tokens, given),
            self.entropy(scored) if sampling.wants_entropies else None,
            self.permitted(cut) if sampling.wants_permitted else None,
        )

    def masked(self, logits: Logits, masks: Masks | None, turn: range) -> Logits:
        if masks is None or not (ours := _within(masks.draws, turn)).any():
            return logits
        bits = np.full((len(logits), masks.bits.shape[1]), 0xFFFFFFFF, np.uint32)
        bits[masks.draws[ours] - turn.start] = masks.bits[ours]
        return self.mask(logits, bits)

    def edited(self, logits: Logits, edits: LogitAdjustments | None, turn: range) -> Logits:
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

    def _transformed(
        self, logits: Logits, sampling: SamplingMetadata, turn: range, errors: dict[int, str]
    ) -> Logits:
        transforms = [
            (slice(row, row + 1), sampling.transforms[draw])
            for row, draw in enumerate(turn)
            if draw in sampling.transforms
        ]
        counters = padded(sampling.counters[turn.start : turn.stop], len(logits))
        logits, failures = self._runner.apply(
            "its logits_transform", transforms, logits, counters, masks=True
        )
        errors.update({turn.start + row: message for row, message in failures.items()})
        return logits

    def _heads(self, top: Flat) -> dict[int, Wrapped]:
        jit, stage = self._compiler.jit, self._compiler.stage
        results = (self.logits_spec, WHOLE)
        return {size: jit(stage("head", self._head_of(size), top, [WHOLE], results)) for size in self.sizes}

    def _head_of(self, size: int) -> Callable:
        def head(top: Top, state: LogitsChunk) -> tuple[Logits, Tokens]:
            hidden, slots = jax.tree.map(lambda x: x[:size], state[:2])
            logits = self._logits(adapted(*top, slots), hidden)
            tokens, finite = self._kernels.best(logits, self.num_tokens)
            return logits, jnp.where(finite, tokens, NOT_FINITE)

        return head

    def _logits(self, ends: Ends, x: Float[Array, "draws hidden"]) -> Logits:
        return ends.logits(x)

    def _best(self, logits: Logits, before: Tokens) -> Tokens:
        return jnp.where(before == NOT_FINITE, before, self._kernels.best(logits, self.num_tokens)[0])

    def _sample(self, logits: Logits, before: Tokens, settings: Packed) -> Tokens:
        tokens = self._kernels.sample(logits, self.num_tokens, *settings.unpack())
        return jnp.where(before == NOT_FINITE, before, tokens)

    def _score(self, logits: Logits, chosen: Tokens, given: Tokens) -> tuple[Array, Array, Array]:
        token_ids = jnp.where(given == NO_TOKEN, chosen, given)
        return self._kernels.score(logits, self.num_tokens, token_ids, self.num_top)

    def _as_sampled(
        self, raw: Logits, logits: Logits, chosen: Tokens, given: Tokens, settings: Packed
    ) -> Logits:
        """A given token was not sampled, so it keeps the raw logits."""
        cut = self._kernels.truncated(logits, self.num_tokens, chosen, *settings.unpack()[:4])
        cut = jnp.pad(cut, ((0, 0), (0, raw.shape[1] - cut.shape[1])), constant_values=-jnp.inf)
        return jnp.where(given[:, None] == NO_TOKEN, cut, raw)


def top_of(model: Decoder, deltas: LayerDeltas) -> Flat:
    return Flat((model.ends, deltas[-1]))


def sampling_settings(s: SamplingMetadata, turn: range, size: int) -> Packed:
    columns = (s.temperature, s.top_p, s.min_p, s.top_k, s.seeds, s.counters)
    return Packed.of([padded(column[turn.start : turn.stop], size) for column in columns])


def _edit(logits: Logits, edits: Packed) -> Logits:
    return sampling_ops.edit(logits, *edits.unpack())


def _entropy(logits: Logits) -> Float[Array, "draws"]:
    logprobs = jax.nn.log_softmax(logits)
    return -jnp.where(logits > -jnp.inf, jnp.exp(logprobs) * logprobs, 0).sum(axis=1)


def _within(draws: Int[np.ndarray, "n"], turn: range) -> Bool[np.ndarray, "n"]:
    return (draws >= turn.start) & (draws < turn.stop)
