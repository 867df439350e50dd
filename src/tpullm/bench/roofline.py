"""Estimates a step's time on a TPU slice from the chips' published peaks. Nothing is measured."""

import os
from dataclasses import replace
from typing import Any

from tpullm.base.arguments import config_check as check
from tpullm.bench.simulator import StepTime
from tpullm.config import DTYPE_OPTIONS
from tpullm.errors import ConfigError
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import CONFIG_FILES

MODEL_OPTIONS = ("revision", "hf_overrides", *DTYPE_OPTIONS, "tensor_parallel_size", "gpu_memory_utilization")


def roofline(model: str | os.PathLike[str], tpu: str, **options: Any) -> StepTime:
    """Return a step-time model of `model` on a topology such as "v6e:2x4", from config.json alone.

    `options` are those of `Engine` that decide the weights and the cache. The model is split over all the
    devices unless `tensor_parallel_size` says otherwise, and the KV pool is sized as an engine's is.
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
    try:
        limits = setup.fit_pool(int(chip.memory))
    except ConfigError as error:
        raise ConfigError(f"{tpu} has no room for KV beside this model: {error}") from None
    limits = replace(limits, token_sizes=tuple(setup.backend.tuning.token_sizes))
    basis = f"ESTIMATE from the peak rates of {mesh.size} devices of {tpu}; not measured"
    return Roofline(limits, basis, chip, mesh.size, CostModel.of(setup))
