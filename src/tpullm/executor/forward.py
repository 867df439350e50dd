"""Runs `Decoder.__call__` over paged KV: as one program, or with a program for each layer.

A plain pass is one program. A pass with interventions or image features calls a layer at a time, and its
edits run between the calls. So no program of the model depends on what a batch's requests ask for.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Wrapped
from jaxtyping import Array, Float, Int

from tpullm.batch.sites import RESID_POST, site_name
from tpullm.executor.device_inputs import DeviceInputs, InputPacker, Piece
from tpullm.executor.paged import LayerCache, Pools
from tpullm.executor.programs import WHOLE, Compiler, Packed, types_of
from tpullm.executor.stages import FlatWeights, LayerArguments, LayerDeltas, LayerOutput, LiveRows, Stages
from tpullm.layers.context import KeysValues, SharedKV, SiteHooks
from tpullm.layers.decoder import (
    Decoder,
    EncoderFeatures,
    Ends,
    ForwardContext,
    Layer,
    LayerExtras,
    Residual,
    Result,
    Tokens,
)
from tpullm.layers.rope import Rotation
from tpullm.layers.sites import sites_inside

Caches = list[LayerCache]


class LogitsChunk(NamedTuple):
    """The final hidden states of as many tokens as the LM head takes at once."""

    hidden: Float[Array, "logits_chunk hidden"]
    adapter_slots: Int[Array, "logits_chunk"] | None
    num_rows: Int[Array, ""]
    """The rows from this one on are padding."""


class ForwardOutput(NamedTuple):
    chunks: Sequence[LogitsChunk]
    caches: Caches
    captured: Mapping[str, Array]


class Forward:
    """A model's forward programs, which are keyed by the padded number of tokens and donate the caches."""

    def __init__(
        self, model: Decoder, deltas: LayerDeltas, pools: Pools, compiler: Compiler, logits_chunk: int
    ) -> None:
        # Every pass is given its weights, so that new ones compile nothing and old ones are freed.
        self.model, deltas = types_of((model, deltas))
        self.pools, self.logits_chunk = pools, logits_chunk
        self.packer = InputPacker(self.model, pools, deltas[0] is not None, logits_chunk)
        self.pack = self.packer.pack
        self.stages = Stages(self.model, deltas, pools, compiler, logits_chunk)
        self.site_shapes = [
            {
                kind: site.view.shape
                for kind, site in sites_inside(layer, model.hidden_size).items()
                if site.path
            }
            for layer in self.model.layers
        ]
        self._compiler, self._whole = compiler, NamedSharding(compiler.mesh, WHOLE)
        self.program, self.one_program = cache(compiler.jit), cache(self._one_program)
        self.until, self.blank_patch = cache(_until), cache(self._blank_patch)

    def __call__(
        self, weights: FlatWeights, caches: Caches, piece: Piece, slots: Sequence[int], hooks: SiteHooks
    ) -> ForwardOutput:
        """Run one pass. `slots` are those of the batch's adapters."""
        packed, features = self.pack(*piece, slots), self.packer.features(*piece)
        is_plain = not (features or piece.batch.interventions)
        if is_plain and piece.size <= self._compiler.backend.tuning.max_one_program_tokens:
            return self.one_program(tuple(hooks.captures))(weights, caches, packed)
        inputs, rotations = self.program(self._unpack)(packed)
        ctx = PagedForward(self, weights, list(caches), inputs, rotations, hooks, is_traced=False)
        return ctx.run(features)

    def traced(
        self, weights: FlatWeights, caches: Caches, inputs: DeviceInputs, captures: Sequence[str] = ()
    ) -> ForwardOutput:
        """Run a pass as part of the program that is being traced. It can capture between layers."""
        hooks = SiteHooks(captures=captures)
        return PagedForward(self, weights, list(caches), inputs, self._rotations(inputs), hooks).run()

    def chunks(self, hidden: Float[Array, "logits_rows hidden"], inputs: DeviceInputs) -> list[LogitsChunk]:
        chunks, width, slots = [], self.logits_chunk, inputs.adapter_slots
        for start in range(0, len(hidden), width):
            rows, num_rows = slice(start, start + width), jnp.clip(inputs.num_logits_rows - start, 0, width)
            chunk_slots = None if slots is None else slots[inputs.logits_indices[rows]]
            chunks.append(LogitsChunk(hidden[rows], chunk_slots, num_rows))
        return chunks

    def _one_program(self, captures: Sequence[str]) -> Wrapped:
        def forward(weights: FlatWeights, caches: Caches, packed: Packed[DeviceInputs]) -> ForwardOutput:
            return self.traced(weights, caches, packed.unpack(), captures)

        return self._compiler.jit(forward, donate=(1,))

    def _unpack(self, packed: Packed[DeviceInputs]) -> tuple[DeviceInputs, list[Rotation]]:
        inputs = packed.unpack()
        return jax.lax.with_sharding_constraint((inputs, self._rotations(inputs)), self._whole)

    def _rotations(self, inputs: DeviceInputs) -> list[Rotation]:
        positions = inputs.positions if inputs.rope_positions is None else inputs.rope_positions
        return [rope(jnp.asarray(positions)) for rope in self.stages.ropes]

    def _blank_patch(self, shape: tuple[int, ...]) -> Array:
        values = np.full(shape, np.nan, np.float32)
        return jax.make_array_from_callback(shape, self._whole, values.__getitem__)


