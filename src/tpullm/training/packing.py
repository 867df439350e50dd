"""Packs ragged examples into passes, in which a prefix that several share is there once.

Sorted, the examples visit the leaves of their prefix tree in depth-first order. So each adds to a pass only
the tokens that it does not share with the one before it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from tpullm.batch.inputs import padded
from tpullm.batch.media import Span
from tpullm.dense.choices import NOT_ROUTED
from tpullm.kernels.operands import Chunks, Texts
from tpullm.kernels.xla.recurrent import CHUNK
from tpullm.training.examples import Example

_WORTH_SHARING = 1 / 8
"""A pass grows past its usual size if the next would otherwise have to repeat this share of it."""


class Text(NamedTuple):
    """The tokens of an example that have to be computed: those before its last weighted one."""

    example: Example
    offset: int
    """Where the example begins, with all of them end to end."""
    identities: Int32[np.ndarray, "tokens _"]
    """All that decides a token's activations, given those before it: its id, its picture and its experts."""

    @property
    def routes(self) -> Int32[np.ndarray, "tokens _"]:
        return self.identities[:, 2:]


class Member(NamedTuple):
    text: Text
    shared: int
    """How many tokens it has in common with the member before it."""


@dataclass
class Pass:
    """The examples that go through the model together, as one row."""

    members: list[Member] = field(default_factory=list)
    num_tokens: int = 0

    @property
    def size(self) -> int:
        return next(size for size in sizes() if size >= self.num_tokens)

    def paths(self) -> Iterator[tuple[Member, Int32[np.ndarray, "tokens"]]]:
        """Yield each member with the column of each of its tokens."""
        path, stop = np.zeros(0, np.int32), 0
        for member in self.members:
            start, stop = stop, stop + len(member.text.identities) - member.shared
            path = np.concatenate([path[: member.shared], np.arange(start, stop, dtype=np.int32)])
            yield member, path

    @property
    def token_ids(self) -> Int32[np.ndarray, "size"]:
        new = [text.example.token_ids[shared : len(text.identities)] for text, shared in self.members]
        return padded(np.concatenate(new), self.size)

    @property
    def routes(self) -> Int32[np.ndarray, "size _"]:
        routes = np.concatenate([text.routes[shared:] for text, shared in self.members])
        return np.pad(routes, ((0, self.size - len(routes)), (0, 0)), constant_values=NOT_ROUTED)

    def spans(self) -> Iterator[tuple[Span, Int32[np.ndarray, "tokens"]]]:
        """Yield each picture once, with its columns. No text ends or branches inside one."""
        for (text, shared), path in self.paths():
            for span in text.example.spans:
                if shared < span.end <= len(path):
                    yield span, path[span.start : span.end]

    def texts(self, *, is_recurrent: bool) -> Texts:
        positions, ends = np.zeros((2, self.size), np.int32)
        parents, last_visible = np.full((2, self.size), -1, np.int32)
        last_visible[: self.num_tokens] = np.arange(self.num_tokens)
        layouts = [text.example.layout for text, _ in self.members]
        own_positions = [layout.positions if layout else None for layout in layouts]
        has_axes = any(own is not None for own in own_positions)
        rope_positions, stop = np.zeros((3, self.size), np.int32), 0
        for own, (member, path) in zip(own_positions, self.paths(), strict=True):
            stop += len(path) - member.shared
            positions[path], parents[path[1:]], ends[path] = np.arange(len(path)), path[:-1], stop
            rope_positions[:, path] = positions[path] if own is None else own[:, : len(path)]
        for span, columns in self.spans():
            if span.bidirectional:
                last_visible[columns] = columns[-1]
        chunks = _chunks(parents[: self.num_tokens], self.size) if is_recurrent else None
        return Texts(
            positions=positions[None],
            parents=parents[None],
            ends=ends[None],
            last_visible=last_visible[None],
            chunks=chunks,
            rope_positions=rope_positions if has_axes else None,
            num_live=np.int32(self.num_tokens),
        )


def sizes() -> Iterator[int]:
    """Yield the sizes that passes are padded to: powers of two and, from 512 on, the points between them."""
    for exponent in count(7):
        yield 1 << exponent
        if exponent >= 9:
            yield 3 << exponent - 1


def sorted_texts(examples: Sequence[Example], routed: tuple[int, int]) -> list[Member]:
    """`routed` is how many layers have experts, and how many of those a token takes."""
    pictures: dict[bytes, int] = {}
    texts, offset = [], 0
    for example in examples:
        length = int(np.flatnonzero(example.weights).max(initial=0))
        identities = np.full((len(example.token_ids), 2 + routed[0] * routed[1]), NOT_ROUTED, np.int32)
        identities[:, 0] = example.token_ids
        for span in example.spans:
            identities[span.start : span.end, 1] = pictures.setdefault(span.input.key, len(pictures))
        if (choices := example.choices) and choices.experts is not None:
            identities[choices.first_routed : choices.num_routed, 2:] = choices.experts.reshape(
                len(choices.experts), identities.shape[1] - 2
            )
        if length:
            texts.append(Text(example, offset, identities[:length]))
        offset += len(example.token_ids)
    texts.sort(key=lambda text: text.identities.tobytes())
    return [Member(text, _shared(texts[i - 1], text) if i else 0) for i, text in enumerate(texts)]


def split(members: Sequence[Member], usual: int, most: float, cost_of_branch: int) -> list[Pass]:
    """Cut sorted texts into passes of about `usual` tokens. Only a single text makes one of over `most`."""
    passes, cost = list[Pass](), 0
    for member in members:
        text, shared = member
        added = len(text.identities) - shared + (cost_of_branch if shared else 0)
        limit = most if shared > _WORTH_SHARING * cost else min(usual, most)
        if not passes or cost + added > limit:
            passes.append(Pass())
            shared, added, cost = 0, len(text.identities), 0
        passes[-1].members.append(Member(text, shared))
        passes[-1].num_tokens += len(text.identities) - shared
        cost += added
    return passes


def _shared(first: Text, second: Text) -> int:
    length = min(len(first.identities), len(second.identities))
    differs = (first.identities[:length] != second.identities[:length]).any(axis=1)
    shared = int(differs.argmax()) if differs.any() else length
    # Its experts may differ from the middle of a picture on, and a picture's columns must lie together.
    return min([shared, *(span.start for span in second.example.spans if span.start < shared < span.end)])


def _chunks(parents: Int32[np.ndarray, "tokens"], size: int) -> Chunks:
    """A run ends wherever a branch leaves, and the state there is kept in a slot of its own."""
    branches = np.flatnonzero((parents >= 0) & (parents != np.arange(len(parents)) - 1))
    slots = {int(parent): slot for slot, parent in enumerate(np.unique(parents[branches]), 1)}
    bounds = sorted({0, len(parents), *branches.tolist(), *(parent + 1 for parent in slots)})
    runs = [
        range(start, stop)[i : i + CHUNK]
        for start, stop in pairwise(bounds)
        for i in range(0, stop - start, CHUNK)
    ]
    # A power of two more than a plain row's, since each number of runs compiles again.
    num_runs = size // CHUNK + (1 << (2 * len(branches) - 1).bit_length() if len(branches) else 0)
    columns, (sources, targets) = (
        np.full((1, num_runs, CHUNK), size, np.int32),
        np.zeros((2, num_runs), np.int32),
    )
    for index, run in enumerate(runs):
        columns[0, index, : len(run)] = run
        sources[index], targets[index] = slots.get(int(parents[run[0]]), 0), slots.get(run[-1], 0)
    return Chunks(columns, sources, targets)
