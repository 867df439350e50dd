"""Qwen2.5-VL: a tower whose blocks mostly attend within windows, before a Qwen2 with M-RoPE."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpullm.errors import CheckpointError
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers import vision
from tpullm.layers.decoder import VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm, RMSNorm
from tpullm.layers.rope import MRope, Positional
from tpullm.layers.vision import Block, BlockInputs, Grid, Patches, Stream, Tower
from tpullm.layers.windows import Windows
from tpullm.models.llama import head_dim
from tpullm.models.qwen2 import Qwen2
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import CLIP_MEAN, CLIP_STD, Patching, vision_config

_EPS = 1e-6
_SECTIONS = (16, 24, 24)


class Qwen25VLText(Qwen2):
    defaults = {**Qwen2.defaults, "max_window_layers": 80, "num_key_value_heads": 8}
    unused: ClassVar[tuple[str, ...]] = ("visual.",)
    theta = 1_000_000

    def load_norm(self, config: ModelConfig, at: Loader, size: int | None = None) -> Norm:
        return super().load_norm(config.with_defaults({"rms_norm_eps": 1e-5}), at, size)

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return MRope.sectioned(config, head_dim(config), self.theta, _SECTIONS).rope


class Qwen25VL(Qwen25VLText, VisionDecoder):
    unused = ()
    position_axes = 3

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        self.tower = _load_tower(config, loader, self.hidden_size)

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return MRope.sectioned(config, head_dim(config), self.theta, _SECTIONS)


def _load_tower(config: ModelConfig, loader: Loader, hidden_size: int) -> Tower:
    tower_config, patching = vision_config(config), Patching.of_qwen(config)
    tower_config.require("out_hidden_size", hidden_size)
    at = loader.unquantized().under("visual", "model.visual", holding="merger.ln_q.weight")
    stem, full_blocks = _Stem(tower_config, at, patching), tower_config.integers("fullatt_block_indexes")
    blocks = [
        _block(tower_config, at / "blocks" / i, windowed=i not in full_blocks)
        for i in range(tower_config.integer("depth"))
    ]
    merger = _Merger(at / "merger", tower_config.integer("hidden_size"), patching, hidden_size)
    return Tower(patching, stem, blocks, merger)


class _Stem(nnx.Module):
    def __init__(self, config: ModelConfig, at: Loader, patching: Patching) -> None:
        width, window = config.integer("hidden_size"), config.integer("window_size")
        self.frames, self.merge = config.integer("temporal_patch_size", 2), patching.merge
        kernel = (self.frames, patching.size, patching.size)
        self.projection = vision.load_convolution(at / "patch_embed.proj", width, *kernel, bias=False)
        self.rope = MRope.axial(config, width // config.integer("num_heads"))
        token = patching.size * patching.merge
        if window < token:
            raise CheckpointError(f"{config.name('window_size')} is {window}, under a token's {token} pixels")
        self.window_side = window // token * patching.merge

    def __call__(self, patches: Patches, grid: Grid) -> tuple[Stream, BlockInputs]:
        mean, std = np.array([CLIP_MEAN, CLIP_STD], np.float32)[..., None, None]
        by_colour = patches.astype(jnp.float32).reshape(len(patches), 3, 1, -1)
        # A picture is a video whose frames are all the same.
        frames = ((by_colour / 255 - mean) / std).repeat(self.frames, axis=2)
        places = vision.places(len(patches), grid, self.merge)
        windows = Windows.of(places, grid, self.window_side)
        x = self.projection(frames.reshape(len(patches), -1))
        return x, BlockInputs(self.rope(places), grid[0] * grid[1], windows)


class _Merger(nnx.Module):
    def __init__(self, at: Loader, width: int, patching: Patching, hidden_size: int) -> None:
        self.norm, self.joined = RMSNorm(at / "ln_q", width, _EPS), width * patching.merge**2
        sizes = (self.joined, self.joined, hidden_size)
        self.mlp = vision.load_mlp(at / "mlp.0", at / "mlp.2", sizes, "gelu", bias=True)

    def __call__(self, x: Stream) -> Float[Array, "tokens hidden"]:
        return self.mlp(self.norm(x).reshape(-1, self.joined))


def _block(config: ModelConfig, at: Loader, *, windowed: bool) -> Block:
    width, heads = config.integer("hidden_size"), config.integer("num_heads")
    activation = config.choice("hidden_act", list(ACTIVATIONS), "silu")
    return Block(
        [RMSNorm(at / name, width, _EPS) for name in ("norm1", "norm2")],
        *vision.load_attention(at / "attn", {"qkv": 3}, "proj", width, heads),
        vision.load_gated_mlp(at / "mlp", width, config.integer("intermediate_size"), activation),
        windowed=windowed,
    )
