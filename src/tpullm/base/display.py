"""Panels, and their text and HTML forms. Each class that is shown builds its own panel.

A panel's strings are raw, and each form escapes them in its own way.
"""

import html
import math
import re
import string
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

BlockKind = Literal["owned", "shared", "cached", "free"]
T = TypeVar("T")

_MAX_ROWS = 12
_MAX_TOKENS = 160
_MAX_CHARACTERS = 1200
_MAX_IDS = 24
_MIN_CELLS, _MAX_CELLS = 48, 192
_MAX_RUNS = 4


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


Cells = Sequence[str | Owner | Share]


@dataclass(frozen=True)
class Table:
    caption: str
    columns: Sequence[str]
    rows: Sequence[Cells]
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


def table(
    caption: str, columns: Sequence[str], items: Sequence[T], cells: Callable[[T], Cells]
) -> list[Table]:
    """Return a table without its blank columns, or no table if there are no items."""
    rows = [cells(item) for item in items[:_MAX_ROWS]]
    kept = [i for i in range(len(columns)) if any(row[i] != "" for row in rows)]
    trimmed = [[row[i] for i in kept] for row in rows]
    return [Table(caption, [columns[i] for i in kept], trimmed, len(items) - len(rows))] if rows else []


def passages(
    caption: str, text: str | None, token_ids: Sequence[int], scored: Sequence[Token]
) -> list[Passage]:
    """Show the `scored` tokens, and the text if there are none or they do not spell it."""
    whole = clipped(text, _MAX_CHARACTERS) if text else spelt_ids(token_ids, _MAX_IDS)
    unscored = Passage(caption, [Token(whole)])
    if not scored:
        return [unscored]
    if len(scored) > _MAX_TOKENS:
        gap, half = Token(f" …{len(scored) - _MAX_TOKENS:,} more… "), _MAX_TOKENS // 2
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


class Displayed:
    __slots__ = ()

    def _panel(self) -> Panel:
        """Return what the text and HTML forms both show, cut to a bounded size."""
        raise NotImplementedError

    def __str__(self) -> str:
        return _as_text(self._panel())

    def _repr_mimebundle_(self, **wanted: object) -> dict[str, str]:
        return {"text/plain": str(self)}

    def _repr_html_(self) -> str:
        return _as_html(self._panel())


