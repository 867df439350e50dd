"""A model's forward pass over a ragged batch and paged KV."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32

from tpullm.batch.inputs import NO_ADAPTER, Batch
from tpullm.batch.ragged import padded
from tpullm.executor.paged import LayerCache, Metadata, PagedContext, Pools
from tpullm.executor.probe import Probe, ProbedContext, Tapped
from tpullm.executor.programs import WHOLE, Compiler, Flat, Packed
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import Context, KeysValues, OwnEmbedding, SharedKV
from tpullm.layers.decoder import Decoder, Ends, Layer, Residual
from tpullm.layers.lora import Deltas, adapted, parts_of
from tpullm.layers.rope import Rotation
from tpullm.layers.sharding import BY_HEAD

Leaves = Sequence[Array]
FlatWeights = tuple[Leaves, Sequence[Leaves]]
"""The ends', and each layer's."""
LayerDeltas = Sequence[Deltas | None]
"""Each layer's, and then the ends'."""
Slots = Int[Array, "tokens"] | None
"""Each token's adapter, in an engine that has any."""


class DrawStates(NamedTuple):
    """As many draws as are turned into logits at once."""

    hidden: Float[Array, "turn hidden"]
    """Before the last feed-forward."""
    slots: Slots
    shift: Float[Array, "turn hidden"] | None
    """What is added after it. None says that `hidden` has been through that and the final norm."""


Passed = tuple[Sequence[DrawStates], list[LayerCache], Tapped | None]
"""What a pass gives: its draws, the new caches and the hidden states."""


class Shared(NamedTuple):
    """What is worked out once in a pass, for all its layers."""

    slots: Slots
    rotations: Sequence[Rotation]
    metadata: Sequence[Metadata]
    """For each view, and then for the recurrent layers."""


class LayerPrograms(NamedTuple):
    """A layer's two halves, and which of a pass's caches and metadata it is given."""

    mix: Callable
    feed: Callable
    pool: int | None
    """None for a recurrent layer."""
    cache: int
    view: int
    lends: bool
    """Later layers may share its KV."""
    borrows: bool


