"""What an attention back end is given and what it owes. Provisional.

An attention back end owns its cache layout, the write and the read. For each token of a step it stores K
and V in the token's slot, then attends over the positions of its sequence up to and including its own,
as they are stored. Scores and sums are float32. Slots that a sequence does not own, or has not yet
reached, may hold NaN, and so may another row's tokens: neither may change a row's result.

One axis of the cache runs over the blocks in order, so that the engine can copy a block.

A back end may serve more, and then names it in a set, `extensions`: a spec's "latent" and "bidirectional",
and "gaps", which is to take each token's lower bound from `Ragged.first_visible` after blocks were dropped.
"""

from dataclasses import dataclass, replace
from typing import Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32, Shaped

from tpullm.base.arguments import config_check, refuse_misspelt
from tpullm.batch.inputs import Ragged

Positions = TypeVar("Positions", np.ndarray, Array)
HostArrays = tuple[Int32[np.ndarray, "..."], ...]
EntryIndex = tuple[Int[Array, "..."], ...]
ByEntry = Int[Array, "kv_heads tokens"]
EXTENSIONS = frozenset({"latent", "bidirectional", "gaps"})
_LONGEST_REACH = 2**30
"""Positions are int32, which a config's window or chunk may overflow."""


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, as one device sees it. Query head `h` reads KV head `h // group`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    """A token sees this many positions, its own included."""
    chunk: int | None = None
    """A token sees only its own aligned stretch of this many positions."""
    soft_cap: float | None = None
    """Scaled scores become `soft_cap * tanh(score / soft_cap)`."""
    latent: int | None = None
    """A value is this many of its key's first numbers. Only keys are stored, and `v_scale` is `k_scale`."""
    bidirectional: int | None = None
    """The length of a stretch, such as an image, whose tokens see each other. `Ragged.ahead` says where."""

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def stored_parts(self) -> int:
        """2 for keys and values, or 1 for keys alone."""
        return 1 if self.latent else 2

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads

    def first_visible(self, position: Positions) -> Positions:
        """Return the first position that a token at `position` attends to."""
        first = position * 0 if self.chunk is None else position - position % min(self.chunk, _LONGEST_REACH)
        return first if self.window is None else first.clip(position - min(self.window, _LONGEST_REACH) + 1)

    def capped(self, scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return scores if self.soft_cap is None else self.soft_cap * jnp.tanh(scores / self.soft_cap)


@dataclass(frozen=True)
class Paging:
    """The KV pool's geometry and a step's limits, fixed for the life of an engine."""

    num_blocks: int
    block_size: int
    dtype: np.dtype
    """float32, bfloat16, float16 or float8_e4m3fn."""
    max_rows: int
    max_blocks_per_row: int
    pads_tables_on_device: bool = False
    """The engine sets it on an accelerator, for its own back ends alone. See `tables.padded_tables`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionParams:
    """A layer's learned values that attention itself needs."""

    sinks: Float[Array, "heads"] | None = None
    """For each head, one more score in the softmax, with no value."""
    k_scale: Float[Array, ""] | None = None
    """An fp8 cache stores `k / k_scale`, clipped to its range. None means 1."""
    v_scale: Float[Array, ""] | None = None


@runtime_checkable
class AttentionBackend(Protocol):
    @property
    def head_axis(self) -> int:
        """The cache's axis of KV heads, along which it is split between devices."""

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        """Return the type of one layer's cache. Raise ConfigError if the back end cannot serve it."""

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        """Build the arrays that `attend` needs, on the host, with tokens padded to `num_tokens`.

        Their shapes may depend on every argument but `ragged`, so that no step compiles anew.
        """

    def attend(
        self,
        cache: Shaped[Array, "..."],
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads value_dim"],
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: AttentionSpec,
        paging: Paging,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Shaped[Array, "..."]]:
        """Return the output, in `q`'s dtype, and the new cache. It runs under `jit`, with the cache donated.

        Padding tokens write nothing, and their output may be anything.
        """


class LocatesEntries(Protocol):
    """What the built-in back ends add for KV compression. They also honour `Ragged.floors`."""

    def entry_index(self, heads: ByEntry, slots: ByEntry, spec: AttentionSpec, paging: Paging) -> EntryIndex:
        """Return the index at which a cache has these entries, as [kv_heads, tokens, ...].

        The last axes, flattened, are a key and then a value, which may be padded to one length.
        The slot after the pool's last must be out of bounds.
        """


def extensions_of(attention_backend: AttentionBackend) -> frozenset[str]:
    """Return the extensions that it names. Raise ConfigError for a misspelling, which would be ignored."""
    refuse_misspelt(attention_backend, attributes=["extensions"])
    name = f"{type(attention_backend).__name__}.extensions"
    extensions = config_check.texts(name, getattr(attention_backend, "extensions", ()))
    for extension in extensions:
        config_check.choice(f"each of {name}", extension, sorted(EXTENSIONS))
    return frozenset(extensions)


def block_axis(attention_backend: AttentionBackend, spec: AttentionSpec, paging: Paging) -> int | None:
    """Find the cache's axis of blocks, if it has one: the only axis that grows with them, in proportion."""
    count = paging.num_blocks
    few = attention_backend.cache_type(spec, paging).shape
    more = attention_backend.cache_type(spec, replace(paging, num_blocks=2 * count)).shape
    axes = [axis for axis, size in enumerate(few) if more == (*few[:axis], 2 * size, *few[axis + 1 :])]
    return axes[0] if axes and few[axes[0]] % count == 0 else None


def to_stored(
    x: Float[Array, "*shape"], dtype: np.dtype, scale: Float[Array, ""] | None
) -> Float[Array, "*shape"]:
    """Convert K or V to what a cache of `dtype` holds."""
    if scale is not None:
        x = x.astype(jnp.float32) / scale
    if dtype.itemsize == 1:  # fp8 has no infinity: a plain cast would give NaN
        limit = float(jnp.finfo(dtype).max)
        x = jnp.clip(x, -limit, limit)
    return x.astype(dtype)
