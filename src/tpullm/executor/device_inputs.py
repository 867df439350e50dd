"""Turns a batch into the padded arrays that a forward pass takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float32, Int32

from tpullm.batch.inputs import NO_ADAPTER, Batch
from tpullm.batch.ragged import padded
from tpullm.executor.paged import Metadata, Pools
from tpullm.executor.programs import Packed
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import SharedKV
from tpullm.layers.decoder import Decoder, InputEmbeddings, VisionDecoder

AnyArray = Array | np.ndarray


class DeviceInputs(NamedTuple):
    """The integers of one pass. They are NumPy's on the host, and cross to the device as a `Packed`."""

    token_ids: Int32[AnyArray, "tokens"]
    positions: Int32[AnyArray, "tokens"]
    rope_positions: Int32[AnyArray, "3 tokens"] | None
    """Only a model with M-RoPE has them."""
    adapter_slots: Int32[AnyArray, "tokens"] | None
    """Only an engine with adapters has them."""
    logits_indices: Int32[AnyArray, "logits_rows"]
    num_tokens: Int32[AnyArray, ""]
    num_logits_rows: Int32[AnyArray, ""]
    metadata: Sequence[Metadata]
    """A layer takes the item that `InputPacker.metadata_indices` names."""


class EncoderFeatures(NamedTuple):
    """The image features and `prompt_embeds` of one pass, as `Tokens` has them."""

    embeddings: InputEmbeddings | None = None
    deepstack: Sequence[Float32[np.ndarray, "tokens hidden"]] = ()


class InputPacker:
    def __init__(self, model: Decoder, pools: Pools, has_adapters: bool, logits_chunk: int) -> None:
        self._pools, self._has_adapters, self._logits_chunk = pools, has_adapters, logits_chunk
        self._has_mrope = model.position_axes > 1
        self._hidden_size = model.hidden_size
        self._num_levels = model.tower.num_levels if isinstance(model, VisionDecoder) else 1
        # Layers with the same cache group and spec share their metadata. The recurrent layers' comes last.
        self._kinds: list[tuple[int, AttentionSpec]] = []
        self.metadata_indices = []
        for layer, (group, _) in zip(model.layers, pools.layout.places, strict=True):
            spec = layer.cache.spec if isinstance(layer.cache, SharedKV) else layer.cache
            if group is None or not isinstance(spec, AttentionSpec):
                self.metadata_indices.append(-1)
                continue
            if (group, spec) not in self._kinds:
                self._kinds.append((group, spec))
            self.metadata_indices.append(self._kinds.index((group, spec)))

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

        logits_indices = batch.logits_indices if is_whole else logits_indices_in(batch, piece)
        if depths := batch.interventions.depths:
            # A row that only captures may have no KV in the later layers, so its logits row is padding.
            rows = batch.groups[0].query_starts.searchsorted(logits_indices + piece.start, side="right") - 1
            logits_indices = np.where(np.array(depths)[rows] > 0, np.int32(size), logits_indices)

        groups = (
            batch.groups if is_whole else [group.piece(piece.start, piece.stop) for group in batch.groups]
        )
        metadata = [self._pools.prepare(groups, group, size, spec) for group, spec in self._kinds]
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

    def features(self, batch: Batch, piece: range, size: int) -> EncoderFeatures:
        if not batch.inserts:
            return EncoderFeatures()
        levels, mask = np.zeros((self._num_levels, size, self._hidden_size), np.float32), np.zeros(size, bool)
        for insert in batch.inserts:
            features, tokens = batch.features_of(insert), overlap(insert.tokens, piece)
            levels[: len(features), tokens] = features[:, overlap(piece, insert.tokens)]
            mask[tokens] = True
        return EncoderFeatures(InputEmbeddings(levels[0], mask), list(levels[1:]))


def logits_indices_in(batch: Batch, piece: range) -> Int32[np.ndarray, "logits_rows"]:
    """Return those that lie in `piece`, counted from its start."""
    first, stop = batch.logits_indices.searchsorted([piece.start, piece.stop])
    return batch.logits_indices[first:stop] - piece.start


def overlap(tokens: range, within: range) -> slice:
    """Return the tokens that the two share, counted from the start of `within`."""
    start, stop = (min(max(token - within.start, 0), len(within)) for token in (tokens.start, tokens.stop))
    return slice(start, stop)
