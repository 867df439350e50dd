"""Turns a batch into the padded arrays that a forward pass takes."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import numpy as np
from jaxtyping import Array, Int32

from tpullm.batch.inputs import NO_ADAPTER, Batch
from tpullm.batch.ragged import padded
from tpullm.batch.sampling import ArrayT
from tpullm.executor.paged import Pools
from tpullm.executor.programs import Packed
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import SharedKV
from tpullm.layers.decoder import Decoder, EncoderFeatures, VisionDecoder

AnyArray = Array | np.ndarray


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


class Piece(NamedTuple):
    """The tokens of a batch that one pass runs, which is usually all of them, and their padded size."""

    batch: Batch
    tokens: range
    size: int

    def chunk_lengths(self, logits_chunk: int) -> list[int]:
        """Count the logits rows in each chunk that has any."""
        count = len(_logits_indices_in(self.batch, self.tokens))
        return [min(logits_chunk, count - row) for row in range(0, count, logits_chunk)]


def pieces_of(batch: Batch, sizes: Sequence[int]) -> Iterator[Piece]:
    for start in range(0, len(batch.token_ids), sizes[-1]):
        tokens = range(start, min(start + sizes[-1], len(batch.token_ids)))
        yield Piece(batch, tokens, next(size for size in sizes if size >= len(tokens)))


class InputPacker:
    """Lays out the pieces of batches for one model."""

    def __init__(self, model: Decoder, pools: Pools, has_adapters: bool, logits_chunk: int) -> None:
        self._pools, self._has_adapters, self._logits_chunk = pools, has_adapters, logits_chunk
        self._has_mrope = model.position_axes > 1
        self._hidden_size = model.hidden_size
        self._num_levels = model.tower.num_levels if isinstance(model, VisionDecoder) else 1
        keys = [
            (group, layer.cache.spec if isinstance(layer.cache, SharedKV) else layer.cache)
            for layer, (group, _) in zip(model.layers, pools.layout.places, strict=True)
        ]
        self._attention_keys = [
            (group, spec)
            for group, spec in dict.fromkeys(keys)
            if group is not None and isinstance(spec, AttentionSpec)
        ]
        indices: dict[object, int] = {key: index for index, key in enumerate(self._attention_keys)}
        self.metadata_indices = [indices.get(key, -1) for key in keys]
        """Layers with one cache group and spec share their metadata. The recurrent layers' comes last."""

    def pack(self, batch: Batch, piece: range, size: int, slots: Sequence[int]) -> Packed[DeviceInputs]:
        """Pad the tokens in `piece` to `size`. `slots` are those of the batch's adapters."""
        tokens, is_whole = slice(piece.start, piece.stop), len(piece) == len(batch.token_ids)
        positions = padded(batch.positions[tokens], size)
        rope_positions = adapter_slots = None
        if batch.rope_positions is not None and self._has_mrope:
            rope_positions = padded(batch.rope_positions[:, tokens], 3, size)
        elif self._has_mrope:
            rope_positions = np.tile(positions, (3, 1))
        if self._has_adapters:
            indices = positions[:0] if batch.adapter_indices is None else batch.adapter_indices[tokens]
            adapter_slots = np.array([*slots, NO_ADAPTER], np.int32)[padded(indices, size, fill=NO_ADAPTER)]

        logits_indices = batch.logits_indices if is_whole else _logits_indices_in(batch, piece)
        if depths := batch.interventions.depths:
            # A row that only captures may have no KV in the later layers, so its logits row is padding.
            rows = batch.groups[0].query_starts.searchsorted(logits_indices + piece.start, side="right") - 1
            logits_indices = np.where(np.array(depths)[rows] > 0, np.int32(size), logits_indices)

        groups = batch.groups
        if not is_whole:
            groups = tuple(ragged.piece(piece.start, piece.stop) for ragged in groups)
        metadata = [self._pools.prepare(groups, group, size, spec) for group, spec in self._attention_keys]
        if self._pools.layout.states:
            assert is_whole, "a recurrent model's step is never cut into passes"
            metadata.append((self._pools.state_table(batch, size),))

        inputs = DeviceInputs(
            token_ids=padded(batch.token_ids[tokens], size),
            positions=positions,
            rope_positions=rope_positions,
            adapter_slots=adapter_slots,
            logits_indices=padded(logits_indices, size + -size % self._logits_chunk, fill=size),
            num_tokens=np.array(len(piece), np.int32),
            num_logits_rows=np.array(len(logits_indices), np.int32),
            metadata=metadata,
        )
        return Packed.of(inputs)

    def features(self, batch: Batch, piece: range, size: int) -> EncoderFeatures | None:
        if not batch.inserts:
            return None
        levels, mask = np.zeros((self._num_levels, size, self._hidden_size), np.float32), np.zeros(size, bool)
        for insert in batch.inserts:
            features, tokens = batch.features_of(insert), overlap(insert.tokens, piece)
            levels[: len(features), tokens] = features[:, overlap(piece, insert.tokens)]
            mask[tokens] = True
        return EncoderFeatures(mask, levels[0], list(levels[1:]))


def _logits_indices_in(batch: Batch, piece: range) -> Int32[np.ndarray, "logits_rows"]:
    """Return the indices that lie in `piece`, counted from its start."""
    first, stop = batch.logits_indices.searchsorted([piece.start, piece.stop])
    return batch.logits_indices[first:stop] - piece.start


def overlap(tokens: range, within: range) -> slice:
    """Return the tokens that the two share, counted from the start of `within`."""
    start, stop = (min(max(token - within.start, 0), len(within)) for token in (tokens.start, tokens.stop))
    return slice(start, stop)
