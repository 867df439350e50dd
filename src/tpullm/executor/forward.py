"""Runs `Decoder.__call__` over paged KV: as one program, or with a program for each layer.

A plain pass is one program. A pass with interventions or image features calls a layer at a time, and its
edits run between the calls. So no program of the model depends on what a batch's requests ask for.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from tpullm.batch.sites import RESID_POST, site_name
from tpullm.executor.device_inputs import DeviceInputs, EncoderFeatures, InputPacker
from tpullm.executor.paged import LayerCache, Pools
from tpullm.executor.programs import WHOLE, Compiler, Packed, types_of
from tpullm.executor.stages import (
    FlatWeights,
    LayerArguments,
    LayerDeltas,
    LayerOutput,
    LayerStage,
    LiveRows,
    Stages,
)
from tpullm.layers.context import KeysValues, OwnEmbedding, SharedKV, SiteHooks
from tpullm.layers.decoder import (
    Decoder,
    Ends,
    ForwardContext,
    Layer,
    LogitsIndices,
    Residual,
    Result,
    Tokens,
)
from tpullm.layers.rope import Rotation
from tpullm.layers.sites import sites_inside


class LogitsChunk(NamedTuple):
    """The final hidden states of as many tokens as the LM head takes at once."""

    hidden: Float[Array, "logits_chunk hidden"]
    adapter_slots: Int[Array, "logits_chunk"] | None
    num_rows: Int[Array, ""]
    """The rows from this one on are padding."""


class ForwardOutput(NamedTuple):
    chunks: Sequence[LogitsChunk]
    caches: list[LayerCache]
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
        self.one_program = cache(
            lambda captures: compiler.jit(partial(self._one_program, captures), donate=(1,))
        )
        self.program = cache(compiler.jit)
        self.peek = cache(lambda stage, kind: compiler.jit(partial(_peek, stage, kind), donate=(1,)))
        self.site_shapes = cache(self._site_shapes)
        self.blank_patch = cache(self._blank_patch)
        self._whole = NamedSharding(compiler.mesh, WHOLE)

    def traced(
        self,
        weights: FlatWeights,
        caches: list[LayerCache],
        inputs: DeviceInputs,
        captures: Sequence[str] = (),
    ) -> ForwardOutput:
        """Run a pass as part of the program that is being traced. It can capture between layers."""
        ctx = TracedForward(
            self, weights, list(caches), inputs, self.stages.rotations(inputs), SiteHooks({}, captures)
        )
        hidden = self.model(Tokens(inputs.token_ids, inputs.positions, inputs.logits_indices), ctx)
        return ForwardOutput(self._chunks(hidden, inputs), ctx.caches, ctx.hooks.captured)

    def layerwise(
        self,
        weights: FlatWeights,
        caches: list[LayerCache],
        packed: Packed[DeviceInputs],
        features: EncoderFeatures,
        hooks: SiteHooks,
        depth: int | None = None,
    ) -> ForwardOutput:
        """Run a pass with a program for each layer, as far as `depth`."""
        inputs, rotations = self.program(self._unpack)(packed)
        ctx = LayerwiseForward(self, weights, list(caches), inputs, rotations, hooks, depth)
        hidden = self.model(Tokens(inputs.token_ids, inputs.positions, inputs.logits_indices, *features), ctx)
        return ForwardOutput(self.program(self._chunks)(hidden, inputs), ctx.caches, hooks.captured)

    def _one_program(
        self,
        captures: Sequence[str],
        weights: FlatWeights,
        caches: list[LayerCache],
        packed: Packed[DeviceInputs],
    ) -> ForwardOutput:
        return self.traced(weights, caches, packed.unpack(), captures)

    def _unpack(self, packed: Packed[DeviceInputs]) -> tuple[DeviceInputs, list[Rotation]]:
        inputs = packed.unpack()
        return jax.lax.with_sharding_constraint((inputs, self.stages.rotations(inputs)), self._whole)

    def _chunks(self, hidden: Float[Array, "logits_rows hidden"], inputs: DeviceInputs) -> list[LogitsChunk]:
        chunks, width = [], self.logits_chunk
        for start in range(0, len(hidden), width):
            rows = slice(start, start + width)
            slots = (
                None if inputs.adapter_slots is None else inputs.adapter_slots[inputs.logits_indices[rows]]
            )
            chunks.append(LogitsChunk(hidden[rows], slots, (inputs.num_logits_rows - start).clip(0, width)))
        return chunks

    def _site_shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        sites = sites_inside(self.model.layers[index], self.model.hidden_size)
        return {kind: site.view.shape for kind, site in sites.items() if site.path}

    def _blank_patch(self, shape: tuple[int, ...]) -> Array:
        values = np.full(shape, np.nan, np.float32)
        return jax.make_array_from_callback(shape, self._whole, values.__getitem__)


@dataclass
class TracedForward(ForwardContext):
    """Traces each part inline, into the program that is being compiled."""

    forward: Forward
    weights: FlatWeights
    caches: list[LayerCache]
    inputs: DeviceInputs
    rotations: Sequence[Rotation]
    hooks: SiteHooks
    depth: int | None = None
    shared_kv: dict[int, KeysValues | None] = field(default_factory=dict)
    """The latest keys and values of each kind of layer, by its metadata's index."""

    def run_ends(self, method: Callable[..., Result], ends: Ends, *inputs: object) -> Result:
        return self.call(self.forward.stages.ends(method), self.weights.ends, self._live_rows(), inputs)

    def run_layer(
        self,
        index: int,
        layer: Layer,
        x: Residual,
        embedding: OwnEmbedding | None,
        rows: LogitsIndices | None,
    ) -> Residual:
        kind = self.forward.packer.metadata_indices[index]
        if not self.skips_rows(len(x)) or site_name(index, RESID_POST) in self.hooks:
            rows = None
        arguments = LayerArguments(
            self._live_rows(), self.rotations, self.inputs.metadata[kind], embedding, rows, {}
        )
        shared_kv = self.shared_kv[kind] if isinstance(layer.cache, SharedKV) else None
        output = self.call_layer(index, shared_kv, x, arguments)
        self.shared_kv[kind] = output.shared_kv
        return output.x

    def call(self, stage: Callable[..., Result], *arguments: object) -> Result:
        return stage(*arguments)

    def call_layer(
        self, index: int, shared_kv: KeysValues | None, x: Residual, arguments: LayerArguments
    ) -> LayerOutput:
        with jax.named_scope(f"layers.{index}"):
            return self._with_cache(self.forward.stages.layers[index], index, shared_kv, x, arguments)

    def skips_rows(self, num_tokens: int) -> bool:
        """Say whether to run the last feed-forward at the logits rows alone."""
        return num_tokens > 1

    def _with_cache(
        self,
        stage: LayerStage,
        index: int,
        shared_kv: KeysValues | None,
        x: Residual,
        arguments: LayerArguments,
    ) -> LayerOutput:
        _, cache_index = self.forward.pools.layout.places[index]
        output = stage(self.weights.layers[index], self.caches[cache_index], shared_kv, x, arguments)
        self.caches[cache_index] = output.cache
        return output

    def _live_rows(self) -> LiveRows:
        return LiveRows(self.inputs.adapter_slots, self.inputs.num_tokens)


