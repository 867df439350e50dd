"""Chooses the backend that an engine's `kernels` and `attention_backend` ask for."""

import warnings
from functools import cache

from jax.sharding import AbstractDevice

from tpullm.base.arguments import config_check
from tpullm.errors import ConfigError
from tpullm.kernels.backend import TPU_TUNING, XLA, Backend
from tpullm.kernels.contract import AttentionBackend, extensions_of
from tpullm.kernels.cpu.backend import CpuBackend, NativeBackend
from tpullm.kernels.cpu.library import Unavailable, open_library
from tpullm.kernels.xla.reference import ReferenceAttention

_ATTENTION_NAMES = ["auto", "native", "pallas", "xla", "reference"]


def choose_backend(kernels: str, attention_backend: object, device: AbstractDevice) -> Backend:
    backend = _default(device) if kernels == "auto" else _named("kernels", kernels, device)
    if attention_backend == "auto":
        return backend
    attention = _attention(attention_backend, device)
    return backend if attention == backend.attention else backend.with_attention(attention)


def _default(device: AbstractDevice) -> Backend:
    if device.platform == "tpu":  # no TPU compiler has seen the other Pallas kernels
        attention = _attention("pallas", device)
        return Backend(name="pallas (attention) and xla", attention=attention, tuning=TPU_TUNING)
    if device.platform == "cpu":
        try:
            return NativeBackend.of(open_library())
        except Unavailable as reason:
            _warn_once(f"tpullm runs on XLA, which is slower than its native CPU kernels, because {reason}")
    return _xla(device)


def _attention(wanted: object, device: AbstractDevice) -> AttentionBackend:
    if isinstance(wanted, AttentionBackend) and not isinstance(wanted, type):
        extensions_of(wanted)
        return wanted
    config_check.choice("attention_backend, unless it is a back-end object,", wanted, _ATTENTION_NAMES)
    if wanted == "reference":
        return ReferenceAttention()
    return _named("attention_backend", str(wanted), device).attention


def _named(option: str, name: str, device: AbstractDevice) -> Backend:
    if name == "xla":
        return _xla(device)
    if name == "pallas":
        from tpullm.kernels.pallas.backend import PallasBackend  # only its users wait for Pallas's import

        chip = device.device_kind if device.platform == "tpu" else None
        return PallasBackend.of(chip, tuning=_xla(device).tuning)
    if device.platform != "cpu":
        platform = device.platform.upper()
        raise ConfigError(f"{option}='native' is for CPUs, and this engine runs on a {platform}")
    try:
        return NativeBackend.of(open_library())
    except Unavailable as reason:
        raise ConfigError(f"{option}='native' needs the compiled CPU kernels, but {reason}") from None


def _xla(device: AbstractDevice) -> Backend:
    return {"cpu": CpuBackend(), "tpu": Backend(tuning=TPU_TUNING)}.get(device.platform, XLA)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
