"""The process behind `compile_for_tpu` and `compile_for_gpu`. It takes its job and answers in JSON."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from jax.sharding import Mesh

from tpullm.base.arguments import config_check
from tpullm.bench import cost_model
from tpullm.config import EngineConfig
from tpullm.errors import TpullmError
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import mesh_of
from tpullm.text.images import load_image_processor
from tpullm.tools.compile.gpu import gpu_report
from tpullm.tools.compile.reports import Fit
from tpullm.tools.compile.topology import described_devices, described_gpus, wants_compiler
from tpullm.tools.compile.tpu import tpu_report
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import CONFIG_FILES, IMAGE_FILES

_REFUSED_OPTIONS = ("speculation", "devices", "data_parallel_size")
_OPTIONS = [option.name for option in fields(EngineConfig) if option.name not in _REFUSED_OPTIONS]


def run(platform: str, target: str, model: str, options: Mapping[str, Any]) -> Fit:
    config_check.names(f"compile_for_{platform}", options, _OPTIONS, {})
    if platform == "tpu":
        config, mesh = _on_slice(target, options)
    else:
        config = EngineConfig(**options)
        mesh = mesh_of(described_gpus(target, config.tensor_parallel_size))
    folder = locate(model, config.revision, weights=False, files=CONFIG_FILES + IMAGE_FILES)
    model_config = ModelConfig.read(folder, config.hf_overrides, config.language_model_only)
    images = None
    if "vision_config" in model_config:
        images = load_image_processor(folder, model_config, None, config.mm_processor_kwargs)
    report = tpu_report if platform == "tpu" else gpu_report
    return report(target, ModelSetup(model_config, config, mesh), images.max_tokens if images else 0)


def _on_slice(tpu: str, options: Mapping[str, Any]) -> tuple[EngineConfig, Mesh]:
    """Without libtpu, the mesh is abstract."""
    if wants_compiler():
        devices = described_devices(tpu)
        config = cost_model.slice_config(tpu, len(devices), options)
        return config, mesh_of(devices[: config.tensor_parallel_size])
    chip, count = cost_model.read_topology(tpu)
    config = cost_model.slice_config(tpu, count, options)
    return config, cost_model.abstract_mesh(chip, config.tensor_parallel_size)


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(run(*json.loads(sys.argv[1])))))
    except TpullmError as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}))
