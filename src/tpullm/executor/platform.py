"""What differs between CPUs, GPUs and TPUs, in one place."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jax.sharding import AbstractDevice

from tpullm.batch.drafts import TOKEN_COST_ON_CPU


@dataclass(frozen=True)
class Platform:
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    token_sizes: Sequence[int]
    """The sizes that a step's tokens are padded to. Past the last, they double."""
    probed_sizes: Sequence[int]
    """Those of them for a step with images, steering or hidden states, which has programs of its own."""
    draw_sizes: Sequence[int]
    """The same for positions with logits. More than the last are taken in turns, which bounds memory."""
    layers_per_program: Callable[[int], int] = lambda num_tokens: sys.maxsize
    """One program for all lets an accelerator overlap each layer's transfers with the one before.

    Calling a program of a few layers in a loop compiles far sooner. Calls take time too, so on a CPU a
    step of few tokens makes fewer.
    """
    probes_each_layer: bool = True
    """In such a loop, a probed step calls a layer at a time, and so shares its programs with plain steps."""
    compiler_options: Mapping[str, object] = field(default_factory=dict)
    longest_pass: int = sys.maxsize
    """A step of more tokens is run as several passes."""
    stops_early: bool = True
    """A pass that only harvests activations skips the later layers, in a program of its own."""
    token_cost: float = 1 / 200
    """A token's arithmetic, as a share of the time that it takes to read the weights."""


CPU_COMPILER_OPTIONS: dict[str, object] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
_ACCELERATOR_TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048)
_ACCELERATOR_SIZES = (_ACCELERATOR_TOKENS, _ACCELERATOR_TOKENS[1::2], (16, 64, 128, 256))
_MOST_LAYERS, _STRETCHES = 48, range(8, 21)
TPU = Platform(256, 2048, 128, *_ACCELERATOR_SIZES)
_PLATFORMS = {
    # A CPU's sizes start at 2 because XLA multiplies a single row far more slowly.
    "cpu": Platform(
        32,
        512,
        16,
        (2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512),
        (8, 32, 64, 128, 192, 256, 384, 512),
        (2, 4, 8, 16, 32),
        layers_per_program=lambda num_tokens: 32 if num_tokens <= 2 else 8 if num_tokens <= 32 else 1,
        compiler_options=CPU_COMPILER_OPTIONS,
        token_cost=TOKEN_COST_ON_CPU,
    ),
    "gpu": Platform(256, 2048, 16, *_ACCELERATOR_SIZES),
    "tpu": TPU,
}
NATIVE_CPU = replace(
    _PLATFORMS["cpu"],
    # Padding costs the native kernels a copy and no arithmetic, so a few sizes do.
    token_sizes=(1, 8, 32, 128, 256, 512),
    probed_sizes=(8, 128, 512),
    draw_sizes=(1, 8, 32),
    layers_per_program=lambda num_tokens: sys.maxsize,
)


def platform_of(device: AbstractDevice) -> Platform:
    return _PLATFORMS.get(device.platform, _PLATFORMS["gpu"])


def for_depth(platform: Platform, num_layers: int) -> Platform:
    """A TPU runs a deep model in equal stretches, if it has any. Each should hide the next call."""
    lengths = [length for length in _STRETCHES if num_layers % length == 0]
    if platform is not TPU or num_layers <= _MOST_LAYERS or not lengths:
        return platform
    return replace(platform, layers_per_program=lambda num_tokens: lengths[-1], probes_each_layer=False)


def sizes_up_to(sizes: Sequence[int], limit: int) -> list[int]:
    """The padded sizes that counts from 1 to `limit` need."""
    kept = [sizes[0]]
    while kept[-1] < limit:
        kept.append(sizes[len(kept)] if len(kept) < len(sizes) else 2 * kept[-1])
    return kept
