"""Accelerators that are described rather than attached. Their compilers run on any x86 Linux machine."""

import importlib.util
import os

import jax
from jax.experimental import topologies

from tpullm.base.arguments import config_check
from tpullm.base.installation import libtpu_requirement
from tpullm.errors import ConfigError
from tpullm.kernels.cuda.cards import GPUS
from tpullm.tools.compile.fit import COMPILE_ONLY_ENVIRONMENT
from tpullm.tools.compile.reports import LIBTPU_VARIABLE


def wants_compiler() -> bool:
    """A folder that was named and lacks libtpu is an error, and no reason to do without."""
    return bool(os.environ.get(LIBTPU_VARIABLE)) or importlib.util.find_spec("libtpu") is not None


def described_devices(topology: str) -> list[jax.Device]:
    """Return the devices of a slice such as "v6e:2x4", which can be compiled for but not run on."""
    wrong = [
        f"{name}={value}"
        for name, value in COMPILE_ONLY_ENVIRONMENT.items()
        if not os.environ.get(name) or (name != "TPU_ACCELERATOR_TYPE" and os.environ[name] != value)
    ]
    if wrong:
        raise ConfigError(f"to compile for a described TPU, set {' '.join(wrong)} before JAX is imported")
    if importlib.util.find_spec("libtpu") is None:
        raise ConfigError(
            "compiling for a TPU needs libtpu. Run `pip install --no-deps --target DIR "
            f"'{libtpu_requirement()}'` and set {LIBTPU_VARIABLE}=DIR, "
            "which keeps it away from your everyday JAX."
        )
    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices)
    except jax.errors.JaxRuntimeError as error:
        raise ConfigError(
            f"libtpu could not describe {topology!r} (a topology looks like 'v6e:2x4'): {error}"
        ) from error


def described_gpus(name: str, count: int = 1) -> list[jax.Device]:
    """Return cards such as "h100", which can be compiled for but not run on. It needs JAX's CUDA plugin."""
    config_check.choice("gpu", name, list(GPUS))
    gpu = GPUS[name]
    major, minor = divmod(gpu.card.capability, 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    reserved_shared_bytes = 1024 if major >= 8 else 0
    figures = {
        "name": f'"{gpu.device_kind}"',
        "core_count": gpu.card.num_sms,
        "clock_rate_ghz": gpu.clock_ghz,
        "fpus_per_core": 128,
        "device_memory_size": gpu.memory_gib * 2**30,
        "memory_bandwidth": int(gpu.bandwidth),
        "l2_cache_size": gpu.l2_mib * 2**20,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": gpu.card.shared_bytes,
        "shared_memory_per_core": gpu.card.shared_bytes + reserved_shared_bytes,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": gpu.threads_per_sm,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{major: {major} minor: {minor} {features}}}",
        **dict.fromkeys(["driver_version", "runtime_version", "compile_time_toolkit_version"], '"13.0.0"'),
        "dnn_version": '"9.12.0"',
    }
    fields = " ".join(f"{key}: {value}" for key, value in figures.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{gpu.device_kind}" '
        f"dnn_version_info {{major: 9 minor: 12}} gpu_device_info {{{fields}}}"
    )
    try:
        topology = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{count}")
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        raise ConfigError(
            f"compiling for a GPU needs JAX's CUDA plugin, though no card; 'tpullm[cuda]' brings it ({error})"
        ) from None
    return list(topology.devices)
