"""Tries an accelerator's kernels on small cases of a model's own layers, before the engine relies on them."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.extend.backend import backends as started_clients
from jax.sharding import Mesh

from tpullm.config import EngineConfig
from tpullm.executor.devices import device_of
from tpullm.executor.sizes import modules_in
from tpullm.kernels import checks
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.selector import first_working
from tpullm.kernels.states import DeltaSpec
from tpullm.layers.decoder import Decoder
from tpullm.layers.latent import Expansion
from tpullm.layers.linear import Linear


def trusted_backend(
    backends: Sequence[Backend],
    model: Decoder,
    dtypes: tuple[np.dtype, np.dtype],
    config: EngineConfig,
    mesh: Mesh,
) -> Backend:
    """Return the first of `backends` that works. `dtypes` are the engine's and its KV cache's."""
    if not is_accelerator(mesh):
        return backends[0]
    block_size = config.block_size or backends[0].tuning.block_size
    cases = dict.fromkeys(_cases(model, *dtypes, block_size, config))
    return first_working(backends, cases, _attached_device(mesh))


def is_accelerator(mesh: Mesh) -> bool:
    """A CPU's kernels are tested wherever they are built, and it must start in seconds."""
    return device_of(mesh).platform != "cpu"


def _attached_device(mesh: Mesh) -> jax.Device | None:
    """Return None for devices that are only described."""
    if isinstance(mesh, Mesh) and mesh.devices.flat[0].client in started_clients().values():
        return mesh.local_devices[0]
    return None


def _cases(
    model: Decoder, dtype: np.dtype, kv_dtype: np.dtype, block_size: int, config: EngineConfig
) -> Iterator[checks.Case]:
    for layer in model.layers:
        if isinstance(layer.cache_spec, AttentionSpec):
            yield checks.AttentionCase(layer.cache_spec, dtype, kv_dtype, block_size)
        elif type(layer.cache_spec) is DeltaSpec:
            yield checks.DeltaCase(layer.cache_spec)
    for linear in modules_in(model, Linear):
        if (linear.form.bits or linear.form.stacked) and not isinstance(linear, Expansion):
            yield checks.MatmulCase.of(linear.form)
    if config.max_loras:
        yield checks.AdapterCase(config.max_lora_rank)
    yield checks.NormCase(dtype)
    yield checks.SamplingCase()
