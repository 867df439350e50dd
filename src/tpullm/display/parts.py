"""What a display is made of. Strings here are raw, and each renderer escapes them in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

BlockKind = Literal["owned", "shared", "cached", "free"]


class Owner(NamedTuple):
    """A sample. It keeps its colour from one display to the next."""

    request_id: str
    sample_index: int = 0

    def __str__(self) -> str:
        return clipped(self.request_id, 24) + (f"[{self.sample_index}]" if self.sample_index else "")


class Share(NamedTuple):
    """How far a sequence has come: positions that were done before, those under way, and all of them."""

    done: int
    active: int
    total: int


@dataclass(frozen=True)
class Table:
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Owner | Share]]
    num_hidden: int = 0


class Cell(NamedTuple):
    blocks: range
    kind: BlockKind
    owners: Sequence[Owner] = ()


@dataclass(frozen=True)
class BlockMap:
    cells: Sequence[Cell]
    counts: dict[BlockKind, int]
    num_hidden: int
    """Free blocks at the end of the pool that have no cell."""


class Token(NamedTuple):
    text: str
    logprob: float | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Passage:
    """Text as one token, or scored tokens."""

    caption: str
    tokens: Sequence[Token]


@dataclass(frozen=True)
class Panel:
    title: str
    facts: Sequence[str]
    parts: Sequence[Table | BlockMap | Passage] = ()


def clipped(text: str, limit: int) -> str:
    """Both ends of a long text, since a prompt's question and an output's news come last."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