def block_map(
    blocks_by_owner: Mapping[Owner, Sequence[int]], cached: Iterable[int], num_blocks: int
) -> BlockMap:
    """Return a cell for each block, or for each run of blocks if a large part of the pool is in use."""
    holders: dict[int, list[Owner]] = {}
    for owner, blocks in blocks_by_owner.items():
        for block in blocks:
            holders.setdefault(block, []).append(owner)
    kinds: dict[int, BlockKind] = dict.fromkeys(cached, "cached")
    for block, owners in holders.items():
        kinds[block] = "shared" if len(owners) > 1 else "owned"

    extent = min(num_blocks, max(_MIN_CELLS, max(kinds, default=0) + 1))
    width = -(-extent // _MAX_CELLS)
    cells = []
    for first in range(0, extent, width):
        blocks = range(first, min(first + width, extent))
        # A run looks like most of its blocks in use, so that a few of them among free ones still show.
        if used := [block for block in blocks if block in kinds]:
            kind = Counter(kinds[block] for block in used).most_common(1)[0][0]
            alike = [block for block in used if kinds[block] == kind]
            cells.append(Cell(blocks, kind, holders.get(alike[len(alike) // 2], ())))
        else:
            cells.append(Cell(blocks, "free"))
    counts = Counter(kinds.values())
    totals: dict[BlockKind, int] = {kind: counts[kind] for kind in ("owned", "shared", "cached")}  # type: ignore[index, misc]
    return BlockMap(cells, totals | {"free": num_blocks - len(kinds)}, num_blocks - extent)


def block_runs(block_ids: Sequence[int]) -> str:
    """Write block ids as runs, such as "0-3, 7". A negative id stands for no block."""
    runs: list[list[int]] = []
    for block in block_ids:
        if runs and block == runs[-1][1] + 1:
            runs[-1][1] = block
        elif block >= 0:
            runs.append([block, block])
    limit = _MAX_RUNS if len(runs) > _MAX_RUNS + 1 else len(runs)  # one more run is shorter than its count
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:limit]]
    rest = sum(last - first + 1 for first, last in runs[limit:])
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


# A panel as text for a terminal

# What would move a terminal's cursor, reverse the text around it, or fail to encode.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKS = {"owned": "#", "shared": "*", "cached": "+", "free": "."}
_BAR, _LINE = 10, 64


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _as_text(panel: Panel) -> str:
    lines = [f"{panel.title}: {', '.join(panel.facts)}"]
    letters = _letters(panel)
    for part in panel.parts:
        if isinstance(part, Table):
            lines += _table_lines(part, letters)
        elif isinstance(part, BlockMap):
            lines += _block_map_lines(part, letters)
        else:
            text = "".join(token.text for token in part.tokens)
            lines.append(f"{part.caption}: {text}" if part.caption else f"  {text}")
    return "\n".join(printable(line.rstrip(" ")) for line in lines)


def _letters(panel: Panel) -> dict[Owner, str]:
    """Give a letter to each sample of the first table that holds blocks, as HTML gives it a colour."""
    first = panel.parts[0] if panel.parts else None
    if not isinstance(first, Table) or not isinstance(last := panel.parts[-1], BlockMap):
        return {}
    holding = {owner for cell in last.cells for owner in cell.owners}
    owners = [row[0] for row in first.rows if isinstance(row[0], Owner) and row[0] in holding]
    return dict(zip(owners, string.ascii_uppercase, strict=False))


def _table_lines(table: Table, letters: dict[Owner, str]) -> list[str]:
    def text(cell: str | Owner | Share) -> str:
        if isinstance(cell, Share):
            done = _BAR * cell.done // cell.total
            active = min(_BAR - done, -(-_BAR * cell.active // cell.total))
            return ("=" * done + ">" * active).ljust(_BAR, ".")
        letter = letters.get(cell) if isinstance(cell, Owner) else None
        return printable(f"{cell} ({letter})" if letter else str(cell))

    rows = [[table.caption, *table.columns[1:]]]
    rows += [[f"  {text(first)}", *map(text, others)] for first, *others in table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)) for row in rows]
    return [*lines, f"  and {table.num_hidden:,} more"] if table.num_hidden else lines


def _block_map_lines(pool: BlockMap, letters: dict[Owner, str]) -> list[str]:
    marks = "".join(
        letters.get(cell.owners[0], "#") if cell.kind == "owned" else _MARKS[cell.kind] for cell in pool.cells
    )
    legend = ", ".join(
        f"{count:,} {kind}" + ("" if kind == "owned" else f" ({_MARKS[kind]})")
        for kind, count in pool.counts.items()
    )
    width = len(pool.cells[0].blocks)
    lines = [f"  {line}" for line in textwrap.wrap(marks, _LINE)]
    if pool.num_hidden:
        lines[-1] += f" and {pool.num_hidden:,} more free"
    return [f"{pool.caption}: {legend}" + (f"; a mark is {width:,} blocks" if width > 1 else ""), *lines]


# A panel as HTML. Styles are inline, since notebooks drop the style sheets of outputs that they do not trust.
# Text takes the page's colour and every fill is translucent, so one form suits light and dark themes.

_OWNERS = ("66,133,244", "255,140,0", "40,170,90", "230,70,90", "0,180,200", "200,180,0", "240,110,200")
_SHARED, _GREY, _SURPRISE = "150,90,255", "128,128,128", "255,110,0"
_MONO = "font-family:monospace;"
_FAINT = "opacity:0.7;"
_BOX = "display:inline-block;box-sizing:border-box;vertical-align:middle;border-radius:3px;"
_BLOCK_CELL = f"{_BOX}min-width:22px;height:20px;margin:1px;font:10px/18px sans-serif;text-align:center;"
_BLOCK_CELL += "white-space:nowrap;"
_BAR_PIECE = "display:inline-block;height:9px;"
_TABLE_CELL = "text-align:left;padding:1px 14px 1px 0;border:0;"
_DARKEST = 6.0
"""The surprise, in nats, past which a token's shade gets no deeper."""


def _as_html(panel: Panel) -> str:
    body = [f"<b>{_escaped(panel.title)}:</b> ", _span(_escaped(" · ".join(panel.facts)), _FAINT)]
    for part in panel.parts:
        if isinstance(part, Table):
            body.append(_table_html(part))
        elif isinstance(part, BlockMap):
            body.append(_block_map_html(part))
        else:
            body.append(_passage_html(part))
    frame = f"border:1px solid rgba({_GREY},0.4);border-radius:6px;padding:8px 12px;margin:4px 0;"
    font = "max-width:820px;font-family:sans-serif;font-size:13px;line-height:1.5;overflow-wrap:anywhere"
    # The classes keep MathJax from reading a user's "$" as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{frame}{font}">{"".join(body)}</div>'


def _table_html(table: Table) -> str:
    def line(tag: str, cells: list[str], style: str = "") -> str:
        data = "".join(f'<{tag} style="{_TABLE_CELL}{style}">{cell}</{tag}>' for cell in cells)
        return f'<tr style="background:none">{data}</tr>'

    head = [f"<b>{_escaped(table.caption)}</b>", *map(_escaped, table.columns[1:])]
    lines = [line("th", head, f"font-weight:normal;{_FAINT}")]
    lines += [line("td", [_table_cell_html(cell, row[0]) for cell in row]) for row in table.rows]
    rest = _div(f"and {table.num_hidden:,} more", _FAINT) if table.num_hidden else ""
    style = "margin:6px 0 0;width:auto;border:0;border-collapse:collapse;font-size:13px;color:inherit"
    return f'<table style="{style}">{"".join(lines)}</table>{rest}'


def _table_cell_html(cell: str | Owner | Share, owner: object) -> str:
    colour = _colour(owner) if isinstance(owner, Owner) else _GREY
    if isinstance(cell, Owner):
        return _span(_escaped(str(cell)), f"padding:0 6px;border-radius:3px;{_fill(colour, 0.45)}")
    if isinstance(cell, Share):
        done, active = 100 * cell.done // cell.total, 0
        if cell.active:  # It gets at least 3 of the 100 pixels.
            done = min(done, 97)
            active = min(100 - done, max(3, math.ceil(100 * cell.active / cell.total)))
        fills = _fill(colour, 0.4), _fill(colour, 1), _fill(_GREY, 0.2)
        pieces = zip((done, active, 100 - done - active), fills, strict=True)
        bar = "".join(_span("", f"{_BAR_PIECE}width:{width}px;{fill}") for width, fill in pieces if width)
        return _span(bar, "white-space:nowrap")
    return _escaped(cell)


def _block_map_html(pool: BlockMap) -> str:
    # The legend takes a colour that the map has.
    colour = next((_colour(cell.owners[0]) for cell in pool.cells if cell.kind == "owned"), _OWNERS[0])
    legend = " &nbsp; ".join(
        _span("", f"{_BOX}width:11px;height:11px;{_block_style(kind, colour)}") + f" {count:,} {kind}"
        for kind, count in pool.counts.items()
    )
    if (width := len(pool.cells[0].blocks)) > 1:
        legend += _span(f" &nbsp; a cell is {width:,} blocks", _FAINT)
    rest = _span(f" and {pool.num_hidden:,} more free", _FAINT) if pool.num_hidden else ""
    heading = _div(_span(f"<b>{_escaped(pool.caption)}</b> &nbsp; ", _FAINT) + legend, "margin-top:6px")
    return heading + _div("".join(map(_block_cell_html, pool.cells)) + rest, "")


def _block_cell_html(cell: Cell) -> str:
    first, last = cell.blocks[0], cell.blocks[-1]
    hint = f"block {first}: {cell.kind}" if first == last else f"blocks {first}-{last}: chiefly {cell.kind}"
    if cell.owners:
        hint += " by " + clipped(", ".join(map(str, cell.owners[:8])), 60)
    label, colour = "", _GREY
    if cell.kind == "owned":
        name, colour = cell.owners[0].request_id, _colour(cell.owners[0])
        label = name[-2:] if name[-1:].isdigit() else name[:2]
    elif cell.kind == "shared":
        label = f"×{len(cell.owners)}"
    return _span(_escaped(label), _BLOCK_CELL + _block_style(cell.kind, colour), hint)


def _block_style(kind: BlockKind, owners_colour: str) -> str:
    return {
        "owned": _fill(owners_colour, 0.45),
        "shared": f"{_fill(_SHARED, 0.3)}border:2px solid rgb({_SHARED});line-height:16px",
        "cached": _fill(_GREY, 0.45),
        "free": f"border:1px solid rgba({_GREY},0.45)",
    }[kind]


def _passage_html(passage: Passage) -> str:
    caption = _div(_escaped(passage.caption), f"margin-top:6px;{_FAINT}") if passage.caption else ""
    return caption + _div("".join(map(_token_html, passage.tokens)), f"{_MONO}white-space:pre-wrap")


def _token_html(token: Token) -> str:
    lines = map(_escaped, token.text.split("\n"))
    if token.logprob is None:
        return "\n".join(lines)
    shade = 0.05 + 0.65 * min(1, max(0, -token.logprob) / _DARKEST)
    hint = f"logprob {token.logprob:.2f}, rank {token.rank}"
    return _span("↵\n".join(lines), _fill(_SURPRISE, shade), hint)


def _colour(owner: Owner) -> str:
    """Choose a sample's colour. Ids that count up, in digits or letters, cycle through the colours."""
    number = sum(ord(letter) * 10**place for place, letter in enumerate(reversed(owner.request_id[-8:])))
    return _OWNERS[(number + 1 + 3 * owner.sample_index) % len(_OWNERS)]


def _fill(colour: str, opacity: float) -> str:
    return f"background:rgba({colour},{opacity:.2g});"


def _span(content: str, style: str, hint: str = "") -> str:
    title = f' title="{_escaped(hint)}"' if hint else ""
    return f'<span style="{style}"{title}>{content}</span>'


def _div(content: str, style: str) -> str:
    return f'<div style="{style}">{content}</div>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
