"""Llama 4 with its tower, which reads square tiles."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers import vision
from tpullm.layers.decoder import VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.layers.norms import LayerNorm
from tpullm.layers.rope import MRope
from tpullm.layers.vision import Block, BlockInputs, Grid, Patches, Stream, Tower
from tpullm.models.llama4 import Llama4
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching, vision_config

_EPS = 1e-5


class Llama4Vision(Llama4, VisionDecoder):
    unused = ()
    bodies = ("language_model.model", "model.language_model", "model")
    heads = ("language_model.lm_head", "lm_head")

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        tower_config, patching = vision_config(config), Patching.of_llama4(config)
        model = vision.unquantized(loader).under("", "model", holding="vision_model.class_embedding")
        at, depth = model / "vision_model", tower_config.integer("num_hidden_layers")
        self.tower = Tower(
            patching,
            _Stem(tower_config, at, patching),
            [_block(tower_config, at / "model.layers" / i) for i in range(depth)],
            _Adapter(tower_config, model, patching, self.hidden_size),
        )


class _Stem(nnx.Module):
    def __init__(self, config: ModelConfig, at: Loader, patching: Patching) -> None:
        width, count = config.integer("hidden_size"), patching.tile_tokens * patching.merge**2
        self.projection = vision.load_linear(
            at / "patch_embedding.linear", width, patching.values, bias=False
        )
        self.summary = at.param("class_embedding", width)
        self.positions = at.param("positional_embedding_vlm", count + 1, width)
        self.norm, self.merge = LayerNorm(at / "layernorm_pre", width, _EPS), patching.merge
        self.rope = MRope.axial(config, width // config.integer("num_attention_heads"))

    def __call__(self, patches: Patches, grid: Grid) -> tuple[Stream, BlockInputs]:
        """The class token comes last, and is not rotated."""
        row, column = places = vision.places(len(patches), grid, self.merge)
        # The model was trained on pixels that were normalized in bfloat16.
        pixels = 2 * _rounded(_rounded(patches.astype(jnp.float32) / 255) - 0.5)
        x = jnp.concatenate([self.projection(pixels), self.summary[...][None]])
        x += self.positions[...][jnp.append(row * grid[1] + column, len(patches))]
        return self.norm(x), BlockInputs(self.rope(jnp.pad(places[::-1] + 1, ((0, 0), (0, 1)))))


class _Adapter(nnx.Module):
    def __init__(self, config: ModelConfig, model: Loader, patching: Patching, hidden_size: int) -> None:
        width, middle = config.integer("hidden_size"), config.integer("projector_input_dim", 4096)
        self.norm = LayerNorm(model / "vision_model.layernorm_post", width, _EPS)
        self.joined, last = width * patching.merge**2, config.integer("projector_output_dim", 4096)
        at = model / "vision_model.vision_adapter.mlp"
        self.mlp = vision.load_mlp(at / "fc1", at / "fc2", (self.joined, middle, last), "gelu", bias=False)
        at = model / "multi_modal_projector.linear_1"
        self.projection = vision.load_linear(at, hidden_size, last, bias=False)

    def __call__(self, x: Stream) -> Float[Array, "tokens hidden"]:
        return self.projection(ACTIVATIONS["gelu"](self.mlp(self.norm(x[:-1]).reshape(-1, self.joined))))


def _block(config: ModelConfig, at: Loader) -> Block:
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    sizes = (width, config.integer("intermediate_size"), width)
    return Block(
        [LayerNorm(at / name, width, _EPS) for name in ("input_layernorm", "post_attention_layernorm")],
        *vision.load_attention(at / "self_attn", vision.APART, "o_proj", width, heads, adjacent_pairs=True),
        vision.load_mlp(at / "mlp.fc1", at / "mlp.fc2", sizes, "gelu", bias=True),
    )


def _rounded(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Round to bfloat16's precision. The compiler is free to drop a pair of casts, but not this."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
