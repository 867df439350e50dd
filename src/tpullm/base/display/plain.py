"""A panel as text for a terminal."""

import re
import string
import textwrap

from tpullm.base.display.parts import BlockMap, Owner, Panel, Passage, Share, Table

# What would move a terminal's cursor, reverse the text around it, or fail to encode.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKS = {"owned": "#", "shared": "*", "cached": "+", "free": "."}
_BAR, _LINE = 10, 64


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def render(panel: Panel) -> str:
    lines = [f"{panel.title}: {', '.join(panel.facts)}"]
    letters = _letters(panel)
    for part in panel.parts:
        if isinstance(part, Table):
            lines += _table(part, letters)
        elif isinstance(part, BlockMap):
            lines += _block_map(part, letters)
        else:
            lines.append(_passage(part))
    return "\n".join(printable(line.rstrip(" ")) for line in lines)


def _letters(panel: Panel) -> dict[Owner, str]:
    """Give a letter to each sample of the first table that holds blocks, as HTML gives it a colour."""
    first = panel.parts[0] if panel.parts else None
    if not isinstance(first, Table) or not isinstance(last := panel.parts[-1], BlockMap):
        return {}
    holding = {owner for cell in last.cells for owner in cell.owners}
    owners = [row[0] for row in first.rows if isinstance(row[0], Owner) and row[0] in holding]
    return dict(zip(owners, string.ascii_uppercase, strict=False))


def _table(table: Table, letters: dict[Owner, str]) -> list[str]:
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


def _block_map(pool: BlockMap, letters: dict[Owner, str]) -> list[str]:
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


def _passage(passage: Passage) -> str:
    text = "".join(token.text for token in passage.tokens)
    return f"{passage.caption}: {text}" if passage.caption else f"  {text}"