class Forward:
    """Its programs are keyed by the padded number of tokens, and by whether there is a probe."""

    def __init__(
        self, model: Decoder, deltas: LayerDeltas, pools: Pools, compiler: Compiler, turn_size: int
    ) -> None:
        self.pools, self._platform, self._turn_size = pools, compiler.platform, turn_size
        self._position_axes, self._has_adapters = model.position_axes, deltas[0] is not None
        declared = [layer.cache for layer in model.layers]
        lent = {kind.spec for kind in declared if isinstance(kind, SharedKV)}
        # Layers that agree on these share the arrays that a pass derives from them.
        self._views = list(
            dict.fromkeys(
                (group, kind)
                for (group, _), kind in zip(pools.layout.places, declared, strict=True)
                if group is not None and isinstance(kind, AttentionSpec)
            )
        )
        self._ropes = list(dict.fromkeys(layer.mixer.rope for layer in model.layers if layer.mixer.rope))

        ends, layers = flat_parts(model, deltas)
        self._lends = bool(lent)
        self._begin = compiler.stage("embed", self.embed, ends, [WHOLE] * 2)
        mixes = {pool: partial(self._mix, pool) for pool in (None, *range(len(pools.pagings)))}
        self.layers: list[LayerPrograms] = []
        for layer, (group, own), kind in zip(layers, pools.layout.places, declared, strict=True):
            pool, view = None, -1
            if group is not None:
                pool = pools.layout.groups[group].pool
                view = self._views.index((group, kind.spec if isinstance(kind, SharedKV) else kind))  # type: ignore[arg-type]
            held = pools.spec_of(pool)
            mix = compiler.stage(
                "mix", mixes[pool], layer, [held, *[WHOLE] * 5, BY_HEAD], (WHOLE, held, BY_HEAD)
            )
            feed = compiler.stage("feed", _feed, layer, [WHOLE] * 5)
            self.layers.append(
                LayerPrograms(mix, feed, pool, own, view, kind in lent, isinstance(kind, SharedKV))
            )
        self._stretches = cache(self._cut)
        self._program: Callable[..., Callable] = cache(compiler.jit)
        self.whole = compiler.jit(self._whole, donate=(1,))

    def pack(self, batch: Batch, piece: range, size: int, slots: Sequence[int]) -> Packed:
        """For the tokens in `piece`. `slots` are those of the batch's adapters."""
        own, whole = slice(piece.start, piece.stop), len(piece) == len(batch.token_ids)
        groups = batch.groups if whole else [ragged.piece(piece.start, piece.stop) for ragged in batch.groups]
        draws = batch.logits_indices if whole else draws_in(batch, piece)
        arrays = [padded(a, size) for a in (batch.token_ids[own], batch.positions[own], draws)]
        if self._position_axes > 1:
            given = batch.rope_positions
            arrays.append(np.tile(arrays[1], (3, 1)) if given is None else padded(given[:, own], 3, size))
        if self._has_adapters:
            indices = np.zeros(0, np.int32) if batch.adapter_indices is None else batch.adapter_indices[own]
            arrays.append(np.array([*slots, NO_ADAPTER], np.int32)[padded(indices, size, fill=NO_ADAPTER)])
        if self.pools.layout.states:
            assert whole, "a recurrent model's step is never cut into passes"
            arrays.append(self.pools.state_table(batch, size))
        for group, spec in self._views:
            arrays += self.pools.prepare(groups, group, size, spec)
        return Packed.of(arrays)

    def run(
        self, weights: FlatWeights, caches: list[LayerCache], inputs: Packed, probe: Probe | None
    ) -> Passed:
        """The caches are donated."""
        (num_tokens,), _ = inputs.layout[0]  # the token ids' shape and dtype
        most = self._platform.layers_per_program(num_tokens)
        if most > 1 and most >= len(self.layers):
            return self.whole(weights, caches, inputs, probe)
        most = 1 if probe and self._platform.probes_each_layer else most
        return self._in_stretches(self._program, most, weights, caches, inputs, probe)

    def _whole(
        self, weights: FlatWeights, caches: list[LayerCache], inputs: Packed, probe: Probe | None
    ) -> Passed:
        return self._in_stretches(lambda function, **options: function, 1, weights, caches, inputs, probe)

    def _in_stretches(
        self,
        program: Callable[..., Callable],
        most: int,
        weights: FlatWeights,
        caches: list[LayerCache],
        inputs: Packed,
        probe: Probe | None,
    ) -> Passed:
        """A stretch ends before its last feed-forward."""
        (ends, layers), caches = weights, list(caches)
        x, draws, shared, embeddings, probe, tapped = program(self._begin)(ends, inputs, probe)
        lent: dict[int, KeysValues] = {}
        for first, last, used, stretch in self._stretches(most):
            with jax.named_scope(f"layers.{first}"):
                these = slice(first, last + 1)
                inner = (probe, tapped, probe.numbers[these]) if probe and first < last else None
                x, own, lent, inner_tapped = program(_stretch, donate=(1, 2), static=(0,))(
                    stretch,
                    x,
                    [caches[i] for i in used],
                    layers[these],
                    shared,
                    embeddings[these],
                    lent,
                    inner,
                )
                tapped = inner_tapped if inner else tapped
                for index, array in zip(used, own, strict=True):
                    caches[index] = array
                if last == len(layers) - 1:
                    states = program(self._take_draws)(x, draws, shared.slots, probe)
                # The head runs the model's last feed-forward, at the draws alone. A tap needs every token.
                if last < len(layers) - 1 or probe:
                    feed = program(self.layers[last].feed, donate=(1, 4))
                    x, tapped = feed(
                        layers[last], x, shared.slots, probe, tapped, probe and probe.numbers[last]
                    )
        return states, caches, tapped

    def _cut(self, most: int) -> list[tuple[int, int, list[int], tuple[LayerPrograms, ...]]]:
        """Equal stretches of layers. Each numbers its caches from 0, so that like ones share a program."""
        length = max(n for n in range(1, most + 1) if len(self.layers) % n == 0)
        stretches = []
        for first in range(0, len(self.layers), length):
            layers = self.layers[first : first + length]
            used = list(dict.fromkeys(layer.cache for layer in layers))
            renumbered = tuple(layer._replace(cache=used.index(layer.cache)) for layer in layers)
            stretches.append((first, first + length - 1, used, renumbered))
        return stretches

    def embed(
        self,
        part: tuple[Ends, Deltas | None],
        inputs: Packed,
        probe: Probe | None,
        hooking: Callable[[Ends], Ends] = lambda ends: ends,
    ) -> tuple[Residual, Int[Array, "tokens"], Shared, Sequence[OwnEmbedding], Probe | None, Tapped | None]:
        """The probe is returned so that it crosses to the device once."""
        token_ids, positions, draws, *rest = inputs.unpack()
        rope_positions = rest.pop(0) if self._position_axes > 1 else positions
        slots = rest.pop(0) if self._has_adapters else None
        for_states = [(rest.pop(0),)] if self.pools.layout.states else []
        arrays, each = iter(rest), len(rest) // len(self._views)
        metadata = [tuple(islice(arrays, each)) for _ in self._views] + for_states
        shared = Shared(slots, [rope(rope_positions) for rope in self._ropes], metadata)
        ends = adapted(*part, slots)
        x = hooking(ends).embed(token_ids, positions)
        embeddings = ends.own_embeddings(token_ids, x)
        if probe is None:
            return x, draws, shared, embeddings, None, None
        x = jnp.where(probe.embeds[:, None] > 0, ends.positioned(probe.rows[probe.embeds], positions), x)
        return x, draws, shared, embeddings, probe, probe.nothing_tapped()

    def mixed(
        self,
        pool: int | None,
        layer: Layer,
        held: LayerCache,
        x: Residual,
        rotations: Sequence[Rotation],
        metadata: Metadata,
        embedding: OwnEmbedding | None,
        borrowed: KeysValues | None,
    ) -> tuple[Residual, LayerCache, KeysValues | None]:
        by_rope, paging = dict(zip(self._ropes, rotations, strict=True)), self.pools.pagings[pool or 0]
        ctx = PagedContext(self.pools, paging, held, metadata, by_rope, embedding, borrowed)
        x = layer.mix(x, ctx)
        return x, ctx.held, ctx.keys_values if self._lends else None

    def turns(self, draws: Int[Array, "tokens"]) -> Int[Array, "turns turn"]:
        return jnp.pad(draws, (0, -len(draws) % self._turn_size)).reshape(-1, self._turn_size)

    def _mix(
        self,
        pool: int | None,
        part: tuple[Layer, Deltas | None],
        held: LayerCache,
        x: Residual,
        slots: Slots,
        *rest: Any,
    ) -> tuple[Residual, LayerCache, KeysValues | None]:
        return self.mixed(pool, adapted(*part, slots), held, x, *rest)

    def _take_draws(
        self, x: Residual, draws: Int[Array, "tokens"], slots: Slots, probe: Probe | None
    ) -> list[DrawStates]:
        return [
            DrawStates(
                x[turn],
                None if slots is None else slots[turn],
                jnp.zeros_like(x[turn]) if probe is None else probe.added(-1, turn),
            )
            for turn in self.turns(draws)
        ]


