"""A panel as HTML.

Styles are inline, since notebooks drop the style sheets of outputs that they do not trust. Text takes the
page's colour and every fill is translucent, so one form suits light and dark themes.
"""

import html
import math

from tpullm.base.display.parts import (
    BlockKind,
    BlockMap,
    Cell,
    Owner,
    Panel,
    Passage,
    Share,
    Table,
    Token,
    clipped,
)
from tpullm.base.display.plain import printable

_OWNERS = ("66,133,244", "255,140,0", "40,170,90", "230,70,90", "0,180,200", "200,180,0", "240,110,200")
_SHARED, _GREY, _SURPRISE = "150,90,255", "128,128,128", "255,110,0"
_MONO = "font-family:monospace;"
_FAINT = "opacity:0.7;"
_BOX = "display:inline-block;box-sizing:border-box;vertical-align:middle;border-radius:3px;"
_BLOCK_CELL = f"{_BOX}min-width:22px;height:20px;margin:1px;font:10px/18px sans-serif;text-align:center;"
_BLOCK_CELL += "white-space:nowrap;"
_TABLE_CELL = "text-align:left;padding:1px 14px 1px 0;border:0;"
_DARKEST = 6.0
"""The surprise, in nats, past which a token's shade gets no deeper."""


def render(panel: Panel) -> str:
    body = [f"<b>{_escaped(panel.title)}</b> ", _span(_escaped(" · ".join(panel.facts)), _FAINT)]
    for part in panel.parts:
        if isinstance(part, Table):
            body.append(_table(part))
        elif isinstance(part, BlockMap):
            body.append(_block_map(part))
        else:
            body.append(_passage(part))
    frame = f"border:1px solid rgba({_GREY},0.4);border-radius:6px;padding:8px 12px;margin:4px 0;"
    font = "max-width:820px;font-family:sans-serif;font-size:13px;line-height:1.5;overflow-wrap:anywhere"
    # The classes keep MathJax from reading a user's "$" as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{frame}{font}">{"".join(body)}</div>'


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str], style: str = "") -> str:
        data = "".join(f'<{tag} style="{_TABLE_CELL}{style}">{cell}</{tag}>' for cell in cells)
        return f'<tr style="background:none">{data}</tr>'

    head = [f"<b>{_escaped(table.caption)}</b>", *map(_escaped, table.columns[1:])]
    lines = [line("th", head, f"font-weight:normal;{_FAINT}")]
    lines += [line("td", [_table_cell(cell, row[0]) for cell in row]) for row in table.rows]
    rest = _div(f"and {table.num_hidden:,} more", _FAINT) if table.num_hidden else ""
    style = "margin:6px 0 0;width:auto;border:0;border-collapse:collapse;font-size:13px;color:inherit"
    return f'<table style="{style}">{"".join(lines)}</table>{rest}'


def _table_cell(cell: str | Owner | Share, owner: object) -> str:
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
        styles = (
            f"display:inline-block;height:9px;width:{width}px;{fill}" for width, fill in pieces if width
        )
        return _span("".join(_span("", style) for style in styles), "white-space:nowrap")
    return _escaped(cell)


def _block_map(pool: BlockMap) -> str:
    legend = " &nbsp; ".join(
        _span("", f"{_BOX}width:11px;height:11px;{_block_style(kind, _OWNERS[0])}") + f" {count:,} {kind}"
        for kind, count in pool.counts.items()
    )
    if (width := len(pool.cells[0].blocks)) > 1:
        legend += _span(f" &nbsp; a cell is {width:,} blocks", _FAINT)
    rest = _span(f" and {pool.num_hidden:,} more free", _FAINT) if pool.num_hidden else ""
    heading = _div(_span(f"<b>{_escaped(pool.caption)}</b> &nbsp; ", _FAINT) + legend, "margin-top:6px")
    return heading + _div("".join(map(_block_cell, pool.cells)) + rest, "")


def _block_cell(cell: Cell) -> str:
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


def _passage(passage: Passage) -> str:
    caption = _div(_escaped(passage.caption), f"margin-top:6px;{_FAINT}") if passage.caption else ""
    return caption + _div("".join(map(_token, passage.tokens)), f"{_MONO}white-space:pre-wrap")


def _token(token: Token) -> str:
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
