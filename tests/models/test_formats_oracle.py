"""Quantized checkpoints against transformers, given weights that the format's own library dequantized."""

import numpy as np
import pytest

from tests.models import folders, formats, tiny
from tpullm.testing.parity import check_parity

pytestmark = pytest.mark.oracle

# Experts and a dense layer. Two devices each get one and a half groups of inputs.
SHAPE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96, "moe_intermediate_size": 32}
SHAPE |= {"num_hidden_layers": 2}


def to_torch(array):
    import torch

    return torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).view(getattr(torch, array.dtype.name))


def by_compressed_tensors(parts, config):
    from compressed_tensors.quantization import QuantizationConfig, dequantize

    args = QuantizationConfig.model_validate(config).config_groups["group_0"].weights
    return dequantize(parts["weight"], parts["weight_scale"].float(), args=args)


def by_transformers(parts, config):
    import torch
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    return _dequantize_fp8_weight(
        parts["weight"], parts["weight_scale_inv"], config["weight_block_size"], torch.float32
    )


def by_awq_converter(parts, config):
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    unpacked = AutoAWQConverter.unpack_awq(parts["qweight"], parts["qzeros"], 4)
    values, zeros = (nibbles & 15 for nibbles in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
    zeros, scales = (t.float().repeat_interleave(config["group_size"], 0) for t in (zeros, parts["scales"]))
    return ((values - zeros) * scales).T


LIBRARIES = {"compressed-tensors": by_compressed_tensors, "fp8": by_transformers, "awq": by_awq_converter}


@pytest.mark.parametrize("kernels", ["auto", pytest.param("cuda", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", formats.FORMATS)
def test_format(tmp_path, name, kernels):
    scheme, encode = formats.FORMATS[name]

    def encode_and_ask_library(matrix):
        parts, meant = encode(matrix)
        theirs = LIBRARIES[scheme["quant_method"]]({k: to_torch(v) for k, v in parts.items()}, scheme).numpy()
        np.testing.assert_allclose(meant, theirs, rtol=1e-6)
        return parts, theirs

    config, tensors = folders.read(tiny.save(tmp_path / "saved", "qwen3_moe", SHAPE))
    stored, meant = formats.encoded(tensors, encode_and_ask_library)
    check_parity(
        folders.write(tmp_path / "quantized", config | {"quantization_config": scheme}, stored),
        reference=folders.write(tmp_path / "dequantized", config, meant),
        tensor_parallel_size=2,
        kernels=kernels,
    )


@pytest.mark.parametrize("name", ["w4a16", "w8a16", "w8a16-zeros"])
def test_packed_integers_mean_what_compressed_tensors_says(name):
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config, encode = formats.MORE_FORMATS[name]
    parts, meant = encode(np.random.default_rng(0).standard_normal((42, 96), np.float32))
    parts = {k: to_torch(v.astype(np.float32) if k == "weight_scale" else v) for k, v in parts.items()}
    scheme = QuantizationConfig.model_validate(config).config_groups["group_0"]
    np.testing.assert_array_equal(PackedQuantizationCompressor.decompress(parts, scheme)["weight"], meant)


def test_several_config_groups_as_compressed_tensors_writes_them(tmp_path):
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    def group(target, **weights):
        return {"targets": [target], "weights": {"type": "int", "strategy": "group"} | weights}

    groups = {
        "rest": group("Linear", num_bits=4, group_size=32, symmetric=False, actorder="weight"),
        "attention": group("re:.*self_attn", num_bits=4, group_size=16),
        "down": group("re:.*down_proj", num_bits=8, group_size=32, symmetric=False),
        "one": group("model.layers.0.mlp.down_proj", num_bits=8, type="float", strategy="channel"),
    }
    saved = tiny.save(tmp_path / "saved", "qwen3", SHAPE)
    model, (config, meant) = AutoModelForCausalLM.from_pretrained(saved), folders.read(saved)
    ignored = ["lm_head", "model.layers.1.self_attn.o_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignored))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            args, weight = layer.quantization_scheme.weights, layer.weight.data
            scale, zero = calculate_qparams(
                *torch.aminmax(weight.view(*layer.weight_scale.shape, -1), dim=2), args
            )
            layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
            meant[f"{name}.weight"] = fake_quantize(weight, scale, zero, args).numpy()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "quantized")
    compressor.update_config(tmp_path / "quantized")
    reference = folders.write(tmp_path / "dequantized", config, meant)
    check_parity(tmp_path / "quantized", reference=reference)


def test_scales_follow_llama4s_reordered_heads(tmp_path):
    scheme, encode = formats.FORMATS["fp8-channel"]
    config, tensors = folders.read(tiny.save(tmp_path / "saved", "llama4_text"))
    stored, meant = formats.encoded(tensors, encode)
    check_parity(
        folders.write(tmp_path / "quantized", config | {"quantization_config": scheme}, stored),
        reference=folders.write(tmp_path / "dequantized", config, meant),
    )


def test_mxfp4(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # As in the real model the two sizes are equal, so shapes would not reveal a transposition.
    saved = tiny.save(tmp_path / "saved", "gpt_oss", {"hidden_size": 64, "intermediate_size": 64})
    config, meant = folders.read(saved)
    stored, rng = dict(meant), np.random.default_rng(0)
    for name in [name for name in meant if name.endswith("_proj")]:
        blocks, scales, _ = formats.random_mxfp4(rng, *stored.pop(name).swapaxes(1, 2).shape)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(
            to_torch(blocks), to_torch(scales), dtype=torch.float32
        ).numpy()
    check_parity(
        folders.write(
            tmp_path / "quantized", config | {"quantization_config": {"quant_method": "mxfp4"}}, stored
        ),
        reference=folders.write(tmp_path / "dequantized", config, meant),
        tensor_parallel_size=2,
    )
