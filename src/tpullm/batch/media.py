"""The parts of a prompt whose embeddings do not come from its token ids."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float32, Int32, UInt8

Pixels = UInt8[np.ndarray, "height width 3"]
Features = Float32[np.ndarray, "levels tokens hidden"]
"""Level 0 takes the place of the embeddings. Level i after it is added to the output of layer i - 1."""


@dataclass(frozen=True)
class EncoderInput:
    """What is encoded in one go, and cached under `key`: a picture, one tile of it, or given embeddings."""

    key: bytes = field(repr=False)
    num_tokens: int
    data: Pixels | Float32[np.ndarray, "tokens hidden"] = field(repr=False, compare=False)

    @classmethod
    def of(cls, data: np.ndarray, num_tokens: int) -> "EncoderInput":
        copied = np.array(data, order="C")  # the caller may go on to change theirs
        digest = hashlib.sha256(repr((copied.shape, copied.dtype.name)).encode())
        digest.update(copied.data)
        return cls(digest.digest(), num_tokens, copied)

    @property
    def is_picture(self) -> bool:
        return self.data.ndim == 3


class Span(NamedTuple):
    """The positions of a prompt that one input fills."""

    start: int
    input: EncoderInput
    bidirectional: bool = False
    """Its tokens all see each other, so a row may begin among them but not end there."""

    @property
    def end(self) -> int:
        return self.start + self.input.num_tokens


@dataclass(frozen=True)
class Layout:
    """A prompt as the model reads it."""

    token_ids: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    """They are in order, and do not overlap."""
    positions: Int32[np.ndarray, "3 tokens"] | None = field(default=None, compare=False)
    """The positions for M-RoPE. The output's positions count on from the largest."""

    @classmethod
    def joined(cls, layouts: Sequence["Layout"]) -> "Layout":
        """Put layouts one after another."""
        token_ids: list[int] = []
        spans: list[Span] = []
        positions, next_position = [], 0
        for layout in layouts:
            spans += [span._replace(start=span.start + len(token_ids)) for span in layout.spans]
            token_ids += layout.token_ids
            counted = np.tile(np.arange(len(layout.token_ids), dtype=np.int32), (3, 1))
            positions.append(next_position + (counted if layout.positions is None else layout.positions))
            next_position = int(positions[-1].max(initial=next_position - 1)) + 1
        has_positions = any(layout.positions is not None for layout in layouts)
        return cls(
            tuple(token_ids), tuple(spans), np.concatenate(positions, axis=1) if has_positions else None
        )


class ImageProcessor(Protocol):
    """A family's preprocessing, on the host."""

    @property
    def max_tokens(self) -> int:
        """The most tokens that one encoder input can have."""

    @property
    def placeholder(self) -> int:
        """The token id that stands for a whole picture in a prompt."""

    @property
    def bidirectional(self) -> bool:
        """Whether the tokens of a picture all see each other."""

    def lay_out(self, prompt: str | tuple[int, ...], images: Sequence[object], max_length: int) -> Layout:
        """Give each image the place of one of the prompt's placeholders.

        Raises RequestError, before any large allocation, for a bad image, a count of placeholders that
        does not match, or a result of more than `max_length` tokens.
        """
