"""The published FP8 exports of the families with Mamba-2, against their dequantized twins."""

import numpy as np
import pytest

from tests.models import folders, formats, tiny
from tpullm import CheckpointError, Engine
from tpullm.testing.parity import check_parity

pytestmark = [pytest.mark.oracle, pytest.mark.thorough]


def twins(tmp_path, family, scheme, encode, is_quantized, extra=None):
    config, tensors = folders.read(tiny.save(tmp_path / "saved", family))
    stored, meant = dict(tensors), dict(tensors)
    for name in filter(is_quantized, tensors):
        parts, meant[name] = encode(tensors[name])
        stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    assert len(stored) > len(tensors)
    folder = folders.write(tmp_path / "fp8", config | {"quantization_config": scheme}, stored | (extra or {}))
    return folder, folders.write(tmp_path / "meant", config, meant)


def by_channel(tensor):
    parts, meant = formats.fp8_channel(tensor.reshape(-1, tensor.shape[-1]))
    return {name: x.reshape(*tensor.shape[:-1], -1) for name, x in parts.items()}, meant.reshape(tensor.shape)


@pytest.mark.parametrize(
    ("suffixes", "devices"), [(("_linear.weight", "_proj.weight"), 2), (("_proj.weight",), 1)]
)
def test_granites_stacked_experts_with_a_scale_for_each_channel(tmp_path, suffixes, devices):
    scheme = formats.compressed(activations=False)
    folder, meant = twins(tmp_path, "granitemoehybrid", scheme, by_channel, lambda x: x.endswith(suffixes))
    check_parity(folder, reference=meant, tensor_parallel_size=devices)


def test_granites_stacked_experts_in_another_scheme_are_refused(tmp_path):
    tiny.save(tmp_path, "granitemoehybrid")
    overrides = {"quantization_config": formats.compressed(strategy="tensor")}
    config, tensors = folders.read(tmp_path)
    scales = {f"{name}_scale": np.ones(1, "f4") for name in tensors if "moe.input_linear" in name}
    with pytest.raises(CheckpointError, match="input_linear is a stack of experts"):
        Engine(folders.write(tmp_path, config | overrides, tensors | scales), skip_tokenizer_init=True)


def test_nemotrons_modelopt_export_leaves_some_modules_out(tmp_path):
    kept = [f"backbone.layers.0.mixer.{name}_proj" for name in ("in", "out")]
    kept += [f"backbone.layers.1.mixer.{name}_proj" for name in "qkvo"]
    convolutions = [f"backbone.layers.{index}.mixer.conv1d" for index in (0, 3)]
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": kept + convolutions}
    scheme = {"quant_method": "modelopt", "producer": {"name": "modelopt"}, "quantization": settings}
    kv_scales = {f"backbone.layers.1.mixer.{x}_proj.{x}_scale": np.ones((), "f4") for x in "kv"}

    def is_quantized(name):
        return name.endswith("_proj.weight") and name.removesuffix(".weight") not in kept

    folder, meant = twins(tmp_path, "nemotron_h", scheme, formats.fp8_tensor, is_quantized, kv_scales)
    check_parity(folder, reference=meant)
