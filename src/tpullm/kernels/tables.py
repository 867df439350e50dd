"""Block tables for attention, which are padded to the longest sequence that the engine allows."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int32

from tpullm.batch.inputs import Ragged, padded
from tpullm.kernels.contract import Paging

MOST_SENT_WHOLE = 2**15
"""A table of up to this many entries is cheaper to send than to pad with a program of its own."""
_SHORT_ROW_BLOCKS, _FEWEST_ROWS = 128, 32
"""The shortest message has room for this many blocks a row, and for at least this many rows."""


def padded_tables(ragged: Ragged, paging: Paging, *shape: int) -> Int32[np.ndarray, "..."]:
    """Pad the block tables to `shape`, which is rows, any axes of size 1, and blocks.

    `prepare` must return the result untouched. It may be a `LiveTables`, and `attend` still gets the array.
    """
    if paging.pads_tables_on_device and math.prod(shape) > MOST_SENT_WHOLE:
        return LiveTables(ragged.block_tables, shape)  # type: ignore[return-value]
    return padded(ragged.block_tables, shape[0], shape[-1]).reshape(shape)


@dataclass(frozen=True, eq=False)
class LiveTables:
    """Stands for padded block tables. Only the rows' own blocks cross to the device, which pads them.

    The shortest message crosses with a pass's other inputs. A longer one takes a program of its own, whose
    call costs about 0.4 ms beside an H100.
    """

    tables: Int32[np.ndarray, "rows blocks"]
    shape: tuple[int, ...]
    dtype = np.dtype(np.int32)

    @cached_property
    def message(self) -> Int32[np.ndarray, "words"]:
        """Return each row's number of blocks, and then all the blocks. A row's last zeros are left out."""
        ends = np.arange(1, self.tables.shape[1] + 1, dtype=np.int32)
        counts = (ends * (self.tables != 0)).max(axis=1, initial=0)
        words = np.concatenate([padded(counts, self.shape[0]), self.tables[ends <= counts[:, None]]])
        return padded(words, next(size for size in message_sizes(self.shape) if size >= len(words)))

    @property
    def is_short(self) -> bool:
        return len(self.message) == message_sizes(self.shape)[0]

    @property
    def short_message(self) -> Int32[np.ndarray, "words"]:
        """The message if it is the shortest, and otherwise that of empty tables."""
        return self.message if self.is_short else np.zeros(message_sizes(self.shape)[0], np.int32)


def message_sizes(shape: tuple[int, ...]) -> list[int]:
    """List the sizes that messages are padded to. Each has a small program, so they are far apart."""
    sizes, longest = [_SHORT_ROW_BLOCKS * max(shape[0], _FEWEST_ROWS)], shape[0] + math.prod(shape)
    while sizes[-1] < longest:
        sizes.append(min(4 * sizes[-1], longest))
    return sizes


def expand_tables(message: Int[Array, "words"], shape: tuple[int, ...]) -> Int[Array, "..."]:
    """Make the padded tables from a `LiveTables.message`, on the device."""
    counts, width = message[: shape[0]], shape[-1]
    blocks, starts = jnp.pad(message[shape[0] :], (0, width)), jnp.cumsum(counts) - counts
    rows = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(blocks, start, width))(starts)
    return jnp.where(jnp.arange(width) < counts[:, None], rows, 0).reshape(shape)
