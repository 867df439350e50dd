"""Chooses the backend that `kernels` and `attention_backend` ask for, and that works on its device."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import jax
from jax.sharding import AbstractDevice

from tpullm.base.arguments import config_check
from tpullm.base.progress import progress
from tpullm.errors import ConfigError
from tpullm.kernels.backend import GPU_XLA, TPU_TUNING, Backend
from tpullm.kernels.checks import Case
from tpullm.kernels.contract import AttentionBackend, extensions_of
from tpullm.kernels.cpu.backend import CpuBackend, NativeBackend
from tpullm.kernels.cpu.library import Unavailable, open_library
from tpullm.kernels.cuda.cards import OLDEST_CAPABILITY, Card
from tpullm.kernels.xla.reference import ReferenceAttention

Device: TypeAlias = jax.Device | AbstractDevice
_ATTENTION_NAMES = ["auto", "native", "cuda", "pallas", "xla", "reference"]
_REPORT = "Please report this, with what `tpullm doctor` prints"


def choose_backend(kernels: str, attention_backend: object, device: Device) -> Backend:
    """Return the first choice, which has not been tried on the device."""
    return backends_to_try(kernels, attention_backend, device)[0]


def backends_to_try(kernels: str, attention_backend: object, device: Device) -> list[Backend]:
    """List the backends that the options allow, the fastest first."""
    backends = _defaults(device) if kernels == "auto" else [_named("kernels", kernels, device)]
    if attention_backend == "auto":
        return backends
    attention, its_kernels = _attention(attention_backend, device)
    return [
        backend if attention == backend.attention else backend.with_attention(attention, its_kernels)
        for backend in backends
    ]


def first_working(backends: Sequence[Backend], cases: Iterable[Case], device: jax.Device | None) -> Backend:
    """Return the first backend that passes the cases, and warn of any before it, or raise ConfigError.

    Without a device to run them on, a backend is only asked whether it takes such layers.
    """
    cases, faults = list(cases), []
    for backend in backends:
        if fault := _first_fault(backend, cases, device):
            faults.append(fault)
            continue
        if faults:
            _warn_once(
                f"tpullm runs on {backend.name}, which is slower than {backends[0].name}, because {faults[0]}"
            )
        return backend
    raise ConfigError(f"the engine cannot run on {backends[-1].name}, because {faults[-1]}")


def _first_fault(backend: Backend, cases: Sequence[Case], device: jax.Device | None) -> str | None:
    cases = [case for case in cases if case.operation in backend.kernels]
    with progress("Checking kernels", len(cases), "case", show=device is not None) as bar:
        for case in cases:
            if fault := fault_in(backend, case, device):
                return fault
            bar.update()
    return None


def fault_in(backend: Backend, case: Case, device: jax.Device | None) -> str | None:
    """Say what is wrong with a backend's kernel for this case, if anything is."""
    try:
        case.require_support(backend)
        difference = device and _difference(backend, case, device)
    except ConfigError as error:
        return str(error)
    except Exception as error:  # each compiler and driver has errors of its own
        reason = f"{type(error).__name__}: {str(error)[:500]}"
        return f"its kernel for {case} could not be built or run ({reason}). {_REPORT}"
    return difference and f"its kernel for {case} is wrong on this device: {difference}. {_REPORT}"


@cache
def _difference(backend: Backend, case: Case, device: jax.Device) -> str | None:
    return case.difference(backend, device)


def _defaults(device: Device) -> list[Backend]:
    xla = _xla(device)
    if device.platform == "tpu":
        pallas = _named("kernels", "pallas", device)
        attention_alone = xla.with_attention(pallas.attention, pallas.kernels)
        return [pallas, replace(attention_alone, name="pallas (attention) and xla"), xla]
    if device.platform == "cpu":
        try:
            return [NativeBackend.of(open_library())]
        except Unavailable as reason:
            _warn_once(f"tpullm runs on XLA, which is slower than its native CPU kernels, because {reason}")
    card = Card.of(device)
    return [_cuda(card), xla] if card and card.capability >= OLDEST_CAPABILITY else [xla]


def _attention(wanted: object, device: Device) -> tuple[AttentionBackend, frozenset[str]]:
    """Return an attention back end, and the kernels of the backend that it comes from."""
    if isinstance(wanted, AttentionBackend) and not isinstance(wanted, type):
        extensions_of(wanted)
        return wanted, frozenset()
    config_check.choice("attention_backend, unless it is a back-end object,", wanted, _ATTENTION_NAMES)
    if wanted == "reference":
        return ReferenceAttention(), frozenset()
    backend = _named("attention_backend", str(wanted), device)
    return backend.attention, backend.kernels


def _named(option: str, name: str, device: Device) -> Backend:
    if name == "xla":
        return _xla(device)
    platform, on_cpu = device.platform, device.platform == "cpu"
    if name == "pallas" and platform in ("tpu", "cpu"):
        from tpullm.kernels.pallas.backend import PallasBackend  # only its users wait for Pallas's import

        return PallasBackend.of(None if on_cpu else device.device_kind, tuning=_xla(device).tuning)
    if name == "cuda" and on_cpu:
        return _cuda(None)
    if name == "cuda" and (card := Card.of(device)) and card.capability >= OLDEST_CAPABILITY:
        return _cuda(card)
    if name == "native" and on_cpu:
        try:
            return NativeBackend.of(open_library())
        except Unavailable as reason:
            raise ConfigError(f"{option}='native' needs the compiled CPU kernels, but {reason}") from None
    devices = {"native": "CPUs", "pallas": "TPUs", "cuda": "NVIDIA cards from the T4 on"}[name]
    raise ConfigError(
        f"{option}={name!r} is for {devices}, and this engine runs on a {platform.upper()} "
        f"({device.device_kind}); leave it out"
    )


def _cuda(card: Card | None) -> Backend:
    from tpullm.kernels.cuda.backend import CudaBackend  # as with Pallas, only its users import it

    return CudaBackend.of(card) if card else CudaBackend.emulated()


def _xla(device: Device) -> Backend:
    return {"cpu": CpuBackend(), "tpu": Backend(tuning=TPU_TUNING)}.get(device.platform, GPU_XLA)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
