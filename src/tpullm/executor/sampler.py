"""From final hidden states to chosen tokens. Its programs are keyed by the padded number of logits rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.stages import Wrapped
from jaxtyping import Array, Float, UInt32

from tpullm.batch.inputs import Batch, padded
from tpullm.batch.sampling import (
    NO_TOKEN,
    LogitAdjustments,
    Penalties,
    ProcessorCall,
    RowSettings,
    SamplerOutput,
    SamplingMetadata,
    SamplingSettings,
    Scores,
)
from tpullm.config import EngineConfig
from tpullm.executor.forward import HiddenChunk
from tpullm.executor.interventions import FunctionRunner
from tpullm.executor.programs import WHOLE, Compiler, Leaves, Packed, on_host
from tpullm.kernels.xla import sampling_ops
from tpullm.kernels.xla.sampling_ops import SPLIT, Logits, PenaltyStrengths, TokenIds, TokenValues
from tpullm.layers.decoder import Decoder, Ends
from tpullm.layers.embedding import TokenTable
from tpullm.layers.linear import with_live_rows
from tpullm.layers.lora import Deltas, adapted
from tpullm.layers.sites import replaced

NOT_FINITE = -2
"""The token id of a row whose logits are not finite. It saves fetching a second array of flags."""
_ENTRIES_AT_ONCE = 4096
T = TypeVar("T")

Chunks = Sequence[tuple[HiddenChunk, int]]
"""A step's hidden states at its logits rows. Each chunk comes with the number of its rows that are real."""


class SampledTokens(NamedTuple):
    token_ids: TokenIds
    scores: Scores[Array] | None = None
    entropies: Float[Array, "logits_rows"] | None = None
    permitted: UInt32[Array, "logits_rows words"] | None = None


