"""What differs between CPUs, GPUs and TPUs, in one place."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import psutil

from tpullm.errors import ConfigError


@dataclass(frozen=True)
class Platform:
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    token_sizes: Sequence[int]
    """The sizes that a step's tokens are padded to. Past the last, they double."""
    probed_sizes: Sequence[int]
    """Those of them for a step with images, steering or hidden states, in which each layer is a program."""
    draw_sizes: Sequence[int]
    """The same for positions with logits. More than the last are taken in turns, which bounds memory."""
    attention_backend: str
    layers_per_program: Callable[[int], int] = lambda num_tokens: sys.maxsize
    """An accelerator needs a step to be one program, to overlap each layer's transfers with the one before.

    A CPU calls a program of a few layers in a loop, which compiles far sooner. Calls take time too, so a
    step of few tokens makes fewer.
    """
    compiler_options: Mapping[str, object] = field(default_factory=dict)
    longest_pass: int = sys.maxsize
    """A step of more tokens is run as several passes."""


_ACCELERATOR_TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048)
_ACCELERATOR_SIZES = (_ACCELERATOR_TOKENS, _ACCELERATOR_TOKENS[1::2], (8, 32, 128, 256))
TPU = Platform(256, 2048, 128, *_ACCELERATOR_SIZES, "pallas")
_PLATFORMS = {
    # A CPU's sizes start at 2 because XLA multiplies a single row far more slowly.
    "cpu": Platform(
        32,
        512,
        16,
        (2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512),
        (8, 32, 64, 128, 192, 256, 384, 512),
        (2, 4, 8, 16, 32),
        "xla",
        layers_per_program=lambda num_tokens: 32 if num_tokens <= 2 else 8 if num_tokens <= 32 else 1,
        compiler_options={
            "xla_cpu_prefer_vector_width": 512,
            "xla_backend_optimization_level": 1,
            "xla_cpu_enable_concurrency_optimized_scheduler": False,
        },
    ),
    "gpu": Platform(256, 2048, 16, *_ACCELERATOR_SIZES, "xla"),
    "tpu": TPU,
}


def platform_of(device: jax.Device) -> Platform:
    return _PLATFORMS.get(device.platform, _PLATFORMS["gpu"])


def sizes_up_to(sizes: Sequence[int], limit: int) -> list[int]:
    """The padded sizes that counts from 1 to `limit` need."""
    kept = [sizes[0]]
    while kept[-1] < limit:
        kept.append(sizes[len(kept)] if len(kept) < len(sizes) else 2 * kept[-1])
    return kept


def choose_devices(count: int) -> list[jax.Device]:
    """This host's own if it has enough, so that each host runs an engine of its own; else every host's."""
    if count <= jax.local_device_count():
        return jax.local_devices()[:count]
    if count != jax.device_count():
        raise ConfigError(
            f"tensor_parallel_size={count} must be at most this host's {jax.local_device_count()} devices, "
            f"or all {jax.device_count()} that JAX has. On a CPU, JAX_NUM_CPU_DEVICES gives virtual ones."
        )
    return jax.devices()


def free_bytes(devices: Sequence[jax.Device]) -> int:
    """What the fullest of these devices has left."""
    stats = [device.memory_stats() for device in devices]
    if all(stats):
        return min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)
    return psutil.virtual_memory().available // len(devices)
