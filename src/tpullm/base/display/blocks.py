"""The block pool as a bounded number of cells."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tpullm.base.display.parts import BlockKind, BlockMap, Cell, Owner

MAX_CELLS = 192
_MIN_CELLS = 48
_MAX_RUNS = 4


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
    width = -(-extent // MAX_CELLS)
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
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MAX_RUNS]]
    rest = sum(last - first + 1 for first, last in runs[_MAX_RUNS:])
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
