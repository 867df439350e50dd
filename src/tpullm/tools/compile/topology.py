"""TPUs that are described rather than attached: libtpu compiles for them on any machine."""

import importlib.metadata
import importlib.util
import os

import jax
from jax.experimental import topologies

from tpullm.errors import ConfigError
from tpullm.tools.compile.fit import COMPILE_ONLY_ENVIRONMENT, LIBTPU_VARIABLE


def libtpu_requirement() -> str:
    """Return the pip requirement for the libtpu that this JAX pins."""
    requirements = importlib.metadata.requires("jax") or ()
    return next(line.partition(";")[0] for line in requirements if line.startswith("libtpu"))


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
