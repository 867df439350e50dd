"""What a display is made of. Strings here are raw, and each renderer escapes them in its own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

BlockKind = Literal["owned", "shared", "cached", "free"]
T = TypeVar("T")

MAX_ROWS = 12
MAX_TOKENS = 160
MAX_CHARACTERS = 1200
_MAX_IDS = 24


class Owner(NamedTuple):
    """The sample that a row or a block belongs to. It keeps its colour from one display to the next."""

    request_id: str
    sample_index: int = 0

    def __str__(self) -> str:
        return clipped(self.request_id, 24) + (f"[{self.sample_index}]" if self.sample_index else "")


class Share(NamedTuple):
    """A progress bar over a sequence: the positions that are done, those under way, and the total."""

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
    """A run of scored tokens, or plain text as one token."""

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
    """Return a table without its blank columns, or no table if there are no items."""
    rows = [cells(item) for item in items[:MAX_ROWS]]
    kept = [i for i in range(len(columns)) if any(row[i] != "" for row in rows)]
    trimmed = [[row[i] for i in kept] for row in rows]
    return [Table(caption, [columns[i] for i in kept], trimmed, len(items) - len(rows))] if rows else []


def passages(
    caption: str, text: str | None, token_ids: Sequence[int], scored: Sequence[Token]
) -> list[Passage]:
    """Show the `scored` tokens, and the text if there are none or they do not spell it."""
    whole = clipped(text, MAX_CHARACTERS) if text else spelt_ids(token_ids, _MAX_IDS)
    unscored = Passage(caption, [Token(whole)])
    if not scored:
        return [unscored]
    if len(scored) > MAX_TOKENS:
        gap, half = Token(f" …{len(scored) - MAX_TOKENS:,} more… "), MAX_TOKENS // 2
        scored = [*scored[:half], gap, *scored[-half:]]
    begins_with_bare_id = scored[0] == Token(f"[{token_ids[0]}]")
    splits_a_character = any("\ufffd" in token.text for token in scored)
    if text and (begins_with_bare_id or splits_a_character):
        return [unscored, Passage("Its tokens", scored)]
    return [Passage(caption, scored)]


def spelt_ids(token_ids: Sequence[int], limit: int) -> str:
    half = limit // 2
    shown = token_ids if len(token_ids) <= limit else [*token_ids[:half], "…", *token_ids[-half:]]
    return f"[{', '.join(map(str, shown))}]"


def clipped(text: str, limit: int) -> str:
    """Keep both ends of a long text, since a prompt's question and an output's latest words come last."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