def weights_of(model: Decoder, deltas: LayerDeltas) -> FlatWeights:
    ends, layers = flat_parts(model, deltas)
    return ends.leaves, [layer.leaves for layer in layers]


def draws_in(batch: Batch, piece: range) -> Int32[np.ndarray, "draws"]:
    """Counted from the start of the piece."""
    first, stop = batch.logits_indices.searchsorted([piece.start, piece.stop])
    return batch.logits_indices[first:stop] - piece.start


def flat_parts(model: Decoder, deltas: LayerDeltas) -> tuple[Flat, list[Flat]]:
    *layers, ends = map(Flat, zip(parts_of(model), deltas, strict=True))
    return ends, layers


def _feed(
    part: tuple[Layer, Deltas | None],
    x: Residual,
    slots: Slots,
    probe: Probe | None,
    tapped: Tapped,
    index: Int[Array, ""],
) -> tuple[Residual, Tapped | None]:
    layer = adapted(*part, slots)
    if probe is None:
        return layer.feed(x, Context()), None
    ctx = ProbedContext(probe, index, tapped)
    x = layer.feed(x, ctx)
    return x, ctx.tapped


def _stretch(
    layers: Sequence[LayerPrograms],
    x: Residual,
    caches: list[LayerCache],
    weights: Sequence[Leaves],
    shared: Shared,
    embeddings: Sequence[OwnEmbedding],
    lent: dict[int, KeysValues],
    probing: tuple[Probe, Tapped, Sequence[Int[Array, ""]]] | None,
) -> tuple[Residual, list[LayerCache], dict[int, KeysValues], Tapped | None]:
    """`lent` has, by view, the latest KV that later layers may share."""
    caches, lent, (slots, rotations, metadata) = list(caches), dict(lent), shared
    probe, tapped, numbers = probing or (None, None, ())
    for i, (mix, feed, _, own, view, lends, borrows) in enumerate(layers):
        given = (embeddings[i] if embeddings else None, lent[view] if borrows else None)
        x, caches[own], keys_values = mix(
            weights[i], caches[own], x, slots, rotations, metadata[view], *given
        )
        if lends:
            lent[view] = keys_values
        if i < len(layers) - 1:
            x, tapped = feed(weights[i], x, slots, probe, tapped, probe and numbers[i])
    return x, caches, lent, tapped
