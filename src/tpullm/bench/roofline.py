"""Estimates a step's time on a TPU slice from the chips' published peaks. Nothing is measured."""

import os
from dataclasses import replace
from typing import Any

from tpullm.base.arguments import config_check as check
from tpullm.bench.simulator import StepTime
from tpullm.config import DTYPE_OPTIONS, GIB
from tpullm.errors import ConfigError
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import CONFIG_FILES

MODEL_OPTIONS = ("revision", "hf_overrides", *DTYPE_OPTIONS, "tensor_parallel_size")


def roofline(model: str | os.PathLike[str], tpu: str, **options: Any) -> StepTime:
    """Return a step-time model of `model` on a topology such as "v6e:2x4", from config.json alone.

    `options` are those of `Engine` that decide the weights and the cache. The model is split over all the
    devices unless `tensor_parallel_size` says otherwise, and the KV pool takes the memory that is left.
    """
    # These import JAX, which the simulator does without.
    from tpullm.bench.cost_model import CostModel, Roofline, abstract_mesh, read_topology, slice_config
    from tpullm.executor.build import ModelSetup

    chip, num_devices = read_topology(tpu)
    if not isinstance(model, (str, os.PathLike)):
        raise check.refuse("model", model, "a hub id or a folder")
    check.names("roofline", options, MODEL_OPTIONS, {})
    config = slice_config(tpu, num_devices, options)
    folder = locate(model, config.revision, weights=False, files=CONFIG_FILES)
    mesh = abstract_mesh(chip, config.tensor_parallel_size)
    setup = ModelSetup(ModelConfig.read(folder, config.hf_overrides), config, mesh)
    if setup.weight_bytes >= 0.9 * chip.memory:  # the engine leaves the last tenth to activations
        raise ConfigError(
            f"the weights take {setup.weight_bytes / GIB:.1f} GiB a device, which leaves no room for KV in "
            f"{chip.memory / GIB:.1f} GiB; use quantization or a larger slice"
        )
    limits = replace(setup.fit_pool(int(chip.memory)), token_sizes=tuple(setup.backend.tuning.token_sizes))
    basis = f"ESTIMATE from the peak rates of {mesh.size} devices of {tpu}; not measured"
    return Roofline(limits, basis, chip, mesh.size, CostModel.of(setup))
