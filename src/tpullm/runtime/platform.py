"""What differs between CPUs, GPUs and TPUs, in one place."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractDevice, Mesh

from tpullm.base.arguments import config_check
from tpullm.base.resources import available_memory
from tpullm.boundary.drafts import TOKEN_COST_ON_CPU
from tpullm.errors import ConfigError
from tpullm.layers.sharding import TENSOR

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


def device_of(mesh: Mesh) -> AbstractDevice:
    """The kind of a mesh's devices."""
    device = mesh.abstract_mesh.abstract_device
    assert device is not None
    return device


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


def choose_devices(size: int, given: Sequence[object] | None = None, replicas: int = 1) -> list[jax.Device]:
    """By default this host's own if it has enough, so that each host runs an engine; else every host's."""
    count, wanted = size * replicas, "tensor_parallel_size"
    if replicas > 1:
        wanted = "data_parallel_size times tensor_parallel_size"
    if given is not None:
        devices = _checked_devices(count, given, wanted)
    elif count <= jax.local_device_count():
        devices = jax.local_devices()[:count]
    elif count == jax.device_count():
        devices = jax.devices()
    else:
        raise ConfigError(
            f"{wanted}={count} must be at most this host's {jax.local_device_count()} devices, "
            f"or all {jax.device_count()} that JAX has. On a CPU, JAX_NUM_CPU_DEVICES gives virtual ones."
        )
    if replicas > 1 and any(device.process_index != jax.process_index() for device in devices):
        raise ConfigError("data_parallel_size cannot span hosts; give each host an engine of its own")
    return devices


def _checked_devices(count: int, given: Sequence[object], wanted: str) -> list[jax.Device]:
    devices = [device for device in given if isinstance(device, jax.Device)]
    if len(set(devices)) != len(given) or len({device.platform for device in devices}) != 1:
        raise config_check.refuse("devices", given, "a list of different jax.Device of one platform")
    if len(devices) != count:
        raise ConfigError(f"devices has {len(devices)} and {wanted} is {count}; they must agree")
    if all(device.process_index != jax.process_index() for device in devices):
        raise ConfigError("devices has none of this host's own")
    return devices


def on_own_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Sets aside the mesh of a caller's `jax.set_mesh`, which need not be the engine's."""

    @wraps(function)
    def shielded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if jax.sharding.get_abstract_mesh().empty:
            return function(*arguments, **keywords)
        with jax.set_mesh(None):
            return function(*arguments, **keywords)

    return shielded


def free_bytes(devices: Sequence[jax.Device]) -> int:
    """What the fullest of these devices has left."""
    stats = [device.memory_stats() for device in devices]
    if all(stats):
        return min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)
    return available_memory() // len(devices)
