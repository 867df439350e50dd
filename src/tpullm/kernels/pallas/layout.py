"""How the pool and a step's tokens are laid out for the kernel.

A DMA may start at any row only of an array that is 32 bits deep and 128 lanes wide. Rows of a step
start at any token, so queries, new K and V, and outputs all travel as *planes* of that kind.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpullm.kernels.contract import AttentionSpec, Paging

LANES = 128


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


@dataclass(frozen=True)
class Layout:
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
        return jax.ShapeDtypeStruct(
            (self.paging.num_blocks, *self.slots_shape(self.paging.block_size)), self.bits
        )

    def slots_shape(self, count: int) -> tuple[int, int, int, int]:
        return self.spec.num_kv_heads, self.slot_width // LANES, count, LANES

    def pack_queries(
        self, q: Float[Array, "tokens heads head_dim"], spare: int
    ) -> Float32[Array, "kv_heads planes rows 128"]:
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

    def unpack_outputs(
        self, out: Float32[Array, "kv_heads planes rows 128"], num_tokens: int
    ) -> Float32[Array, "tokens heads value_dim"]:
        spec, first = self.spec, self.operand_width - self.head_width
        out = out[:, :, : num_tokens * spec.group].reshape(*out.shape[:2], num_tokens, spec.group, LANES)
        out = out.transpose(2, 0, 3, 1, 4).reshape(num_tokens, spec.num_heads, -1)
        return out[..., first : first + spec.value_dim]


def _padded(x: Shaped[Array, "tokens heads head_dim"], spare: int, width: int) -> Shaped[Array, "_ heads _"]:
    return jnp.pad(x, ((0, spare), (0, 0), (0, width - x.shape[-1])))