class Sampler:
    """Runs the LM head and chooses tokens, with a small program for each thing that a step may ask for.

    Where it can, it leaves the logits split between devices, as the LM head computed them. Then only a row
    with a processor or a transform is gathered.
    """

    def __init__(
        self,
        model: Decoder,
        deltas: Deltas | None,
        compiler: Compiler,
        sizes: Sequence[int],
        num_valid_ids: int,
        config: EngineConfig,
        runner: FunctionRunner,
    ) -> None:
        """`deltas` are the adapters on the model's ends."""
        self.sizes, self.num_valid_ids = sizes, num_valid_ids
        self.num_top = min(config.max_logprobs, num_valid_ids)
        self.scores_as_sampled = config.logprobs_mode == "processed_logprobs"
        self._compiler, self._runner, self._vocab_size = compiler, runner, model.vocab_size
        ops: sampling_ops.SamplingOps = compiler.backend
        is_plain = type(model.ends).logits is Ends.logits  # a family's own may need whole rows
        is_sharded = model.ends.embedding.num_shards > 1
        self._is_split = is_sharded and is_plain and compiler.backend.samples_on_shards
        if self._is_split:
            ops = sampling_ops.ShardedSamplingOps(model.vocab_size)
            self._gather_rows = self._program(ops.gather_rows)
            self._scatter_rows = self._program(ops.scatter_rows, SPLIT)
        self._ops, self.logits_spec = ops, SPLIT if self._is_split else WHOLE
        self.lm_head = self._lm_heads(model.ends, deltas)
        self.mask = self._program(ops.mask, self.logits_spec)
        self.add_bias = self._program(ops.add_bias, self.logits_spec)
        self.penalize = self._program(self._penalize, self.logits_spec)
        self.best = self._program(self._best)
        self.sample = self._program(self._sample)
        self.truncated = self._program(self._truncated, self.logits_spec, num_logits=2)
        self.score = self._program(self._score)
        self.entropy = self._program(ops.entropy)
        self.permitted = self._program(ops.permitted)

    def with_adapters(self, ends: Ends, deltas: Deltas | None) -> "Sampler":
        """Return a sampler for other adapters' sites, which shares every program but the LM head."""
        other = copy(self)
        other.lm_head = self._lm_heads(ends, deltas)
        return other

    def sample_chunk(
        self, ends: Leaves, chunk: HiddenChunk, sampling: SamplingMetadata, errors: dict[int, str]
    ) -> SampledTokens:
        size = next(size for size in self.sizes if size >= len(sampling))
        raw, greedy = self.lm_head[size](ends, chunk)
        return self.choose(raw, greedy, sampling, errors)

    def choose(
        self, raw: Logits, token_ids: TokenIds, sampling: SamplingMetadata, errors: dict[int, str]
    ) -> SampledTokens:
        """Go on from the LM head's logits and greedy tokens. A row whose function fails enters `errors`."""
        size, adjustments = len(raw), sampling.adjustments
        logits = self.masked_and_biased(raw, adjustments)
        if adjustments.processors:
            logits = self._processed(logits, adjustments.processors, errors)
        if adjustments.penalties:
            strengths = penalty_strengths(adjustments.penalties, size)
            for entries in _in_pieces(output_counts(adjustments.penalties), size):
                logits = self.penalize(logits, Packed.of((entries, strengths)))
        if adjustments.transforms:
            logits = self._transformed(logits, sampling, errors)

        if np.count_nonzero(sampling.settings.temperature):
            token_ids = self.sample(logits, token_ids, Packed.of(padded_settings(sampling, size)))
        elif logits is not raw:
            token_ids = self.best(logits, token_ids)
        if sampling.num_logprobs is None and not sampling.wants_entropies and not sampling.wants_permitted:
            return SampledTokens(token_ids)

        known, cut = padded(sampling.known_tokens, size), raw
        if self.scores_as_sampled or sampling.wants_permitted:
            cut = self.truncated(raw, logits, token_ids, known, Packed.of(padded_settings(sampling, size)))
        scored = cut if self.scores_as_sampled else raw
        return SampledTokens(
            token_ids,
            None if sampling.num_logprobs is None else self.score(scored, token_ids, known),
            self.entropy(scored) if sampling.wants_entropies else None,
            self.permitted(cut) if sampling.wants_permitted else None,
        )

    def masked_and_biased(self, logits: Logits, adjustments: LogitAdjustments) -> Logits:
        if masks := adjustments.masks:
            num_words = len(next(iter(masks.values())))
            stacked = np.full((len(logits), num_words), 0xFFFFFFFF, np.uint32)
            for row, mask in masks.items():
                stacked[row] = mask
            logits = self.mask(logits, stacked)
        if biases := adjustments.biases:
            token_ids = [list(bias) for bias in biases.values()]
            values = [list(bias.values()) for bias in biases.values()]
            logits = self.added(logits, _entries(list(biases), token_ids, values))
        return logits

    def added(self, logits: Logits, entries: TokenValues[np.ndarray]) -> Logits:
        for piece in _in_pieces(entries, len(logits)):
            logits = self.add_bias(logits, Packed.of(piece))
        return logits

    def warmup(self, ends: Leaves, chunk: HiddenChunk, size: int) -> None:
        for temperature in (0, 1):
            sampling = self.with_every_adjustment(size, temperature)
            if temperature:
                sampling.adjustments.processors[0] = ProcessorCall((), ())
            jax.block_until_ready(self.sample_chunk(ends, chunk, sampling, {}))

    def with_every_adjustment(self, num_rows: int, temperature: float = 0) -> SamplingMetadata:
        """Return metadata that compiles the programs for masks, bias, penalties and scores."""
        token, mask = np.zeros(1, np.int32), np.ones(-(-self._vocab_size // 32), np.uint32)
        penalties = {0: Penalties(1, 1, 1, token, token)}
        adjustments = LogitAdjustments(masks={0: mask}, biases={0: {0: 1}}, penalties=penalties)
        return SamplingMetadata.of(
            [RowSettings(temperature)] * num_rows, adjustments=adjustments, num_logprobs=0
        )

    # A user's functions

    def _processed(
        self, logits: Logits, calls: Mapping[int, ProcessorCall], errors: dict[int, str]
    ) -> Logits:
        def process(whole: Logits) -> Logits:
            rows = np.array(whole)
            for row, call in calls.items():
                result = call.run(rows[row])
                if isinstance(result, str):
                    errors[row] = result
                else:
                    rows[row] = result
            return jax.make_array_from_callback(rows.shape, whole.sharding, rows.__getitem__)

        return self._on_whole_rows(process, logits, list(calls))

    def _transformed(self, logits: Logits, sampling: SamplingMetadata, errors: dict[int, str]) -> Logits:
        transforms = sampling.adjustments.transforms
        functions = [(slice(row, row + 1), function) for row, function in transforms.items()]
        counters = padded(sampling.settings.counters, len(logits))

        def transform(whole: Logits) -> Logits:
            rows, failed = self._runner.apply("its logits_transform", functions, whole, counters, masks=True)
            errors.update(failed)
            return rows

        return self._on_whole_rows(transform, logits, list(transforms))

    def _on_whole_rows(self, change: Callable[[Logits], Logits], logits: Logits, rows: list[int]) -> Logits:
        if not self._is_split:
            return change(logits)
        wanted = np.isin(np.arange(len(logits)), rows)
        return self._scatter_rows(logits, change(self._gather_rows(logits, wanted)), wanted)

    # The programs

    def _program(self, function: Callable, result: PartitionSpec = WHOLE, num_logits: int = 1) -> Wrapped:
        """Compile a function whose first `num_logits` arguments are logits. The others may come packed."""

        def run(*arguments: object) -> object:
            unpacked = [value.unpack() if isinstance(value, Packed) else value for value in arguments]
            if not self._is_split:
                return function(*unpacked)
            mesh, specs = self._compiler.mesh, (SPLIT,) * num_logits + (WHOLE,) * len(arguments[num_logits:])
            on_shards = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=result, check_vma=False)
            return on_shards(*unpacked)

        run.__name__ = function.__name__
        return self._compiler.jit(run)

    def _lm_heads(self, ends: Ends, deltas: Deltas | None) -> dict[int, Wrapped]:
        jit, stage, results = self._compiler.jit, self._compiler.stage, (self.logits_spec, WHOLE)
        part = ends, deltas
        return {n: jit(stage("head", partial(self._lm_head, n), part, [WHOLE], results)) for n in self.sizes}

    def _lm_head(
        self, size: int, part: tuple[Ends, Deltas | None], chunk: HiddenChunk
    ) -> tuple[Logits, TokenIds]:
        slots = None if chunk.adapter_slots is None else chunk.adapter_slots[:size]
        ends = with_live_rows(adapted(*part, slots), chunk.num_rows)
        if self._is_split:
            ends = replaced(ends, ["embedding" if ends.head is None else "head"], TokenTable.left_in_shards)
        logits = ends.logits(chunk.hidden[:size])
        token_ids, finite = self._ops.best(logits, self.num_valid_ids)
        return logits, jnp.where(finite, token_ids, NOT_FINITE).astype(jnp.int32)

    def _penalize(self, logits: Logits, penalties: tuple[TokenValues, PenaltyStrengths]) -> Logits:
        return self._ops.penalize(logits, *penalties)

    def _best(self, logits: Logits, greedy: TokenIds) -> TokenIds:
        token_ids, _ = self._ops.best(logits, self.num_valid_ids)
        return jnp.where(greedy == NOT_FINITE, greedy, token_ids).astype(jnp.int32)

    def _sample(self, logits: Logits, greedy: TokenIds, settings: SamplingSettings[Array]) -> TokenIds:
        token_ids = self._ops.sample(logits, self.num_valid_ids, settings)
        return jnp.where(greedy == NOT_FINITE, greedy, token_ids).astype(jnp.int32)

    def _truncated(
        self, raw: Logits, logits: Logits, chosen: TokenIds, known: TokenIds, settings: SamplingSettings
    ) -> Logits:
        """Return the logits that each token was drawn from. A known token was not, and keeps the raw ones."""
        cut = self._ops.truncated(logits, self.num_valid_ids, chosen, settings)
        cut = jnp.pad(cut, ((0, 0), (0, raw.shape[1] - cut.shape[1])), constant_values=-jnp.inf)
        return jnp.where(known[:, None] == NO_TOKEN, cut, raw)

    def _score(self, logits: Logits, chosen: TokenIds, known: TokenIds) -> Scores[Array]:
        token_ids = jnp.where(known == NO_TOKEN, chosen, known)
        ids, logprobs, ranks = self._ops.score(logits, self.num_valid_ids, token_ids, self.num_top)
        return Scores(ids.astype(jnp.int32), logprobs.astype(jnp.float32), ranks.astype(jnp.int32))


@dataclass
class PendingTokens:
    """The sampling of one step, of which the first chunk may be underway on the device."""

    sampler: Sampler
    ends: Leaves
    chunks: Chunks
    batch: Batch
    sampling: SamplingMetadata
    queued: SampledTokens | None = None

    def queue_first_chunk(self) -> None:
        """Set the device going on it, unless a user's function would make the host wait."""
        (chunk, count), adjustments = self.chunks[0], self.sampling.adjustments
        if not adjustments.processors and not adjustments.transforms:
            self.queued = self.sampler.sample_chunk(self.ends, chunk, self.sampling.take(range(count)), {})

    def collect(self, corrupt: Mapping[int, str]) -> SamplerOutput:
        """Wait for the results. `corrupt` says why some logits rows, and their KV, cannot be trusted."""
        errors, fetched, start = dict(corrupt), [], 0
        for chunk, count in self.chunks:
            # Each chunk is fetched before the next begins, so that only one chunk's logits exist at a time.
            failures: dict[int, str] = {}
            if start == 0 and self.queued is not None:
                sampled = self.queued
            else:
                sampling = self.sampling.take(range(start, start + count))
                sampled = self.sampler.sample_chunk(self.ends, chunk, sampling, failures)
            fetched.append(jax.tree.map(lambda array, count=count: array[:count], on_host(sampled)))
            errors |= {start + row: message for row, message in failures.items()}
            start += count
        token_ids, scores, entropies, permitted = concatenated(fetched)
        finite = token_ids != NOT_FINITE
        for row in corrupt:
            finite[row] = False
        token_ids = np.maximum(token_ids, NO_TOKEN)  # turns NOT_FINITE into NO_TOKEN
        scores = wanted_scores(scores, self.sampling)
        indices = self.batch.logits_indices
        return SamplerOutput(indices, token_ids, finite, scores, errors, {}, entropies, permitted)


def concatenated(trees: Sequence[T]) -> T:
    """Join trees of NumPy arrays along their first axes."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees)


def wanted_scores(scores: Scores[np.ndarray] | None, sampling: SamplingMetadata) -> Scores[np.ndarray] | None:
    """Cut the scores of `max_logprobs` tokens down to those that the step asked for."""
    if scores is None or sampling.num_logprobs is None:
        return None
    columns = 1 + sampling.num_logprobs
    return Scores(scores.token_ids[..., :columns], scores.logprobs[..., :columns], scores.ranks)


# A `SamplingMetadata` as the padded arrays that the programs take


def padded_settings(sampling: SamplingMetadata, size: int) -> SamplingSettings[np.ndarray]:
    return SamplingSettings(*(padded(column, size) for column in sampling.settings))


def output_counts(penalties: Mapping[int, Penalties]) -> TokenValues[np.ndarray]:
    """List every token that a row has seen, with its count in that row's output."""
    rows = penalties.values()
    return _entries(list(penalties), [row.seen for row in rows], [row.output_counts for row in rows])


def penalty_strengths(penalties: Mapping[int, Penalties], size: int) -> PenaltyStrengths[np.ndarray]:
    repetition, frequency, presence = np.tile(np.array([[1], [0], [0]], np.float32), size)
    for index, row in penalties.items():
        repetition[index], frequency[index], presence[index] = row.repetition, row.frequency, row.presence
    return PenaltyStrengths(repetition, frequency, presence)


def _in_pieces(entries: TokenValues[np.ndarray], size: int) -> Iterator[TokenValues[np.ndarray]]:
    """Cut entries into pieces of one length, so that their number compiles nothing."""
    for start in range(0, len(entries.values), _ENTRIES_AT_ONCE):
        piece = slice(start, start + _ENTRIES_AT_ONCE)
        rows = padded(entries.logits_rows[piece], _ENTRIES_AT_ONCE, fill=size)
        token_ids = padded(entries.token_ids[piece], _ENTRIES_AT_ONCE)
        yield TokenValues(rows, token_ids, padded(entries.values[piece], _ENTRIES_AT_ONCE))


def _entries(rows: list[int], token_ids: Sequence, values: Sequence) -> TokenValues[np.ndarray]:
    logits_rows = np.array(rows, np.int32).repeat(list(map(len, token_ids)))
    all_ids = np.concatenate(token_ids).astype(np.int32)
    return TokenValues(logits_rows, all_ids, np.concatenate(values).astype(np.float32))
