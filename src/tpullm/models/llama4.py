"""Llama 4: chunked attention with RoPE, full attention without, a shared expert, and a tower on tiles."""

from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers import vision
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Tokenwise, VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.moe import Experts, MixtureOfExperts, Router
from tpullm.layers.norms import LayerNorm, WeightlessRMSNorm
from tpullm.layers.rope import ROPE_KEYS, MRope, Positional, Rope, TemperatureTuning
from tpullm.layers.vision import QKV_APART, Block, BlockInputs, Grid, Patches, Stream, Tower
from tpullm.models.llama import Llama, has_rope, head_dim, is_local
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching, vision_config

_EPS = 1e-5
# transformers ignores these keys of the published configs, and computes as if they had these values.
_FIXED_IN_TOWER = {"hidden_act": "gelu", "norm_eps": _EPS, "multi_modal_projector_bias": False}
_FIXED_IN_TOWER |= {"vision_feature_layer": -1, "vision_feature_select_strategy": "default"}


class Llama4(Llama):
    defaults = {
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    }
    unused: ClassVar[tuple[str, ...]] = ("vision_model.", "multi_modal_projector.")
    theta = 500_000
    idle_keys = f"""
        {ROPE_KEYS} use_qk_norm attention_chunk_size no_rope_layer_interval nope_layer_interval floor_scale
        attn_scale attn_temperature_tuning num_experts_per_tok for_llm_compressor
    """

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        rotates, eps = has_rope(config, index), config.number("rms_norm_eps")
        chunked = is_local(config, index, rotates and "attention_chunk_size" in config, "chunked_attention")
        chunk = config.integer("attention_chunk_size") if chunked else None
        spec = replace(self.spec(config, index), chunk=chunk)
        normed = rotates and config.flag("use_qk_norm", True)
        norms = (WeightlessRMSNorm(eps), WeightlessRMSNorm(eps)) if normed else None
        hidden, bias = config.integer("hidden_size"), config.flag("attention_bias", False)
        return Attention.load(at, spec, hidden, bias=bias, norms=norms, adjacent_pairs=rotates)

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        at = layer / "feed_forward"
        hidden, activation = config.integer("hidden_size"), self.activation(config)
        on_interval = (index + 1) % config.integer("interleave_moe_layer_step", 1) == 0
        if not (index in config.integers("moe_layers") if "moe_layers" in config else on_interval):
            return GatedMLP(at, hidden, config.integer("intermediate_size_mlp"), activation)
        count, size = config.integer("num_local_experts"), config.integer("intermediate_size")
        router = Router(at / "router", hidden, count, config.integer("num_experts_per_tok", 1), "sigmoid")
        experts = Experts.load(at / "experts", count, hidden, size, activation, transposed=True)
        shared = GatedMLP(at / "shared_expert", hidden, size, activation)
        return MixtureOfExperts(router, experts, shared, weigh_inputs=True)

    def rope(self, config: ModelConfig, index: int) -> Positional | None:
        if has_rope(config, index):
            rope = Rope.of(config, head_dim(config), self.theta)
            # The model's norm follows the rotation. They commute, except that the norm undoes a gain.
            return replace(rope, gain=1.0) if config.flag("use_qk_norm", True) else rope
        if not config.values.get("attn_temperature_tuning"):  # published configs have 4 for true
            return None
        return TemperatureTuning(config.integer("floor_scale", 8192), config.number("attn_scale", 0.1))


class Llama4Vision(Llama4, VisionDecoder):
    unused = ()
    bodies = ("language_model.model", "model.language_model", "model")
    heads = ("language_model.lm_head", "lm_head")

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        tower_config, patching = vision_config(config), Patching.of_llama4(config)
        for key, value in _FIXED_IN_TOWER.items():
            tower_config.require(key, value)
        tower_config.skip("vision_output_dim")
        model = loader.unquantized().under("", "model", holding="vision_model.class_embedding")
        at, depth = model / "vision_model", tower_config.integer("num_hidden_layers")
        stem = _TileStem(tower_config, at, patching)
        blocks = [_block(tower_config, at / "model.layers" / i) for i in range(depth)]
        merger = _TileMerger(tower_config, model, patching, self.hidden_size)
        self.tower = Tower(patching, stem, blocks, merger)


class _TileStem(nnx.Module):
    def __init__(self, config: ModelConfig, at: Loader, patching: Patching) -> None:
        width, count = config.integer("hidden_size"), patching.tile_tokens * patching.merge**2
        embedding = at / "patch_embedding.linear"
        self.projection = vision.load_linear(embedding, width, patching.values, bias=False)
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


class _TileMerger(nnx.Module):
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
        *vision.load_attention(at / "self_attn", QKV_APART, "o_proj", width, heads, adjacent_pairs=True),
        vision.load_mlp(at / "mlp.fc1", at / "mlp.fc2", sizes, "gelu", bias=True),
    )


def _rounded(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Round to bfloat16's precision. The compiler is free to drop a pair of casts, but not this."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
