"""Qwen3-VL, dense and MoE: a tower on whole pictures, before a Qwen3 with M-RoPE and DeepStack."""

import math
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.errors import CheckpointError
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers import vision
from tpullm.layers.decoder import Tokenwise, VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.layers.moe import Experts
from tpullm.layers.norms import LayerNorm
from tpullm.layers.rope import MRope, Positional, Rope
from tpullm.layers.vision import Block, BlockInputs, Grid, Patches, Stream, Tower
from tpullm.models.llama import head_dim
from tpullm.models.qwen3 import Qwen3
from tpullm.models.qwen3_moe import Qwen3MoE
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching, vision_config

_EPS = 1e-6


class Qwen3VLText(Qwen3):
    defaults = {**Qwen3.defaults, "max_position_embeddings": 128_000}
    bodies = ("model.language_model", "language_model.model", "model")
    unused: ClassVar[tuple[str, ...]] = ("visual.",)
    theta = 500_000

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return Rope.partial(config, head_dim(config), 1, self.theta)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return False


class Qwen3VL(Qwen3VLText, VisionDecoder):
    unused = ()
    position_axes = 3

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        self.tower = load_tower(config, loader, self.hidden_size)

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return MRope.interleaved(config, head_dim(config), self.theta, sections=(24, 20, 20))


class Qwen3VLMoEText(Qwen3VLText, Qwen3MoE):
    defaults = {"max_position_embeddings": 128_000, "num_key_value_heads": 16, "num_experts_per_tok": 4}

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        config.require("norm_topk_prob", True)  # transformers always normalizes
        return super().load_mlp(config.with_defaults({"norm_topk_prob": True}), layer, index)

    def load_experts(self, at: Loader, count: int, hidden: int, size: int, activation: str) -> Experts:
        """The published tensors are [in, out], and transformers may save either way. Their shapes tell."""
        try:
            return Experts.load(at, count, hidden, size, activation, transposed=True)
        except CheckpointError:
            return super().load_experts(at, count, hidden, size, activation)


class Qwen3VLMoE(Qwen3VLMoEText, Qwen3VL):
    """The same text model, behind Qwen3-VL's tower."""


def load_tower(config: ModelConfig, loader: Loader, hidden_size: int) -> Tower:
    tower_config, patching = vision_config(config), Patching.of_qwen(config)
    tower_config.require("out_hidden_size", hidden_size)
    at = loader.unquantized().under("model.visual", "visual", holding="pos_embed.weight")
    width, depth = tower_config.integer("hidden_size"), tower_config.integer("depth")
    deepstack_blocks = tower_config.integers("deepstack_visual_indexes")
    if list(deepstack_blocks) != sorted(set(deepstack_blocks)) or max(deepstack_blocks, default=0) >= depth:
        raise CheckpointError(
            f"{tower_config.name('deepstack_visual_indexes')} is {list(deepstack_blocks)}, and must name "
            f"some of the tower's {depth} blocks in order"
        )
    joined = width * patching.merge**2
    stem = _PictureStem(tower_config, at, patching)
    blocks = [_block(tower_config, at / "blocks" / i) for i in range(depth)]
    deepstack = [
        (block, _Merger(at / "deepstack_merger_list" / i, joined, joined, hidden_size))
        for i, block in enumerate(deepstack_blocks)
    ]
    return Tower(patching, stem, blocks, _Merger(at / "merger", width, joined, hidden_size), deepstack)


class _PictureStem(nnx.Module):
    def __init__(self, config: ModelConfig, at: Loader, patching: Patching) -> None:
        width, count = config.integer("hidden_size"), config.integer("num_position_embeddings", 2304)
        self.frames, self.merge = config.integer("temporal_patch_size", 2), patching.merge
        kernel = (self.frames, patching.size, patching.size)
        self.projection = vision.load_convolution(at / "patch_embed.proj", width, *kernel)
        self.positions, self.side = at.param("pos_embed.weight", count, width), math.isqrt(count)
        self.rope = MRope.axial(config, width // config.integer("num_heads"))

    def __call__(self, patches: Patches, grid: Grid) -> tuple[Stream, BlockInputs]:
        # A picture is a video whose frames are all the same.
        frames = vision.centred(patches).reshape(len(patches), 3, 1, -1).repeat(self.frames, axis=2)
        places = vision.places(len(patches), grid, self.merge)
        x = self.projection(frames.reshape(len(patches), -1)) + self._stretched_positions(places, grid)
        return x, BlockInputs(self.rope(places), grid[0] * grid[1])

    def _stretched_positions(self, places: Int[Array, "2 patches"], grid: Grid) -> Stream:
        """Interpolate the learned square of embeddings, so that its corners meet the picture's."""
        steps = jnp.maximum(grid - 1, 1)[:, None]
        before, rest = jnp.divmod(places * (self.side - 1), steps)
        neighbours = jnp.minimum(jnp.stack([before, before + 1]), self.side - 1)
        shares = jnp.stack([steps - rest, rest])[..., None] / steps[..., None]
        table = self.positions[...]
        corners = [
            table[neighbours[i, 0] * self.side + neighbours[j, 1]] * (shares[i, 0] * shares[j, 1])
            for i in range(2)
            for j in range(2)
        ]
        return sum(corners[1:], corners[0])


class _Merger(nnx.Module):
    def __init__(self, at: Loader, normed: int, joined: int, hidden_size: int) -> None:
        """The norm is over `normed` values: one patch's, or a whole token's."""
        self.norm, self.normed, self.joined = LayerNorm(at / "norm", normed, _EPS), normed, joined
        sizes = (joined, joined, hidden_size)
        self.mlp = vision.load_mlp(at / "linear_fc1", at / "linear_fc2", sizes, "gelu", bias=True)

    def __call__(self, x: Stream) -> Float[Array, "tokens hidden"]:
        return self.mlp(self.norm(x.reshape(-1, self.normed)).reshape(-1, self.joined))


def _block(config: ModelConfig, at: Loader) -> Block:
    width, heads = config.integer("hidden_size"), config.integer("num_heads")
    sizes = (width, config.integer("intermediate_size"), width)
    activation = config.choice("hidden_act", list(ACTIVATIONS), "gelu_pytorch_tanh")
    return Block(
        [LayerNorm(at / name, width, _EPS) for name in ("norm1", "norm2")],
        *vision.load_attention(at / "attn", {"qkv": 3}, "proj", width, heads),
        vision.load_mlp(at / "mlp.linear_fc1", at / "mlp.linear_fc2", sizes, activation, bias=True),
    )
