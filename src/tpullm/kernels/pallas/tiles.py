"""Tile sizes, and the on-chip memory that bounds them."""

import math
from dataclasses import dataclass, replace

from tpullm.errors import ConfigError
from tpullm.kernels.pallas.layout import LANES, Layout, round_up

MIB = 2**20
SMEM_BYTES = MIB
"""The same on every chip below."""
TABLE_BUFFERS = 4
"""Three block tables are in use at a time; a power of two is cheaper to index."""
_VMEM_MIB = {
    "TPU v4": 16,
    "TPU v5 lite": 128,
    "TPU v5e": 128,
    "TPU v5": 64,
    "TPU v5p": 64,
    "TPU v6 lite": 128,
    "TPU v6e": 128,
    "TPU7x": 64,
}


@dataclass(frozen=True)
class Tile:
    """The work of one iteration of the kernel's inner loop."""

    queries: int
    """Query tokens, each with all its heads."""
    blocks: int
    """Blocks of KV."""
    heads: int
    """KV heads in one stretch of straight-line code; the rest are looped over."""

    def __post_init__(self) -> None:
        if min(self.queries, self.blocks, self.heads) < 1:
            raise ConfigError(f"every size of a tile must be at least 1, got {self}")

    def rows(self, layout: Layout) -> int:
        """Count the rows of a KV head's score matrix, in whole registers."""
        return round_up(self.queries * layout.spec.group, 8)

    def slots(self, layout: Layout) -> int:
        return self.blocks * layout.paging.block_size

    def strips_written(self, layout: Layout) -> int:
        """Count the most strips that a tile's query tokens can touch."""
        return -(-(self.queries - 1) // layout.strip) + 1

    def vmem_bytes(self, layout: Layout) -> int:
        """Estimate from above the kernel's buffers, and what the compiler spills beside them."""
        rows, slots, itemsize = self.rows(layout), self.slots(layout), layout.bits.itemsize
        new_slots = self.strips_written(layout) * layout.strip
        kv = layout.slot_width * (2 * slots * itemsize + new_slots * (8 + itemsize))
        state = 4 * rows * (5 * layout.operand_width + 4 * LANES)
        spills = 4 * slots * (4 * rows + 2 * layout.slot_width)
        return layout.spec.num_kv_heads * (kv + state) + self.heads * spills


@dataclass(frozen=True)
class Tiles:
    decode: Tile | None
    """For rows of up to `decode.queries` tokens: decodes and drafts. None gives every row to `prefill`."""
    prefill: Tile


def vmem_budget(device_kind: str) -> int:
    """Return the VMEM that the kernel may take, which leaves a quarter to XLA."""
    if device_kind not in _VMEM_MIB:
        raise ConfigError(
            f"the Pallas kernel does not know the memory of a {device_kind!r}. Set device_kind to one of "
            f"{', '.join(map(repr, _VMEM_MIB))}, or pass interpret=True to run without a TPU"
        )
    return _VMEM_MIB[device_kind] * MIB * 3 // 4


def choose_tiles(layout: Layout, vmem: int) -> Tiles:
    """Decode tiles are long enough to keep HBM busy; prefill tiles are tall enough to keep the MXU busy."""
    spec = layout.spec
    slot_bytes = spec.num_kv_heads * layout.slot_width * layout.bits.itemsize
    decode_slots = min(max(2 * MIB // slot_bytes, 256), 2048)
    decode = Tile(max(16 // spec.group, 4), blocks_for(decode_slots, layout), heads_for(8, layout))
    prefill = Tile(max(512 // spec.group // 8, 2) * 8, blocks_for(512, layout), heads_for(4, layout))
    return Tiles(_shrunk(decode, layout, vmem), _shrunk(prefill, layout, vmem))


def interpreter_tiles(layout: Layout) -> Tiles:
    """Use one small tile: a CPU pays for all padding, and would compile a second tile for every layer."""
    return Tiles(None, Tile(16, max(128 // layout.paging.block_size, 1), layout.spec.num_kv_heads))


def blocks_for(slots: int, layout: Layout) -> int:
    """Count the blocks that cover about `slots` slots, and fill whole registers of scores if they can."""
    size = layout.paging.block_size
    unit = LANES // math.gcd(size, LANES)
    blocks = max(slots // size, 1)
    return min(blocks // unit * unit or blocks, round_up(layout.paging.max_blocks_per_row, unit))


def heads_for(limit: int, layout: Layout) -> int:
    """Return the largest divisor of the number of KV heads up to `limit`."""
    return max(n for n in range(1, limit + 1) if layout.spec.num_kv_heads % n == 0)


def _shrunk(tile: Tile, layout: Layout, vmem: int) -> Tile:
    while tile.vmem_bytes(layout) > vmem:
        if tile.rows(layout) > tile.slots(layout) // 2 and tile.queries > 8:
            tile = replace(tile, queries=tile.queries // 2)
        elif tile.blocks > 1:
            tile = replace(tile, blocks=blocks_for(tile.slots(layout) // 2, layout))
        elif tile.heads > 1 or tile.queries > 8:
            tile = replace(tile, heads=1, queries=min(tile.queries, 8))
        else:
            break  # check_fits explains
    return tile


def check_fits(tiles: Tiles, layout: Layout, vmem: int) -> None:
    """Raise ConfigError for what the TPU compiler would refuse."""
    size, width = layout.paging.block_size, layout.paging.max_blocks_per_row
    if size % layout.alignment:
        raise ConfigError(
            f"block_size={size} cannot be compiled for a TPU with a {layout.paging.dtype} cache: use a "
            f"multiple of {layout.alignment}, such as {layout.alignment}, 64, 128 or 256"
        )
    most_blocks = SMEM_BYTES * 3 // 4 // (4 * TABLE_BUFFERS)
    if width > most_blocks:
        raise ConfigError(
            f"a row of {width} blocks is over the {most_blocks} whose table fits SMEM: use a block_size of "
            f"at least {round_up(-(-width * size // most_blocks), layout.alignment)}, or shorter sequences"
        )
    for tile in filter(None, (tiles.decode, tiles.prefill)):
        if (needed := tile.vmem_bytes(layout)) > vmem:
            raise ConfigError(
                f"{tile} needs {needed // MIB} MiB of VMEM at block_size={size}, and {vmem // MIB} MiB are "
                "available: use smaller tiles, or a smaller block_size such as 32, 64 or 128"
            )
