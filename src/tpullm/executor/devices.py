"""Chooses an engine's devices, and describes their mesh."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractDevice, Mesh

from tpullm.base.arguments import config_check
from tpullm.base.installation import installation_problems
from tpullm.errors import ConfigError
from tpullm.kernels.operands import TENSOR

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


def device_of(mesh: Mesh) -> jax.Device | AbstractDevice:
    """Return one of a mesh's devices, which are all alike. An abstract mesh knows only their kind."""
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device
    assert device is not None
    return device


@cache
def warn_of_installation() -> None:
    """Say once what is wrong with it, before JAX starts a device and fails with a message of its own."""
    for problem in installation_problems(jax.config.values["jax_platforms"]):
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


def choose_devices(size: int, chosen: Sequence[object] | None = None, replicas: int = 1) -> list[jax.Device]:
    """Default to this host's devices, so that each host runs an engine, or if it lacks some to all."""
    count, wanted = size * replicas, "tensor_parallel_size"
    if replicas > 1:
        wanted = "data_parallel_size times tensor_parallel_size"
    if chosen is not None:
        devices = [device for device in chosen if isinstance(device, jax.Device)]
        if len(set(devices)) != len(chosen) or len({device.platform for device in devices}) != 1:
            raise config_check.refuse("devices", chosen, "a list of different jax.Device of one platform")
        if len(devices) != count:
            raise ConfigError(f"devices has {len(devices)} and {wanted} is {count}; they must agree")
        if all(device.process_index != jax.process_index() for device in devices):
            raise ConfigError("devices has none of this host's own")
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


def on_own_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Set aside the mesh of a caller's `jax.set_mesh`, which need not be the engine's."""

    @wraps(function)
    def shielded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if jax.sharding.get_abstract_mesh().empty:
            return function(*arguments, **keywords)
        with jax.set_mesh(None):
            return function(*arguments, **keywords)

    return shielded
