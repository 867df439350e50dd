"""How the pool and a step's tokens are laid out for the kernel, and the tiles that fit them on the chip.

A DMA may start at any row only of an array that is 32 bits deep and 128 lanes wide. Rows of a step
start at any token, so queries, new K and V, and outputs all travel as *planes* of that kind.
"""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpullm.batch.inputs import round_up
from tpullm.errors import ConfigError
from tpullm.kernels.contract import AttentionSpec, Paging

Planes = Float32[Array, "kv_heads planes rows 128"]

LANES = 128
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
class PoolLayout:
    """The pool is [block, KV head, plane, slot, 128]: a slot's K, then its V, cut into planes of 128 lanes.

    One DMA moves a block for all heads, and a plane is laid out in HBM as it is in VMEM.
    A latent slot has K alone.
    """

    spec: AttentionSpec
    paging: Paging

    @property
    def head_width(self) -> int:
        """The lanes that K, and then V, take in a slot. Heads of up to 64 share one register."""
        shares = self.spec.head_dim <= LANES // 2 and not self.spec.latent
        return LANES // 2 if shares else round_up(self.spec.head_dim, LANES)

    @property
    def slot_width(self) -> int:
        return self.spec.stored_parts * self.head_width

    @property
    def operand_width(self) -> int:
        """The lanes that enter a matmul as K (a slot's first) or as V (its last).

        Narrow heads enter whole both times, which is free on the MXU and saves shifting lanes: zeros
        in the query cancel V, and the half of the output that comes from K is dropped.
        """
        return max(self.head_width, LANES)

    @property
    def key_planes(self) -> range:
        return range(self.operand_width // LANES)

    @property
    def value_planes(self) -> range:
        if self.spec.latent:
            return range(-(-self.spec.latent // LANES))
        return range((self.slot_width - self.operand_width) // LANES, self.slot_width // LANES)

    @property
    def alignment(self) -> int:
        """Slots that fill whole registers. The compiler addresses packed values no more finely."""
        return 32 if self.paging.dtype.itemsize == 1 else 16

    @property
    def strip(self) -> int:
        """The fewest slots that the kernel reads or writes. Only interpreters go below `alignment`."""
        return math.gcd(self.paging.block_size, self.alignment)

    @property
    def bits(self) -> np.dtype:
        """The pool holds bits: XLA on the CPU would widen a whole pool of narrow floats to update it."""
        return np.dtype(f"int{8 * self.paging.dtype.itemsize}")

    @property
    def pool(self) -> jax.ShapeDtypeStruct:
        shape = (self.paging.num_blocks, *self.slots_shape(self.paging.block_size))
        return jax.ShapeDtypeStruct(shape, self.bits)

    def slots_shape(self, count: int) -> tuple[int, int, int, int]:
        return self.spec.num_kv_heads, self.slot_width // LANES, count, LANES

    def pack_queries(self, q: Float[Array, "tokens heads head_dim"], spare: int) -> Planes:
        """Lay out each KV head's queries token after token, then `spare` tokens for tiles to overhang."""
        q = _padded(q.astype(jnp.float32), spare, self.operand_width)
        q = q.reshape(len(q), self.spec.num_kv_heads, self.spec.group, -1, LANES).transpose(1, 3, 0, 2, 4)
        return q.reshape(*q.shape[:2], -1, LANES)

    def pack_slots(
        self,
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads value_dim"],
        spare: int,
    ) -> Int32[Array, "kv_heads planes rows 128"]:
        """Lay out K and V, already in the pool's dtype, as the bits that their slots will hold."""
        bits = [jax.lax.bitcast_convert_type(x, self.bits) for x in (k, v)[: self.spec.stored_parts]]
        parts = [_padded(x, spare, self.head_width) for x in bits]
        slots = jnp.concatenate(parts, axis=-1).astype(jnp.int32)
        return slots.reshape(*slots.shape[:2], -1, LANES).transpose(1, 2, 0, 3)

    def unpack_outputs(self, out: Planes, num_tokens: int) -> Float32[Array, "tokens heads value_dim"]:
        spec, first = self.spec, self.operand_width - self.head_width
        out = out[:, :, : num_tokens * spec.group].reshape(*out.shape[:2], num_tokens, spec.group, LANES)
        out = out.transpose(2, 0, 3, 1, 4).reshape(num_tokens, spec.num_heads, -1)
        return out[..., first : first + spec.value_dim]


def _padded(x: Shaped[Array, "tokens heads head_dim"], spare: int, width: int) -> Shaped[Array, "_ heads _"]:
    return jnp.pad(x, ((0, spare), (0, 0), (0, width - x.shape[-1])))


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

    def rows(self, layout: PoolLayout) -> int:
        """Count the rows of a KV head's score matrix, in whole registers."""
        return round_up(self.queries * layout.spec.group, 8)

    def slots(self, layout: PoolLayout) -> int:
        return self.blocks * layout.paging.block_size

    def strips_written(self, layout: PoolLayout) -> int:
        """Count the most strips that a tile's query tokens can touch."""
        return -(-(self.queries - 1) // layout.strip) + 1

    def vmem_bytes(self, layout: PoolLayout) -> int:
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

    @classmethod
    def choose(cls, layout: PoolLayout, vmem: int) -> "Tiles":
        """Make decode tiles long enough to keep HBM busy, and prefill tiles tall enough for the MXU."""
        spec = layout.spec
        slot_bytes = spec.num_kv_heads * layout.slot_width * layout.bits.itemsize
        decode_slots = min(max(2 * MIB // slot_bytes, 256), 2048)
        decode = Tile(max(16 // spec.group, 4), blocks_for(decode_slots, layout), heads_for(8, layout))
        prefill = Tile(max(512 // spec.group // 8, 2) * 8, blocks_for(512, layout), heads_for(4, layout))
        return cls(_shrunk(decode, layout, vmem), _shrunk(prefill, layout, vmem))


def vmem_budget(device_kind: str) -> int:
    """Return the VMEM that the kernel may take, which leaves a quarter to XLA."""
    if device_kind not in _VMEM_MIB:
        raise ConfigError(
            f"the Pallas kernel does not know the memory of a {device_kind!r}. Set device_kind to one of "
            f"{', '.join(map(repr, _VMEM_MIB))}, or pass interpret=True to run without a TPU"
        )
    return _VMEM_MIB[device_kind] * MIB * 3 // 4


def blocks_for(slots: int, layout: PoolLayout) -> int:
    """Count the blocks that cover about `slots` slots, and fill whole registers of scores if they can."""
    size = layout.paging.block_size
    unit = LANES // math.gcd(size, LANES)
    blocks = max(slots // size, 1)
    return min(blocks // unit * unit or blocks, round_up(layout.paging.max_blocks_per_row, unit))


def heads_for(limit: int, layout: PoolLayout) -> int:
    """Return the largest divisor of the number of KV heads up to `limit`."""
    return max(n for n in range(1, limit + 1) if layout.spec.num_kv_heads % n == 0)


def _shrunk(tile: Tile, layout: PoolLayout, vmem: int) -> Tile:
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


def check_fits(tiles: Tiles, layout: PoolLayout, vmem: int) -> None:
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
