"""The executor that runs a model with JAX."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import annotate_function
from jaxtyping import Array, Int32, Shaped

from tpullm.base.progress import progress
from tpullm.batch.inputs import Batch, Insert
from tpullm.batch.interventions import ActivationEdit, Interventions
from tpullm.batch.loop import with_loop
from tpullm.batch.media import Features, Pixels
from tpullm.batch.ragged import Ragged
from tpullm.batch.sampling import (
    NO_TOKEN,
    LogitAdjustments,
    Masks,
    Processing,
    SamplerOutput,
    SamplingMetadata,
    Scores,
)
from tpullm.batch.sites import RESID_POST, TracedFunction, site_name
from tpullm.config import EngineConfig, Limits
from tpullm.errors import TpullmError
from tpullm.executor.adapters import USUAL, AdapterSlots, Groups
from tpullm.executor.device_inputs import logits_indices_in
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.encoder import Encoder
from tpullm.executor.forward import Forward, ForwardOutput, LogitsChunk
from tpullm.executor.function_runner import FunctionRunner
from tpullm.executor.interventions import FunctionTracer, StepInterventions
from tpullm.executor.loop import Decoded, Looper, fetched, idle_loop
from tpullm.executor.paged import PoolKeeper, Pools
from tpullm.executor.programs import Compiler, Program, described
from tpullm.executor.sampler import NOT_FINITE, SampledTokens, Sampler, top_of
from tpullm.executor.sharded_sampler import ShardedSampler, chooses_on_shards
from tpullm.executor.stages import FlatWeights, LayerDeltas, Leaves
from tpullm.kernels.backend import Backend, sizes_up_to
from tpullm.layers.context import SiteHooks
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.layers.lora import parts_of


@dataclass
class Hidden:
    turns: Sequence[tuple[LogitsChunk, int]]
    """Each with the number of its draws that are real."""
    logits_indices: Int32[np.ndarray, "draws"]
    captured: Mapping[str, Shaped[np.ndarray, "tokens ..."]] = field(default_factory=dict)
    errors: Mapping[int, str] = field(default_factory=dict)
    """The draws that follow a failed edit or a value that is not finite. Their KV cannot be trusted."""
    looping: tuple[Batch, Sequence[tuple[Decoded, int]]] | None = None
    """The loops that were launched, each with its number of rows."""
    begun: SampledTokens | None = None
    """The first turn's tokens, still on the device."""


class Arguments(NamedTuple):
    """A model and its adapters, and the same flattened for the programs. They change together."""

    model: Decoder
    deltas: LayerDeltas
    groups: Groups
    weights: FlatWeights
    top: Leaves

    @classmethod
    def of(cls, model: Decoder, deltas: LayerDeltas, groups: Groups = USUAL) -> "Arguments":
        return cls(model, deltas, groups, FlatWeights.of(model, deltas), top_of(model, deltas).leaves)


