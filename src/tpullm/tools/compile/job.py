"""The process behind `compile_for_tpu`. It takes its job as JSON, and prints the report or an error."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, fields

from tpullm.base.arguments import config_check
from tpullm.bench.chips import read_topology
from tpullm.bench.cost_model import abstract_mesh, slice_config
from tpullm.config import EngineConfig
from tpullm.errors import TpullmError
from tpullm.executor.devices import mesh_of
from tpullm.text.images import load_image_processor
from tpullm.tools.compile.ahead_of_time import report
from tpullm.tools.compile.fit import CompileReport
from tpullm.tools.compile.topology import described_devices, wants_compiler
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import CONFIG_FILES, IMAGE_FILES

_OPTIONS = [
    f.name for f in fields(EngineConfig) if f.name not in ("speculation", "devices", "data_parallel_size")
]


def run(model: str, tpu: str, options: Mapping[str, object]) -> CompileReport:
    devices = described_devices(tpu) if wants_compiler() else None
    count = len(devices) if devices else read_topology(tpu)[1]
    config_check.names("compile_for_tpu", options, _OPTIONS, {})
    config = slice_config(tpu, count, options)
    folder = locate(model, config.revision, weights=False, files=CONFIG_FILES + IMAGE_FILES)
    model_config = ModelConfig.read(folder, config.hf_overrides, config.language_model_only)
    images = None
    if "vision_config" in model_config:
        images = load_image_processor(folder, model_config, None, config.mm_processor_kwargs)
    size = config.tensor_parallel_size
    mesh = mesh_of(devices[:size]) if devices else abstract_mesh(read_topology(tpu)[0], size)
    return report(tpu, mesh, model_config, config, images.max_tokens if images else 0)


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(run(*json.loads(sys.argv[1])))))
    except TpullmError as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}))
