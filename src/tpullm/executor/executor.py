"""The executor that runs a model with JAX."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.profiler import annotate_function
from jaxtyping import Array, Int, Shaped

from tpullm.base.progress import progress
from tpullm.batch.compression import Entries, Slots
from tpullm.batch.inputs import Batch, Insert, Ragged
from tpullm.batch.interventions import RESID_POST, ActivationEdit, Interventions, TracedFunction, site_name
from tpullm.batch.media import Features, Pixels
from tpullm.batch.sampling import SamplerOutput, SamplingMetadata
from tpullm.config import EngineConfig
from tpullm.errors import TpullmError
from tpullm.executor.adapters import DEFAULT_LORA_GROUPS, AdapterSlots, LoraGroups
from tpullm.executor.addresses import SplitModel
from tpullm.executor.device_inputs import Piece, pieces_of
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.encoder import Encoder
from tpullm.executor.forward import FlatWeights, Forward, HiddenChunk, LayerDeltas
from tpullm.executor.functions import FunctionTracer
from tpullm.executor.interventions import FunctionRunner, StepInterventions
from tpullm.executor.kv_entries import PoolEntries, compression_obstacle, layers_with_kv
from tpullm.executor.loop import DecodeLoop, PendingLoop
from tpullm.executor.paged import PoolKeeper, Pools
from tpullm.executor.programs import Compiler, Packed, Program, described
from tpullm.executor.sampler import PendingTokens, Sampler
from tpullm.kernels.backend import sizes_up_to
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.layers.lora import parts_of

_OVERFLOW = (
    "the model's logits held NaN or an infinity, as they do when an activation is too large for float16; "
    "use dtype='float32', or dtype='bfloat16' on a device that has it"
)


class PendingStep(NamedTuple):
    """A step that has been launched."""

    tokens: PendingTokens | PendingLoop
    captured: Mapping[str, Shaped[np.ndarray, "tokens ..."]]
    corrupt: Mapping[int, str]
    """The logits rows that follow a failed edit or a value that is not finite, each with a message."""


class _Programs(NamedTuple):
    """The programs for one set of sites that have adapters."""

    forward: Forward
    sampler: Sampler
    loop: DecodeLoop


class Arguments(NamedTuple):
    """A model and its adapters, and the same flattened for the programs. They change together."""

    model: Decoder
    split: SplitModel
    deltas: LayerDeltas
    lora_groups: LoraGroups
    weights: FlatWeights

    @classmethod
    def of(
        cls, model: Decoder, split: SplitModel, deltas: LayerDeltas, lora_groups: LoraGroups
    ) -> "Arguments":
        return cls(model, split, deltas, lora_groups, FlatWeights.of(split, deltas))


class JaxExecutor(PoolKeeper):
    def __init__(self, model: Decoder, pools: Pools, num_valid_ids: int, config: EngineConfig) -> None:
        super().__init__(pools)
        limits, tuning, compiler = pools.limits, pools.backend.tuning, Compiler(pools.mesh, pools.backend)
        longest = min(limits.max_num_batched_tokens, tuning.longest_pass)
        self.token_sizes = sizes_up_to(tuning.token_sizes, longest)
        logits_sizes = sizes_up_to(tuning.logits_sizes, min(longest, tuning.logits_sizes[-1]))
        self.max_steps = config.num_scheduler_steps
        self._is_float16 = model.ends.embedding.rows.dtype == np.float16
        self._runner, self._compiler = FunctionRunner(compiler), compiler

        self.adapters: AdapterSlots | None = None
        self.encoder: Encoder | None = None
        if limits.max_loras:
            self.adapters = AdapterSlots(model, compiler, limits.max_loras, config.max_lora_rank)
        if isinstance(model, VisionDecoder):
            self.encoder = Encoder(model, compiler, limits.encoder_budget)
        deltas: LayerDeltas = self.adapters.deltas() if self.adapters else [None] * len(parts_of(model))
        self.arguments = Arguments.of(model, SplitModel.of(model, compiler), deltas, DEFAULT_LORA_GROUPS)

        self.sampler = Sampler(model, deltas[-1], compiler, logits_sizes, num_valid_ids, config, self._runner)
        self._programs = {DEFAULT_LORA_GROUPS: self._new_programs(deltas, self.sampler)}
        self.forward, _, self.loop = self._programs[DEFAULT_LORA_GROUPS]
        self.site_tracer = FunctionTracer(self.forward.model, limits.max_model_len)
        nothing, no_rows = np.zeros(0, np.int32), Ragged.of([], [], np.zeros((0, 1), np.int32), 1)
        self.idle_batch = Batch(nothing, (no_rows,) * len(limits.groups), nothing)
        """It has no rows, so its passes are all padding and write nothing."""
        self._entries = PoolEntries(pools)
        self._kept_sites: tuple[str, ...] = ()
        self.kept_hidden: list[tuple[range, list[Array]]] = []
        """For each pass of the last step: its tokens, and the outputs of the layers kept on the device."""

    @property
    def model(self) -> Decoder:
        return self.arguments.model

    def set_model(self, model: Decoder) -> None:
        """Run other weights of the same shapes."""
        split = SplitModel.of(model, self._compiler)
        self.arguments = Arguments.of(model, split, self.arguments.deltas, self.arguments.lora_groups)
        if self.encoder and isinstance(model, VisionDecoder):
            self.encoder.set_model(model)

    @annotate_function
    @on_own_mesh
    def encode(self, pixels: Pixels) -> Features:
        assert self.encoder
        return self.encoder.encode(pixels)

    @annotate_function
    @on_own_mesh
    def launch(self, batch: Batch, sampling: SamplingMetadata) -> PendingStep:
        self._runner.begin_step()
        self.kept_hidden = []
        adapter_slots = self._load_adapters(batch)
        interventions = self._interventions(batch)
        chunks: list[tuple[HiddenChunk, int]] = []
        for piece in pieces_of(batch, self.token_sizes):
            lengths = piece.chunk_lengths(self.sampler.sizes[-1])
            chunks += zip(self._run_pass(piece, adapter_slots, interventions), lengths, strict=False)
        _, sampler, loop = self._programs[self.arguments.lora_groups]
        weights = self.arguments.weights
        first = PendingTokens(sampler, weights.ends, chunks, batch, sampling)
        tokens: PendingTokens | PendingLoop = first
        if batch.loop:
            tokens, self._caches = loop.launch(weights, self._caches, first, adapter_slots)
        else:
            first.queue_first_chunk()
        return PendingStep(tokens, *interventions.results())

    @annotate_function
    @on_own_mesh
    def collect(self, pending: PendingStep) -> SamplerOutput:
        output = pending.tokens.collect(pending.corrupt)
        self._in_doubt = False
        if self._is_float16 and not output.finite.all():
            overflows = dict.fromkeys(np.flatnonzero(~output.finite).tolist(), _OVERFLOW)
            output = replace(output, errors={**overflows, **output.errors})
        return replace(output, captured=pending.captured) if pending.captured else output

    @cached_property
    def kv_layers(self) -> Sequence[int]:
        return layers_with_kv(self.model)

    @cached_property
    def kv_obstacle(self) -> str | None:
        return compression_obstacle(self.model, self.pools)

    @on_own_mesh
    def read_kv(self, layer: int, slots: Slots) -> tuple[Entries, Entries]:
        return self._entries.read(self._caches, self.model, layer, slots)

    @on_own_mesh
    def move_kv(
        self, layer: int, sources: Int[np.ndarray, "kv_heads kept"], targets: Int[np.ndarray, "kept"]
    ) -> None:
        self._in_doubt = True
        self._entries.move(self._caches, layer, sources, targets)

    def keep_on_device(self, layers: Sequence[int]) -> None:
        """Have every step leave these layers' outputs in `kept_hidden`, for a draft head."""
        self._kept_sites = tuple(site_name(layer, RESID_POST) for layer in layers)

    def _load_adapters(self, batch: Batch) -> Sequence[int]:
        """Return the slots of a batch's adapters. Any on the experts or the ends need other programs."""
        if not self.adapters:
            return ()
        adapter_slots = self.adapters.load(batch.adapters)
        lora_groups = self.adapters.lora_groups_in(adapter_slots)
        deltas, model = self.adapters.deltas(lora_groups), self.model
        if lora_groups not in self._programs:
            sampler = self.sampler.with_adapters(model.ends, deltas[-1])
            self._programs[lora_groups] = self._new_programs(deltas, sampler)
        if deltas is not self.arguments.deltas:
            self.arguments = Arguments.of(model, self.arguments.split, deltas, lora_groups)
        return adapter_slots

    def _new_programs(self, deltas: LayerDeltas, sampler: Sampler) -> _Programs:
        forward = Forward(
            self.model, self.arguments.split, deltas, self.pools, self._compiler, sampler.sizes[-1]
        )
        return _Programs(forward, sampler, DecodeLoop(forward, sampler, self.token_sizes, self.max_steps))

    def _interventions(self, batch: Batch) -> StepInterventions:
        return StepInterventions(batch, len(self.model.layers), self._runner, self._kept_sites)

    def _run_pass(
        self, piece: Piece, adapter_slots: Sequence[int], interventions: StepInterventions
    ) -> Sequence[HiddenChunk]:
        forward = self._programs[self.arguments.lora_groups].forward
        weights, hooks = self.arguments.weights, interventions.hooks(piece)
        self._in_doubt = True
        try:
            chunks, self._caches, captured = forward(weights, self._caches, piece, adapter_slots, hooks)
        except (RuntimeError, ValueError) as error:
            if any(array.is_deleted() for array in jax.tree.leaves(self.model)):
                raise TpullmError(
                    "the engine's weights have been deleted, as they are when engine.params is donated to a "
                    "jitted function; give it new ones with update_weights"
                ) from error
            raise
        self.kept_hidden.append((piece.tokens, interventions.fetch(piece, captured)))
        return chunks

    @on_own_mesh
    def warmup(self) -> None:
        self._load_adapters(self.idle_batch)
        pieces = [Piece.whole(batch, size) for batch in self._warmup_batches() for size in self.token_sizes]
        looped = self.loop.row_counts(self.pools.limits.max_rows) if self.max_steps > 1 else []
        weights = self.arguments.weights
        with progress("Compiling", len(pieces) + len(self.sampler.sizes) + len(looped), "shape") as bar:
            for piece in pieces:
                chunk, *_ = jax.block_until_ready(self._run_pass(piece, (), self._interventions(piece.batch)))
                self.kept_hidden = []
                bar.update()
            for size in self.sampler.sizes:
                self.sampler.warmup(weights.ends, chunk, size)
                bar.update()
            for count in looped:
                self._caches = self.loop.warmup(weights, self._caches, self.idle_batch, chunk, count)
                bar.update()
        self.warmup_copies()
        self._compiler.warmup_tables()
        for part in (self.adapters, self.encoder):
            if part:
                part.warmup()

    def _warmup_batches(self) -> list[Batch]:
        """Return idle batches that run the programs of steering, of given embeddings and of a plain step."""
        idle, width = self.idle_batch, self.model.hidden_size
        steering = TracedFunction.steering(np.zeros(width))
        steered = Interventions(edits=(ActivationEdit(range(1), site_name(0, RESID_POST), steering),))
        inserts, features = (Insert(range(0), b"", 0),), {b"": np.zeros((1, 0, width), np.float32)}
        return [replace(idle, interventions=steered), replace(idle, inserts=inserts, features=features), idle]

    def forward_program(self, size: int) -> Program:
        """Describe the plain pass of `size` tokens as one program. The weights may be shapes alone."""
        inputs = Packed.of(self.forward.packer.inputs(Piece.whole(self.idle_batch, size)))
        arguments = self.arguments.weights, self.pools.types(), described(inputs, self.pools.mesh)
        return Program(f"forward[{size}]", self.forward.one_program(self._kept_sites), arguments)

    def close(self) -> None:
        """Let the weights go. They are not deleted, since the user may hold them too."""
        self.release_pool()
        self._runner.clear()
        self.kept_hidden = []
        self.adapters = self.encoder = None
        vars(self).pop("arguments", None)
