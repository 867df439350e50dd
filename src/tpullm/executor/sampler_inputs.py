"""Lays a `SamplingMetadata` out as the padded arrays that the sampler's programs take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import UInt32

from tpullm.batch.ragged import padded
from tpullm.batch.sampling import (
    LogitAdjustments,
    Penalties,
    RowSettings,
    SamplingMetadata,
    SamplingSettings,
    TokenMask,
)
from tpullm.kernels.xla.sampling_ops import PenaltyStrengths, TokenValues

_ENTRIES_AT_ONCE = 4096


def padded_settings(sampling: SamplingMetadata, size: int) -> SamplingSettings[np.ndarray]:
    return SamplingSettings(*(padded(column, size) for column in sampling.settings))


def stacked_masks(masks: Mapping[int, TokenMask], size: int) -> UInt32[np.ndarray, "logits_rows words"]:
    num_words = len(next(iter(masks.values())))
    stacked = np.full((size, num_words), 0xFFFFFFFF, np.uint32)
    for row, mask in masks.items():
        stacked[row] = mask
    return stacked


def bias_entries(biases: Mapping[int, Mapping[int, float]]) -> TokenValues[np.ndarray]:
    token_ids = [np.array(list(bias)) for bias in biases.values()]
    return _entries(list(biases), token_ids, [np.array(list(bias.values())) for bias in biases.values()])


def output_counts(penalties: Mapping[int, Penalties]) -> TokenValues[np.ndarray]:
    """List every token that a row has seen, with its count in that row's output."""
    rows = penalties.values()
    return _entries(list(penalties), [row.seen for row in rows], [row.output_counts for row in rows])


def penalty_strengths(penalties: Mapping[int, Penalties], size: int) -> PenaltyStrengths[np.ndarray]:
    repetition, frequency, presence = np.tile(np.array([[1], [0], [0]], np.float32), size)
    for index, row in penalties.items():
        repetition[index], frequency[index], presence[index] = row.repetition, row.frequency, row.presence
    return PenaltyStrengths(repetition, frequency, presence)


def in_pieces(entries: TokenValues[np.ndarray], size: int) -> Iterator[TokenValues[np.ndarray]]:
    """Cut entries into pieces of one length, so that their number compiles nothing."""
    for start in range(0, len(entries.values), _ENTRIES_AT_ONCE):
        piece = slice(start, start + _ENTRIES_AT_ONCE)
        yield TokenValues(
            padded(entries.logits_rows[piece], _ENTRIES_AT_ONCE, fill=size),
            padded(entries.token_ids[piece], _ENTRIES_AT_ONCE),
            padded(entries.values[piece], _ENTRIES_AT_ONCE),
        )


def with_every_adjustment(rows: Sequence[RowSettings], vocab_size: int) -> SamplingMetadata:
    """Return metadata that makes the sampler compile its programs for masks, bias, penalties and scores."""
    token = np.zeros(1, np.int32)
    adjustments = LogitAdjustments(
        masks={0: np.ones(-(-vocab_size // 32), np.uint32)},
        biases={0: {0: 1}},
        penalties={0: Penalties(1, 1, 1, token, token)},
    )
    return replace(SamplingMetadata.of(rows), adjustments=adjustments, num_logprobs=0)


def _entries(
    rows: list[int], token_ids: list[np.ndarray], values: list[np.ndarray]
) -> TokenValues[np.ndarray]:
    return TokenValues(
        np.array(rows, np.int32).repeat(list(map(len, token_ids))),
        np.concatenate(token_ids).astype(np.int32),
        np.concatenate(values).astype(np.float32),
    )
