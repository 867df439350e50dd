"""Each quantized format in plain NumPy. An encoder returns a module's tensors and the matrix they mean."""

import copy
from functools import partial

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


def fp8_tensor(matrix, name="weight_scale", unused="input_scale"):
    scale = np.abs(matrix).max().reshape(1) / 448
    weight = (matrix / scale).astype(FP8)
    tensors = {"weight": weight, name: scale, unused: np.ones(1, np.float32)}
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


def _integers(matrix, bits, group, symmetric, seed):
    """Codes, each group's scale and zero, each input's group, and what they mean. The last may be short."""
    top, groups = 2**bits - 1, np.arange(matrix.shape[1], dtype=np.int32) // (group or matrix.shape[1])
    if seed:
        groups = np.random.default_rng(seed).permutation(groups)
    members = [matrix[:, groups == i] for i in range(groups.max() + 1)]
    low, high = (np.stack([end(m, axis=1, initial=0) for m in members], 1) for end in (np.min, np.max))
    scale = ((2 * np.maximum(high, -low) if symmetric else high - low) / top).astype(np.float16)
    zero = np.full(scale.shape, (top + 1) // 2) if symmetric else np.rint(-low / scale).clip(0, top)
    codes = (np.rint(matrix / scale[:, groups]) + zero[:, groups]).clip(0, top)
    return codes, scale, zero, groups, ((codes - zero[:, groups]) * scale[:, groups]).astype(np.float32)


def _words(codes, bits):
    """Each row's codes in int32, the first in the lowest bits."""
    count = 32 // bits
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % count))).astype(np.uint32)
    return sum(codes[:, i::count] << bits * i for i in range(count)).view(np.int32)


def gptq(bits=4, group_size=GROUP, desc_act=False, **keys):
    def encode(matrix, seed=1):
        """`seed` shuffles the inputs' groups, unless it is 0."""
        group = max(group_size, 0)
        codes, scale, zero, groups, meant = _integers(matrix, bits, group, False, seed * desc_act)
        zeros = _words(zero.T, bits)
        if keys.get("checkpoint_format") != "gptq_v2":
            zeros -= _words(np.ones((1, 32 // bits)), bits)
        return {"qweight": _words(codes, bits).T, "qzeros": zeros, "scales": scale.T, "g_idx": groups}, meant

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act}
    return config | {"sym": False} | keys, encode


def packed(num_bits=4, group_size=GROUP, symmetric=True, actorder=None):
    def encode(matrix):
        shuffled = actorder == "group"
        codes, scale, zero, groups, meant = _integers(matrix, num_bits, group_size, symmetric, int(shuffled))
        parts = {"weight_packed": _words(codes, num_bits), "weight_scale": scale}
        parts |= {"weight_shape": np.array(matrix.shape)}
        parts |= {} if symmetric else {"weight_zero_point": _words(zero.T, num_bits).T}
        return parts | ({"weight_g_idx": groups} if shuffled else {}), meant

    weights = {"num_bits": num_bits, "group_size": group_size, "symmetric": symmetric, "actorder": actorder}
    config = compressed(False, type="int", strategy="group" if group_size else "channel", **weights)
    return config | {"format": "pack-quantized"}, encode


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
MORE_FORMATS = {
    "fp8-tensor-inv": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(fp8_tensor, name="weight_scale_inv", unused="activation_scale"),
    ),
    "fp8-tensor-vllm": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8_tensor),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}, fp8_tensor),
    "gptq-4-desc-act": gptq(desc_act=True),
    "gptq-4-v2-channel": gptq(group_size=-1, checkpoint_format="gptq_v2"),
    "w4a16": packed(),
    "w4a16-zeros-actorder": packed(symmetric=False, actorder="group"),
    "gptq-8-desc-act": gptq(8, 64, desc_act=True),
    "w8a16": packed(8, None),
    "w8a16-zeros": packed(8, symmetric=False),
}
"""These differ from one above only in how a matrix is read, so most need no whole model."""
ALL_FORMATS = FORMATS | MORE_FORMATS


def encoded(tensors, encode):
    """A checkpoint's tensors with every projection encoded, and those of its dequantized twin."""
    stored, meant = {}, dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("_proj.weight", "_proj_with_mqa.weight")):
            parts, meant[name] = encode(tensor)
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            stored[name] = tensor
    return stored, meant