class LayerwiseForward(TracedForward):
    """Calls each part as a program of its own, so the values between them are real arrays.

    To edit a site inside a layer, the layer first runs as far as that site, and then runs whole with the
    edited value patched in. That is harmless: a layer never reads the part of its cache that it replaces.
    """

    def call(self, stage: Callable[..., Result], *arguments: object) -> Result:
        return self.forward.program(stage)(*arguments)

    def call_layer(
        self, index: int, shared_kv: KeysValues | None, x: Residual, arguments: LayerArguments
    ) -> LayerOutput:
        forward, stage, shapes = (
            self.forward,
            self.forward.stages.layers[index],
            self.forward.site_shapes(index),
        )
        sites = {kind: site_name(index, kind) for kind in shapes}
        if any(site in self.hooks for site in sites.values()):
            # Every site gets a patch, so that one program serves any choice of them.
            patches = {kind: forward.blank_patch((len(x), *shape)) for kind, shape in shapes.items()}
            arguments = arguments._replace(patches=patches)
            for kind, site in sites.items():  # in the order that they are computed
                if site in self.hooks.edits:
                    peeked = self._with_cache(forward.peek(stage, kind), index, shared_kv, x, arguments)
                    patches[kind] = self.hooks.edits[site](peeked.captured[kind])
        output = self._with_cache(forward.program(stage, donate=(1,)), index, shared_kv, x, arguments)
        for kind, value in output.captured.items():
            self.hooks.capture(sites[kind], value)
        return output

    def skips_rows(self, num_tokens: int) -> bool:
        """The last layer then needs a program of its own, which only a long pass repays."""
        return num_tokens > self.forward.logits_chunk


def _peek(stage: LayerStage, kind: str, *arguments: Any) -> LayerOutput:
    """Keep only one site's value and the cache, so that XLA leaves out the rest of the layer."""
    output = stage(*arguments)
    return output._replace(x=None, shared_kv=None, captured={kind: output.captured[kind]})  # type: ignore[arg-type]
