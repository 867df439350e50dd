"""The kernels and the attention back end that an engine's options ask for."""

import warnings
from collections.abc import Iterable
from functools import cache

import jax
from jax.sharding import AbstractDevice

from tpullm.base.arguments import config_check
from tpullm.errors import ConfigError
from tpullm.executor.devices import device_of, mesh_of
from tpullm.kernels.backend import XLA, Backend
from tpullm.kernels.contract import AttentionBackend, AttentionSpec, check_optional_members, serves
from tpullm.kernels.cpu.library import Unavailable, open_library
from tpullm.kernels.cpu.native import NativeBackend
from tpullm.kernels.reference import ReferenceAttention

_BACKENDS = ["auto", "native", "pallas", "xla", "reference"]


def choose_kernels(wanted: str, device: AbstractDevice) -> Backend:
    if wanted == "native":
        return _native("kernels='native'", device)
    if wanted == "pallas":
        return _all_pallas(device)
    if wanted == "auto" and device.platform == "tpu":
        return Backend("pallas (attention) and xla", _pallas(device))
    if wanted == "auto" and device.platform == "cpu":
        try:
            return NativeBackend.of(open_library())
        except Unavailable as reason:
            _say_once(f"tpullm runs on XLA, which is slower than its native CPU kernels, because {reason}")
    return XLA


def choose_backend(wanted: object, kernels: Backend, device: AbstractDevice) -> AttentionBackend:
    if isinstance(wanted, AttentionBackend) and not isinstance(wanted, type):
        check_optional_members(wanted)
        return wanted
    config_check.choice("attention_backend, unless it is a back-end object,", wanted, _BACKENDS)
    match wanted:
        case "native":
            return _native("attention_backend='native'", device).attention
        case "pallas":
            return _pallas(device)
        case "xla":
            return XLA.attention
        case "reference":
            return ReferenceAttention()
    return kernels.attention


def check_serves(backend: AttentionBackend, specs: Iterable[object]) -> None:
    if any(isinstance(spec, AttentionSpec) and spec.latent for spec in specs) and not serves(
        backend, "latent"
    ):
        raise ConfigError(
            f"this model has latent attention, and the attention_backend {type(backend).__name__} does not "
            "list 'latent' among its extensions; use one of the built-in back ends"
        )


def describe(kernels: Backend, backend: AttentionBackend) -> str:
    """For `engine.kernels`."""
    return kernels.name if backend == kernels.attention else f"{kernels.name}, with {type(backend).__name__}"


def devices_and_kernels() -> tuple[list[str], str]:
    """The kind of each of JAX's devices, and the kernels that an engine would choose."""
    kernels = choose_kernels("auto", device_of(mesh_of(jax.local_devices()[:1])))
    return [device.device_kind for device in jax.devices()], kernels.name


def _native(option: str, device: AbstractDevice) -> Backend:
    if device.platform != "cpu":
        raise ConfigError(f"{option} is for CPUs, and this engine runs on a {device.platform.upper()}")
    try:
        return NativeBackend.of(open_library())
    except Unavailable as reason:
        raise ConfigError(f"{option} needs the compiled CPU kernels, but {reason}") from None


def _pallas(device: AbstractDevice) -> AttentionBackend:
    from tpullm.kernels.pallas import PallasAttention  # importing Pallas takes time, so only its users wait

    if device.platform == "tpu":
        return PallasAttention(interpret=False, device_kind=device.device_kind)
    return PallasAttention(interpret=True)


def _all_pallas(device: AbstractDevice) -> Backend:
    """With those that "auto" leaves out, because no TPU compiler has seen them."""
    from tpullm.kernels.pallas.suite import PallasBackend

    return PallasBackend.of(device.device_kind if device.platform == "tpu" else None)


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
