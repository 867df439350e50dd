"""How much memory the devices have, and what to tell a user when it runs out."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax

from tpullm.base.resources import available_memory
from tpullm.errors import OutOfMemoryError, TpullmError

_SMALLER_POOL = "build the engine with a lower gpu_memory_utilization or fewer num_blocks"
LOADING = (
    "while the model was loading; close other engines and free your own arrays, or use quantization, a "
    "larger tensor_parallel_size, a lower gpu_memory_utilization or fewer num_blocks"
)
NEW_POOL = f"while the KV pool was being made; free your own arrays and call again, or {_SMALLER_POOL}"
STEP = (
    f"while the model was running; free your own arrays and call again, or {_SMALLER_POOL}, or with a lower "
    "max_num_batched_tokens or max_num_seqs"
)
UPDATE = (
    "in update_weights, which holds the old weights and the new at once. The old ones stay; call it inside "
    f"`with engine.released_pool():`, or {_SMALLER_POOL}"
)
TRAINING = (
    "in the trainer; free your own arrays, lower max_tokens_per_pass, or use an adapter or a larger "
    "tensor_parallel_size"
)
_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|CUDA_ERROR_OUT_OF_MEMORY|Out of memory")
_ON_CHIP = re.compile(r"\b(vmem|smem|shared memory)\b", re.IGNORECASE)
"""A kernel that has too little of these gains nothing from a smaller pool."""


def free_bytes(devices: Sequence[jax.Device]) -> int:
    """Return what the fullest of these devices has left."""
    stats = [device.memory_stats() for device in devices]
    if all(stats):
        return min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)
    return available_memory() // len(devices)


def total_bytes(devices: Sequence[jax.Device]) -> int:
    """Return what JAX may use of the smallest. That is 75% of a GPU by default, and what a host has free."""
    stats = [device.memory_stats() for device in devices]
    return min(stat["bytes_limit"] for stat in stats) if all(stats) else free_bytes(devices)


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turn a device's failure to allocate into an OutOfMemoryError. It also serves as a decorator."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either
        first_line = str(error).partition("\n")[0]
        if not _EXHAUSTED.search(first_line) or _ON_CHIP.search(first_line):
            raise
        # A notebook keeps the last traceback, whose frames would keep the arrays that were made so far.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, TpullmError):
            raise
        raise OutOfMemoryError(f"the device ran out of memory {advice}. It said: {first_line}") from error
