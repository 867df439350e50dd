"""Turns a batch into the padded arrays that a forward pass takes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

from tpullm.batch.inputs import NO_ADAPTER, Batch, padded, round_up
from tpullm.batch.sampling import ArrayT
from tpullm.executor.paged import Pools
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import SharedKV
from tpullm.layers.decoder import Decoder, EncoderFeatures, Layer, VisionDecoder
from tpullm.layers.rope import MRope, Positional, Rotation


class DeviceInputs(NamedTuple, Generic[ArrayT]):
    """The integers of one pass. They are NumPy's on the host, and cross to the device as a `Packed`."""

    token_ids: Int32[ArrayT, "tokens"]
    positions: Int32[ArrayT, "tokens"]
    rope_positions: Int32[ArrayT, "3 tokens"] | None
    """Only a model with M-RoPE has them."""
    adapter_slots: Int32[ArrayT, "tokens"] | None
    """Only an engine with adapters has them."""
    logits_indices: Int32[ArrayT, "logits_rows"]
    num_tokens: Int32[ArrayT, ""]
    num_logits_rows: Int32[ArrayT, ""]
    metadata: Sequence[tuple[ArrayT, ...]]
    """A layer takes the item that `InputPacker.metadata_indices` names."""

    def rotation(self, rope: Positional) -> Rotation:
        return rope(jnp.asarray(self.positions if self.rope_positions is None else self.rope_positions))


class Piece(NamedTuple):
    """The tokens of a batch that one pass runs, which is usually all of them, and their padded size."""

    batch: Batch
    tokens: range
    padded_size: int

    @classmethod
    def whole(cls, batch: Batch, size: int) -> "Piece":
        return cls(batch, range(len(batch.token_ids)), size)

    @property
    def is_whole(self) -> bool:
        return len(self.tokens) == len(self.batch.token_ids)

    @property
    def logits_indices(self) -> Int32[np.ndarray, "logits_rows"]:
        """The batch's indices that lie in this piece, counted from its start."""
        if self.is_whole:
            return self.batch.logits_indices
        first, stop = self.batch.logits_indices.searchsorted([self.tokens.start, self.tokens.stop])
        return self.batch.logits_indices[first:stop] - self.tokens.start

    def chunk_lengths(self, logits_chunk_size: int) -> list[int]:
        """Count the logits rows in each chunk that has any."""
        count = len(self.logits_indices)
        return [min(logits_chunk_size, count - row) for row in range(0, count, logits_chunk_size)]


def pieces_of(batch: Batch, sizes: Sequence[int]) -> Iterator[Piece]:
    for start in range(0, len(batch.token_ids), sizes[-1]):
        tokens = range(start, min(start + sizes[-1], len(batch.token_ids)))
        yield Piece(batch, tokens, next(size for size in sizes if size >= len(tokens)))


class InputPacker:
    """Lays out the pieces of batches for the layers of one model, or of one draft head."""

    def __init__(
        self, layers: Iterable[Layer], pools: Pools, has_adapters: bool, logits_chunk_size: int
    ) -> None:
        self._pools, self._has_adapters, self._logits_chunk_size = pools, has_adapters, logits_chunk_size
        self._has_mrope = any(isinstance(layer.mixer.rope, MRope) for layer in layers)
        keys = [
            (group, layer.cache_spec.spec if isinstance(layer.cache_spec, SharedKV) else layer.cache_spec)
            for layer, (group, _) in zip(layers, pools.layout.places, strict=True)
        ]
        self._attention_keys = [
            (group, spec)
            for group, spec in dict.fromkeys(keys)
            if group is not None and isinstance(spec, AttentionSpec)
        ]
        indices: dict[object, int] = {key: index for index, key in enumerate(self._attention_keys)}
        self.metadata_indices = [indices.get(key, -1) for key in keys]
        """Layers with one cache group and spec share their metadata. The recurrent layers' comes last."""

    def inputs(self, piece: Piece, adapter_slots: Sequence[int] = ()) -> DeviceInputs[np.ndarray]:
        """Pad a piece. `adapter_slots` has the slot of each of the batch's adapters."""
        batch, span, size = piece
        tokens = slice(span.start, span.stop)
        positions = padded(batch.positions[tokens], size)
        rope_positions = token_slots = None
        if batch.rope_positions is not None and self._has_mrope:
            rope_positions = padded(batch.rope_positions[:, tokens], 3, size)
        elif self._has_mrope:
            rope_positions = np.tile(positions, (3, 1))
        if self._has_adapters:
            indices = positions[:0] if batch.adapter_indices is None else batch.adapter_indices[tokens]
            slots = np.array([*adapter_slots, NO_ADAPTER], np.int32)
            token_slots = slots[padded(indices, size, fill=NO_ADAPTER)]

        logits_indices = piece.logits_indices
        if depths := batch.interventions.depths:
            # A row that only captures may have no KV in the later layers, so its logits row is padding.
            rows = batch.groups[0].query_starts.searchsorted(logits_indices + span.start, side="right") - 1
            logits_indices = np.where(np.array(depths)[rows] > 0, np.int32(size), logits_indices)

        groups = batch.groups
        if not piece.is_whole:
            groups = tuple(ragged.piece(span.start, span.stop) for ragged in groups)
        metadata = [self._pools.prepare(groups, group, size, spec) for group, spec in self._attention_keys]
        if self._pools.layout.states:
            assert piece.is_whole, "a recurrent model's step is never cut into passes"
            metadata.append((self._pools.state_table(batch, size),))

        return DeviceInputs(
            token_ids=padded(batch.token_ids[tokens], size),
            positions=positions,
            rope_positions=rope_positions,
            adapter_slots=token_slots,
            logits_indices=padded(logits_indices, round_up(size, self._logits_chunk_size), fill=size),
            num_tokens=np.array(len(span), np.int32),
            num_logits_rows=np.array(len(logits_indices), np.int32),
            metadata=metadata,
        )


def encoder_features(piece: Piece, model: Decoder) -> EncoderFeatures:
    batch, span, size = piece
    num_levels = model.tower.num_levels if isinstance(model, VisionDecoder) else 1
    levels, mask = np.zeros((num_levels, size, model.hidden_size), np.float32), np.zeros(size, bool)
    for insert in batch.inserts:
        features, tokens = batch.features_of(insert), overlap(insert.tokens, span)
        levels[: len(features), tokens] = features[:, overlap(span, insert.tokens)]
        mask[tokens] = True
    return EncoderFeatures(mask, levels[0], list(levels[1:]))


def overlap(tokens: range, within: range) -> slice:
    """Return the tokens that the two share, counted from the start of `within`."""
    start, stop = (min(max(token - within.start, 0), len(within)) for token in (tokens.start, tokens.stop))
    return slice(start, stop)
