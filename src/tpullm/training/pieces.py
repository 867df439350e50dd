"""Cuts a pass's weighted tokens into pieces, so that logits exist for only a few of them at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int, Int32, UInt32

from tpullm.batch.inputs import padded
from tpullm.batch.sampling import unpacked
from tpullm.training.examples import Example
from tpullm.training.packing import Pass

LOGITS_ROWS = 256
_TARGETS = 4 * LOGITS_ROWS
"""The most tokens in a piece. Those that follow the same text share a row of logits."""


class Piece(NamedTuple):
    """Some weighted tokens, and the rows of logits that they need. Padding repeats the last of each."""

    columns: Int32[np.ndarray, "rows"]
    """The token of the pass whose output gives each row."""
    permitted: UInt32[np.ndarray, "rows words"] | None
    num_rows: np.int32
    rows: Int32[np.ndarray, "tokens"]
    token_ids: Int32[np.ndarray, "tokens"]
    weights: Float32[np.ndarray, "tokens"]
    """They are 0 for padding alone."""
    old_logprobs: Float32[np.ndarray, "tokens"] | None
    advantages: Float32[np.ndarray, "tokens"] | None


class Present(NamedTuple):
    """Which of their optional parts a call's examples have."""

    logprobs: bool
    advantages: bool
    choices: bool

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Present":
        return cls(
            all(example.logprobs is not None for example in examples),
            all(example.advantages is not None for example in examples),
            any(example.choices for example in examples),
        )


def pieces(batch: Pass, has: Present, vocab_size: int) -> Iterator[tuple[Piece, Int[np.ndarray, "_"]]]:
    """Yield each piece, with the places of its tokens among those of all the examples."""
    numbers: dict[bytes | None, int] = {None: 0}
    fields: list[list[np.ndarray]] = []
    for (text, _), path in batch.paths():
        example = text.example
        targets = 1 + np.flatnonzero(example.weights[1:])
        permitted = example.choices.permitted if example.choices else {}
        sets = [numbers.setdefault(permitted.get(target), len(numbers)) for target in targets.tolist()]
        optional = [
            example.logprobs if has.logprobs else None,
            example.advantages if has.advantages else None,
        ]
        values = [
            example.weights if x is None else x for x in (example.token_ids, example.weights, *optional)
        ]
        fields.append(
            [path[targets - 1], np.array(sets), text.offset + targets, *(x[targets] for x in values)]
        )
    columns, set_numbers, places, ids, weights, logprobs, advantages = map(
        np.concatenate, zip(*fields, strict=True)
    )

    distinct, rows = np.unique(columns.astype(np.int64) * len(numbers) + set_numbers, return_inverse=True)
    order, all_sets = np.argsort(rows, kind="stable"), list(numbers)
    rows, start = rows[order], 0
    while start < len(order):
        stop = min(start + _TARGETS, int(np.searchsorted(rows, rows[start] + LOGITS_ROWS)))
        own, tokens = distinct[rows[start] : rows[stop - 1] + 1], _repeating_last(order[start:stop], _TARGETS)
        row_columns, row_sets = np.divmod(_repeating_last(own, LOGITS_ROWS), len(numbers))
        piece = Piece(
            columns=row_columns.astype(np.int32),
            permitted=_bits([all_sets[number] for number in row_sets], vocab_size) if has.choices else None,
            num_rows=np.int32(len(own)),
            rows=_repeating_last(rows[start:stop] - rows[start], _TARGETS).astype(np.int32),
            token_ids=ids[tokens],
            weights=padded(weights[order[start:stop]], _TARGETS).astype(np.float32),
            old_logprobs=logprobs[tokens] if has.logprobs else None,
            advantages=advantages[tokens] if has.advantages else None,
        )
        yield piece, places[order[start:stop]]
        start = stop


def _repeating_last(values: Int[np.ndarray, "few"], size: int) -> Int[np.ndarray, "size"]:
    return np.pad(values, (0, size - len(values)), "edge")


def _bits(sets: Sequence[bytes | None], vocab_size: int) -> UInt32[np.ndarray, "rows words"]:
    every = np.full(-(-vocab_size // 32), 0xFFFFFFFF, np.uint32)
    return np.stack([every if packed is None else unpacked(packed) for packed in sets])
