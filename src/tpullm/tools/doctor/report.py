"""Checks every kernel on the device at hand and times the engine there, in a report to paste into a bug."""

import platform
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpullm.base.installation import installation_problems
from tpullm.config import EngineConfig
from tpullm.errors import TpullmError
from tpullm.executor.build import compute_dtype
from tpullm.executor.devices import choose_devices
from tpullm.kernels import checks
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.selector import choose_backend, fault_in
from tpullm.kernels.states import ConvSpec, DeltaSpec, KdaSpec, MambaSpec
from tpullm.tools.doctor import timing
from tpullm.weights.config import ModelConfig

_PACKAGES = ("tpullm", "jax", "jaxlib", "flax")
_ACCELERATOR_PACKAGES = (
    "libtpu",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "cuda-bindings",
    "nvidia-cuda-nvrtc",
)
_FLOAT32, _FP8, _UINT8 = map(jnp.dtype, ("float32", "float8_e4m3fn", "uint8"))


def print_info(kernels: str = "auto") -> list[str]:
    """Print the versions, the devices and the kernels, and return what is wrong with the installation."""
    lines = {name: metadata.version(name) for name in _PACKAGES}
    lines |= {
        name: found.version for name in _ACCELERATOR_PACKAGES for found in metadata.distributions(name=name)
    }
    lines["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    problems = installation_problems(jax.config.values["jax_platforms"])
    for name, value in [*lines.items(), *(("PROBLEM", problem) for problem in problems)]:
        _print(name, value)  # before JAX starts, which may fail
    kinds = Counter(device.device_kind for device in jax.devices())
    _print("devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    _print("kernels", choose_backend(kernels, "auto", jax.local_devices()[0]).name)
    return problems


def examine(options: Mapping[str, Any]) -> None:
    """`options` are those of `Engine`. Raise TpullmError, after the whole report, if anything is wrong."""
    config = EngineConfig(**options)
    faults = print_info(config.kernels)
    device = choose_devices(config.tensor_parallel_size)[0]
    backend = choose_backend(config.kernels, "auto", device)
    model = timing.model_for(device, config.tensor_parallel_size)
    dtype = compute_dtype(config.dtype, ModelConfig(model), device)

    cases = [
        case
        for case in cases_of_each_kind(dtype, backend.tuning.block_size)
        if case.operation in backend.kernels
    ]
    print("\nEach kernel against its XLA form:" if cases else "\nThese kernels are the XLA forms themselves.")
    for case in cases:
        fault = fault_in(backend, case, device)
        print(f"  FAILED  {case}: {fault}" if fault else f"  ok      {case}", flush=True)
        faults += [fault] if fault else []

    if backend.is_emulated:
        print("\nNothing was timed, since these kernels are only emulated here.")
    else:
        print()
        for line in timing.measure(model, options, dtype, device):
            print(line, flush=True)
    if faults:
        raise TpullmError(f"the report above shows {len(faults)} fault{'s' * (len(faults) > 1)}")


def cases_of_each_kind(dtype: np.dtype, block_size: int) -> Iterator[checks.Case]:
    """Yield a case of each kind, with the head sizes and the formats of published models."""
    for spec, kv_dtype in [
        (AttentionSpec(8, 2, 128, 0.09), dtype),
        (AttentionSpec(8, 2, 128, 0.09, chunk=128), _FP8),
        (AttentionSpec(8, 1, 64, 0.125, window=128), dtype),
        (AttentionSpec(2, 1, 256, 0.06, soft_cap=3.0, bidirectional=16), dtype),
        (AttentionSpec(4, 1, 576, 0.04, latent=512), dtype),
    ]:
        yield checks.AttentionCase(spec, dtype, kv_dtype, block_size)
    yield checks.AttentionCase(AttentionSpec(2, 2, 64, 0.125), _FLOAT32, _FLOAT32, block_size)
    yield checks.MatmulCase(dtype, 1024, np.dtype(np.int8), 8, _FLOAT32, int8_activations=True)
    yield checks.MatmulCase(dtype, 1024, _FP8, 8, _FLOAT32)
    yield checks.MatmulCase(dtype, 1024, _FP8, 8, _FLOAT32, 128)
    yield checks.MatmulCase(dtype, 1024, _UINT8, 4, jnp.dtype("bfloat16"), 32, int8_activations=True)
    yield checks.MatmulCase(dtype, 1024, _UINT8, 4, _FLOAT32, 128, has_zeros=True)
    yield checks.MatmulCase(dtype, 1024, _UINT8, 8, _FLOAT32, 128, has_zeros=True)
    yield checks.MatmulCase(dtype, 2880, _UINT8, 4, _UINT8, 32, stacked=True)
    yield checks.MatmulCase(dtype, 768, dtype, stacked=True)
    yield checks.DenseAttentionCase(AttentionSpec(4, 2, 128, 0.09), dtype)
    yield checks.NormCase(dtype)
    yield checks.AdapterCase(16)
    yield checks.DeltaCase(DeltaSpec(2, 2, 128, 128, 4, 1e-6))
    yield checks.KdaCase(KdaSpec(2, 1, 128, 128, 4, 1e-5))
    yield checks.MambaCase(MambaSpec(2, 4, 128, 64, 4))
    yield checks.ConvCase(ConvSpec(1024, 3))
    yield checks.SamplingCase()


def _print(name: str, value: str) -> None:
    print(f"{name:8} {value}", flush=True)
