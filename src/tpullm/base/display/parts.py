"""What a display is made of. Strings here are raw, and each renderer escapes them in its own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

BlockKind = Literal["owned", "shared", "cached", "free"]
T = TypeVar("T")

MAX_ROWS = 12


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
    caption: str = "Blocks"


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


Cells = Sequence[str | Owner | Share]


def table(
    caption: str, columns: Sequence[str], items: Sequence[T], cells: Callable[[T], Cells]
) -> list[Table]:
    """No table for no items, and no column that would be blank."""
    rows = [cells(item) for item in items[:MAX_ROWS]]
    kept = [i for i in range(len(columns)) if any(row[i] != "" for row in rows)]
    trimmed = [[row[i] for i in kept] for row in rows]
    return [Table(caption, [columns[i] for i in kept], trimmed, len(items) - len(rows))] if rows else []


def clipped(text: str, limit: int) -> str:
    """Both ends of a long text, since a prompt's question and an output's news come last."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