@dataclass
class PagedForward(ForwardContext):
    """One pass. It traces each stage inline, or calls it as a program of its own."""

    forward: Forward
    weights: FlatWeights
    caches: Caches
    inputs: DeviceInputs
    rotations: Sequence[Rotation]
    hooks: SiteHooks
    is_traced: bool = True
    shared_kv: dict[int, KeysValues | None] = field(default_factory=dict)
    """The latest keys and values of each kind of layer, by the index of its metadata."""

    def run(self, features: EncoderFeatures | None = None) -> ForwardOutput:
        tokens = Tokens(self.inputs.token_ids, self.inputs.positions, self.inputs.logits_indices, features)
        chunks = self._program(self.forward.chunks)(self.forward.model(tokens, self), self.inputs)
        return ForwardOutput(chunks, self.caches, self.hooks.captured)

    def run_ends(self, method: Callable[..., Result], ends: Ends, *inputs: object) -> Result:
        rows = LiveRows(self.inputs.adapter_slots, self.inputs.num_tokens)
        return self._program(self.forward.stages.ends(method))(self.weights.ends, rows, inputs)

    def run_layer(self, index: int, layer: Layer, x: Residual, extras: LayerExtras) -> Residual:
        """To edit a site inside a layer, run the layer as far as the site, and then whole with a patch there.

        That is harmless, since a layer never reads the part of its cache that it replaces.
        """
        forward, hooks, inputs = self.forward, self.hooks, self.inputs
        stage, key = forward.stages.layers[index], forward.packer.metadata_indices[index]
        _, cache_index = forward.pools.layout.places[index]
        # Skipping rows gives the last layer a program of its own, which only a long pass repays.
        if len(x) <= (1 if self.is_traced else forward.logits_chunk) or site_name(index, RESID_POST) in hooks:
            extras = extras._replace(logits_indices=None)
        shared_kv = self.shared_kv[key] if isinstance(layer.cache, SharedKV) else None
        rows, patches = LiveRows(inputs.adapter_slots, inputs.num_tokens), self._blank_patches(index, len(x))
        arguments = LayerArguments(rows, self.rotations, inputs.metadata[key], extras, patches)

        def call(stage: Callable[..., LayerOutput]) -> LayerOutput:
            program, weights = self._program(stage, donate=(1,)), self.weights.layers[index]
            with jax.named_scope(f"layers.{index}"):
                output = program(weights, self.caches[cache_index], shared_kv, x, arguments)
            self.caches[cache_index] = output.cache
            return output

        for kind in patches:  # in the order that they are computed
            if edit := hooks.edits.get(site_name(index, kind)):
                patches[kind] = edit(call(forward.until(stage, kind)).captured[kind])
        x, _, self.shared_kv[key], captured = call(stage)
        for kind, value in captured.items():
            hooks.capture(site_name(index, kind), value)
        return x

    def _blank_patches(self, index: int, num_tokens: int) -> dict[str, Array]:
        """If any site inside a layer is wanted, all get a patch, so that one program serves any choice."""
        shapes = self.forward.site_shapes[index]
        if not any(site_name(index, kind) in self.hooks for kind in shapes):
            return {}
        return {kind: self.forward.blank_patch((num_tokens, *shape)) for kind, shape in shapes.items()}

    def _program(self, function: Callable[..., Result], donate: Sequence[int] = ()) -> Callable[..., Result]:
        return function if self.is_traced else self.forward.program(function, donate)


def _until(stage: Callable[..., LayerOutput], kind: str) -> Callable[..., LayerOutput]:
    """Keep only the cache and one site's value, so that XLA leaves out the rest of the layer."""

    def until(*arguments: object) -> LayerOutput:
        output = stage(*arguments)
        return LayerOutput._make([None, output.cache, None, {kind: output.captured[kind]}])

    return until
