"""Each quantized format in plain NumPy. An encoder returns a module's tensors and the matrix they mean."""

import copy

import ml_dtypes
import numpy as np

from tests.models.published import FP8_DYNAMIC

FP8 = ml_dtypes.float8_e4m3fn
BLOCK, GROUP = (16, 32), 32
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def compressed(activations=True, **weights):
    config = copy.deepcopy(FP8_DYNAMIC)
    group = config["config_groups"]["group_0"]
    group["weights"] |= weights
    if weights.get("type") == "int":
        config["format"], group["input_activations"]["type"] = "int-quantized", "int"
    if not activations:
        group["input_activations"] = None
    return config


def fp8_channel(matrix):
    scale = np.abs(matrix).max(axis=1, keepdims=True) / 448
    weight = (matrix / scale).astype(FP8)
    return {"weight": weight, "weight_scale": scale}, weight.astype(np.float32) * scale


def fp8_tensor(matrix):
    scale = np.abs(matrix).max().reshape(1) / 448
    weight = (matrix / scale).astype(FP8)
    tensors = {"weight": weight, "weight_scale": scale, "input_scale": np.ones(1, np.float32)}
    return tensors, weight.astype(np.float32) * scale


def int8_channel(matrix):
    scale = np.abs(matrix).max(axis=1, keepdims=True) / 127
    weight = np.rint(matrix / scale).astype(np.int8)
    return {"weight": weight, "weight_scale": scale}, weight * scale


def fp8_block(matrix, name="weight_scale_inv"):
    rows, columns = np.indices(matrix.shape)
    block = rows // BLOCK[0], columns // BLOCK[1]
    peaks = np.zeros((block[0].max() + 1, block[1].max() + 1), np.float32)
    np.maximum.at(peaks, block, np.abs(matrix))
    scale = (peaks / 440).astype(ml_dtypes.bfloat16)
    spread = scale.astype(np.float32)[block]
    weight = (matrix / spread).astype(FP8)
    return {"weight": weight, name: scale}, weight.astype(np.float32) * spread


def awq(matrix):
    groups = matrix.T.reshape(-1, GROUP, len(matrix))
    scale = (np.ptp(groups, axis=1) / 15).astype(np.float16)
    zero = np.rint(-groups.min(axis=1) / scale).clip(0, 15)
    values = (np.rint(groups / scale[:, None]) + zero[:, None]).clip(0, 15)

    def pack(nibbles):
        eights = nibbles.reshape(-1, len(matrix) // 8, 8).astype(np.uint32)
        words = sum(eights[..., column] << 4 * i for i, column in enumerate([0, 2, 4, 6, 1, 3, 5, 7]))
        return words.view(np.int32)

    meant = ((values - zero[:, None]) * scale[:, None]).reshape(-1, len(matrix)).T
    return {"qweight": pack(values), "qzeros": pack(zero), "scales": scale}, meant


def random_mxfp4(rng, *shape):
    """Blocks, scales, and the [experts, out, in] stack that they mean."""
    codes = rng.integers(16, size=(*shape[:-1], shape[-1] // 32, 32), dtype=np.uint8)
    scales = rng.integers(121, 125, size=codes.shape[:-1], dtype=np.uint8)
    meant = E2M1[codes] * 2 ** (scales[..., None].astype(np.float32) - 127)
    return codes[..., 0::2] + 16 * codes[..., 1::2], scales, meant.reshape(shape)


FORMATS = {
    "fp8-channel": (FP8_DYNAMIC, fp8_channel),
    "fp8-tensor": (compressed(strategy="tensor"), fp8_tensor),
    "fp8-block-compressed": (
        compressed(strategy="block", block_structure=list(BLOCK)),
        lambda matrix: fp8_block(matrix, "weight_scale"),
    ),
    "int8-weights": (compressed(activations=False, type="int"), int8_channel),
    "fp8-block": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(BLOCK)}, fp8_block),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
        | {"modules_to_not_convert": None},
        awq,
    ),
}


def encoded(tensors, encode):
    """A checkpoint's tensors with every projection encoded, and those of its dequantized twin."""
    stored, meant = {}, dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            parts, meant[name] = encode(tensor)
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            stored[name] = tensor
    return stored, meant