class JaxExecutor(PoolKeeper):
    def __init__(
        self,
        model: Decoder,
        pools: Pools,
        kernels: Backend,
        compiler: Compiler,
        limits: Limits,
        num_tokens: int,
        config: EngineConfig,
    ) -> None:
        super().__init__(pools)
        tuning = compiler.backend.tuning
        longest = min(limits.max_num_batched_tokens, tuning.longest_pass)
        self.token_sizes = sizes_up_to(tuning.token_sizes, longest)
        draw_sizes = sizes_up_to(tuning.logits_sizes, min(longest, tuning.logits_sizes[-1]))

        self.adapters = (
            AdapterSlots(model, compiler, limits.max_loras, config.max_lora_rank)
            if limits.max_loras
            else None
        )
        self.encoder = (
            Encoder(model, compiler, limits.encoder_budget) if isinstance(model, VisionDecoder) else None
        )
        deltas: LayerDeltas = self.adapters.deltas() if self.adapters else [None] * len(parts_of(model))
        self.arguments = Arguments.of(model, deltas)
        self.model_pass = Forward(model, deltas, pools, compiler, draw_sizes[-1])
        kind = ShardedSampler if chooses_on_shards(model, kernels) else Sampler
        self._runner = FunctionRunner(compiler)
        top = top_of(model, deltas)
        self.sampler = kind(top, kernels, compiler, draw_sizes, num_tokens, config, self._runner)
        self._compiler, self._programs = compiler, {USUAL: (self.model_pass, self.sampler)}
        self.idle_batch = _idle_batch(len(limits.groups))
        self._kept_sites: tuple[str, ...] = ()
        self.kept_hidden: list[tuple[range, list[Array]]] = []
        """For each pass of the last step: its tokens, and the outputs of the layers kept on the device."""
        self._loopers: dict[Groups, Looper] = {}
        self.max_steps, self._max_rows = config.num_scheduler_steps, limits.max_rows
        self.hooks = FunctionTracer(self.model_pass.model, limits.max_model_len)

    @property
    def model(self) -> Decoder:
        return self.arguments.model

    def set_model(self, model: Decoder) -> None:
        """Other weights of the same shapes."""
        self.arguments = Arguments.of(model, self.arguments.deltas, self.arguments.groups)
        if self.encoder and isinstance(model, VisionDecoder):
            self.encoder.set_model(model)

    @annotate_function
    @on_own_mesh
    def encode(self, pixels: Pixels) -> Features:
        assert self.encoder
        return self.encoder.encode(pixels)

    @annotate_function
    @on_own_mesh
    def forward(self, batch: Batch) -> Hidden:
        self._runner.begin_step()
        slots, interventions = self._load_adapters(batch), self._interventions(batch)
        num_tokens, longest = len(batch.token_ids), self.token_sizes[-1]
        chunks, self.kept_hidden = [], []
        for start in range(0, num_tokens, longest):
            piece = range(start, min(start + longest, num_tokens))
            size = next(size for size in self.token_sizes if size >= len(piece))
            output = self._run_pass(batch, piece, size, slots, interventions)
            num_rows, width = len(logits_indices_in(batch, piece)), self.sampler.sizes[-1]
            chunks += [
                (output.chunks[row // width], min(width, num_rows - row)) for row in range(0, num_rows, width)
            ]
        hidden = Hidden(chunks, batch.logits_indices)
        if batch.loop:
            hidden.looping = batch, self._launch_loops(batch, chunks, slots)
        if interventions:
            hidden.captured, hidden.errors = interventions.results()
        return hidden

    def launch(self, batch: Batch, sampling: SamplingMetadata) -> tuple[Hidden, SamplingMetadata]:
        return self.start_sampling(self.forward(batch), sampling), sampling

    def collect(self, pending: tuple[Hidden, SamplingMetadata]) -> SamplerOutput:
        return self.sample(*pending)

    def keep_on_device(self, layers: Sequence[int]) -> None:
        """Have every step leave these layers' outputs in `kept_hidden`, for a draft head."""
        self._kept_sites = tuple(site_name(layer, RESID_POST) for layer in layers)

    def looper(self) -> Looper:
        if (groups := self.arguments.groups) not in self._loopers:
            programs = self._programs[groups]
            self._loopers[groups] = Looper(*programs, self._compiler, self.token_sizes, self.max_steps)
        return self._loopers[groups]

    def _launch_loops(
        self, batch: Batch, turns: Sequence[tuple[LogitsChunk, int]], slots: Sequence[int]
    ) -> list[tuple[Decoded, int]]:
        assert batch.loop
        looper, rows, launched = self.looper(), range(len(batch.loop.rows)), []
        *_, weights, top = self.arguments
        for at in rows[:: looper.max_rows]:
            part = rows[at : at + looper.max_rows]
            arguments = looper.arguments(top, batch, part, turns, slots)
            decoded, self._caches = looper.program(weights, top, self._caches, *arguments)
            launched.append((decoded, len(part)))
        return launched

    def _load_adapters(self, batch: Batch) -> Sequence[int]:
        """Their slots. Adapters on the experts or the ends have programs of their own."""
        if not self.adapters:
            return ()
        slots = self.adapters.load(batch.adapters)
        groups = self.adapters.groups_in(slots)
        deltas, model = self.adapters.deltas(groups), self.model
        if groups not in self._programs:
            forward = Forward(model, deltas, self.pools, self._compiler, self.sampler.sizes[-1])
            self._programs[groups] = forward, self.sampler.with_top(top_of(model, deltas))
        if deltas is not self.arguments.deltas:
            self.arguments = Arguments.of(model, deltas, groups)
        return slots

    def _interventions(self, batch: Batch) -> StepInterventions | None:
        return StepInterventions(batch, len(self.model.layers), self._runner) if batch.interventions else None

    def _run_pass(
        self,
        batch: Batch,
        piece: range,
        size: int,
        slots: Sequence[int],
        interventions: StepInterventions | None,
    ) -> ForwardOutput:
        """Run the model on the tokens in `piece`, padded to `size`."""
        (forward, _), weights, kept = (
            self._programs[self.arguments.groups],
            self.arguments.weights,
            self._kept_sites,
        )
        inputs, features = (
            forward.pack(batch, piece, size, slots),
            forward.packer.features(batch, piece, size),
        )
        with self._donating_caches():
            if interventions:
                hooks = interventions.hooks(piece, size, kept)
                output = forward.layerwise(
                    weights, self._caches, inputs, features, hooks, interventions.depth
                )
            elif batch.inserts or size > self._compiler.backend.tuning.max_one_program_tokens:
                output = forward.layerwise(weights, self._caches, inputs, features, SiteHooks({}, kept))
            else:
                output = forward.one_program(kept)(weights, self._caches, inputs)
            self._caches = output.caches
        if interventions:
            interventions.fetch(hooks, piece)
        if kept:
            self.kept_hidden.append((piece, [output.captured[site] for site in kept]))
        return output

    @contextmanager
    def _donating_caches(self) -> Iterator[None]:
        self._in_doubt = True
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if any(array.is_deleted() for array in jax.tree.leaves(self.model)):
                raise TpullmError(
                    "the engine's weights have been deleted, as they are when engine.params is donated to a "
                    "jitted function; give it new ones with update_weights"
                ) from error
            raise

    @annotate_function
    @on_own_mesh
    def start_sampling(self, hidden: Hidden, sampling: SamplingMetadata) -> Hidden:
        if hidden.looping or sampling.processing or sampling.transforms:
            return hidden
        (turn, count), (_, sampler) = hidden.turns[0], self._programs[self.arguments.groups]
        hidden.begun = sampler.sample(self.arguments.top, turn, sampling, range(count), {})
        return hidden

    @annotate_function
    @on_own_mesh
    def sample(self, hidden: Hidden, sampling: SamplingMetadata) -> SamplerOutput:
        if hidden.looping is None:
            sampler_output = self._select_draws(hidden, sampling)
        else:
            (batch, loops), scored = hidden.looping, sampling.num_logprobs is not None
            all_looped = sum(count for _, count in loops) == len(hidden.logits_indices)
            first = None if all_looped else self._select_draws(hidden, sampling)
            found = _joined([fetched(decoded, count, scored) for decoded, count in loops])
            sampler_output = with_loop(batch, first, *_tokens_and_scores(found, sampling))
        self._in_doubt = False
        return sampler_output

    def _select_draws(self, hidden: Hidden, sampling: SamplingMetadata) -> SamplerOutput:
        errors = dict(hidden.errors)
        _, sampler = self._programs[self.arguments.groups]
        parts, at = [], 0
        for turn, count in hidden.turns:
            # Each turn is fetched before the next begins, so that only one turn's logits exist at a time.
            if at or (found := hidden.begun) is None:
                found = sampler.sample(self.arguments.top, turn, sampling, range(at, at + count), errors)
            parts.append(jax.tree.map(lambda array, count=count: np.asarray(array)[:count], found))
            at += count
        found = _joined(parts)
        (tokens, finite, scores), notes = _tokens_and_scores(found, sampling), found[2:]
        finite[list(hidden.errors)] = False
        return SamplerOutput(
            hidden.logits_indices, tokens, finite, scores, errors, None, hidden.captured, *notes
        )

    @on_own_mesh
    def warmup(self) -> None:
        self._load_adapters(self.idle_batch)
        passes = [(batch, size) for batch in self._warmup_batches() for size in self.token_sizes]
        looped = self.looper().row_counts(self._max_rows) if self.max_steps > 1 else []
        with progress("Compiling", len(passes) + len(self.sampler.sizes) + len(looped), "shape") as bar:
            for batch, size in passes:
                turn, *_ = jax.block_until_ready(
                    self._run_pass(batch, range(0), size, (), self._interventions(batch))
                ).chunks
                bar.update()
            for size in self.sampler.sizes:
                for sampling in every_kind_of_selection(size, self.model.vocab_size):
                    self.sample(Hidden([(turn, size)], np.zeros(size, np.int32)), sampling)
                bar.update()
            for count in looped:
                jax.block_until_ready(self._launch_loops(idle_loop(self.idle_batch, count), [(turn, 1)], ()))
                bar.update()
        for part in (self.adapters, self.encoder):
            if part:
                part.warmup()

    def _warmup_batches(self) -> list[Batch]:
        """Return idle batches that run the programs of steering, of given embeddings and of a plain step."""
        idle, width = self.idle_batch, self.model.hidden_size
        steering = ActivationEdit(
            range(1), site_name(0, RESID_POST), TracedFunction.steering(np.zeros(width))
        )
        features = {b"": np.zeros((1, 0, width), np.float32)}
        return [
            replace(idle, interventions=Interventions(edits=(steering,))),
            replace(idle, inserts=(Insert(range(0), b"", 0),), features=features),
            idle,
        ]

    def forward_program(self, size: int) -> Program:
        """Describe the plain pass of `size` tokens as one program. The weights may be shapes alone."""
        inputs = described(self.model_pass.pack(self.idle_batch, range(0), size, ()), self._compiler.mesh)
        arguments = self.arguments.weights, self.pools.types(), inputs
        return Program(f"forward[{size}]", self.model_pass.one_program(self._kept_sites), arguments)

    def close(self) -> None:
        """The weights are let go, not deleted, since the user may hold them too."""
        self.release_pool()
        self._runner.clear()
        self.kept_hidden = []
        self.adapters = self.encoder = None
        vars(self).pop("arguments", None)


def _tokens_and_scores(
    found: SampledTokens, sampling: SamplingMetadata
) -> tuple[np.ndarray, np.ndarray, Scores | None]:
    """And between them, whether each draw's logits were finite."""
    tokens, scores = np.asarray(found.tokens, np.int32), None
    if found.scores is not None:
        (ids, logprobs, ranks), columns = map(np.asarray, found.scores), 1 + (sampling.num_logprobs or 0)
        scores = Scores(ids[..., :columns].astype(np.int32), logprobs[..., :columns], ranks.astype(np.int32))
    return np.maximum(tokens, NO_TOKEN), tokens != NOT_FINITE, scores


def _joined(parts: Sequence[Any]) -> Any:
    """Trees of NumPy arrays, as one."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def _idle_batch(num_groups: int) -> Batch:
    """No rows: it is all padding, and so writes nothing."""
    nothing = np.zeros(0, np.int32)
    return Batch(nothing, (Ragged.of([], [], np.zeros((0, 1), np.int32), 1),) * num_groups, nothing)


def every_kind_of_selection(size: int, vocab_size: int) -> Iterator[SamplingMetadata]:
    ints, ones = np.zeros(size, np.int32), np.ones(size, np.float32)
    greedy = SamplingMetadata(
        0 * ones, ones, 0 * ones, ints, np.zeros((size, 2), np.int32), ints, ints, num_logprobs=0
    )
    masks = Masks(ints[:1], np.ones((1, -(-vocab_size // 32)), np.uint32))
    yield replace(greedy, masks=masks, bias=LogitAdjustments(ints[:1], ints[:1], ones[:1], ones[:1]))
    yield replace(greedy, temperature=ones, processing=(Processing(0, (), ()),))
