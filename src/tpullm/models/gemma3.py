"""Gemma 3: Gemma 2 with norms on queries and keys, and a RoPE for each kind of attention.

Its tower is SigLIP, whose patches are averaged into tokens that all see each other.
"""

from dataclasses import replace
from typing import ClassVar

from flax import nnx
from jaxtyping import Array, Float

from tpullm.errors import CheckpointError
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.layers.norms import RMSNorm
from tpullm.layers.rope import Rope, for_full_attention, for_sliding_attention
from tpullm.layers.vision import Stream, load_siglip, siglip_norm
from tpullm.models.gemma2 import Gemma2
from tpullm.models.llama import Defaults, head_dim, is_local
from tpullm.weights.config import ModelConfig
from tpullm.weights.matrices import Matrix
from tpullm.weights.vision import Patching, vision_config

PROJECTION = "multi_modal_projector.mm_input_projection_weight"


class Gemma3(Gemma2):
    # The multimodal checkpoints' configs leave out every key that has its default.
    defaults: ClassVar[Defaults] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    unused: ClassVar[tuple[str, ...]] = ("vision_tower.", "multi_modal_projector.")
    idle_keys = f"{Gemma2.idle_keys} rope_local_base_freq mm_tokens_per_image"

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        config.require("attn_logit_softcapping")  # transformers reads it but does not apply it
        spec = replace(self.spec(config, index), scale=config.number("query_pre_attn_scalar", 256) ** -0.5)
        hidden, bias = config.integer("hidden_size"), config.flag("attention_bias", False)
        return Attention.load(at, spec, hidden, bias=bias, norms=self.load_head_norms(config, at))

    def rope(self, config: ModelConfig, index: int) -> Rope:
        if self.slides(config, index):
            theta = config.number("rope_local_base_freq", 10_000)
            return Rope.of(for_sliding_attention(config, theta), head_dim(config))
        return Rope.of(for_full_attention(config), head_dim(config), theta=1_000_000)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return is_local(config, index, (index + 1) % config.integer("sliding_window_pattern", 6) != 0)


class Gemma3Vision(Gemma3, VisionDecoder):
    unused = ()

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        tower_config, patching = vision_config(config), Patching.of_gemma3(config)
        model = loader.unquantized().under("", "model", holding=PROJECTION)
        at = model.under("vision_tower.vision_model", "vision_tower", holding="post_layernorm.weight")
        at.skip("head.")  # SigLIP's summary of a whole picture
        projector = _Projector(tower_config, at, model, patching, self.hidden_size)
        self.tower = load_siglip(tower_config, at, patching, projector)

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        return replace(super().spec(config, index), bidirectional=Patching.of_gemma3(config).tile_tokens)


def load_gemma3(config: ModelConfig, loader: Loader) -> Decoder:
    has_tower = "vision_config" in config and not tower_obstacle(config, loader.num_shards)
    if has_tower:
        return Gemma3Vision(config, loader)
    config.skip("vision_config")
    return Gemma3(config, loader)


def tower_obstacle(config: ModelConfig, num_shards: int) -> str | None:
    """Say why the tower cannot be built, which need not keep the text model from running."""
    try:
        tower_config, _ = vision_config(config), Patching.of_gemma3(config)
    except CheckpointError as error:
        return str(error)
    if any(tower_config.integer(key) % num_shards for key in ("num_attention_heads", "intermediate_size")):
        return f"its tower cannot be split between {num_shards} devices"
    return None


class _Projector(nnx.Module):
    def __init__(
        self, config: ModelConfig, tower: Loader, model: Loader, patching: Patching, hidden_size: int
    ) -> None:
        width, eps = config.integer("hidden_size"), config.number("layer_norm_eps", 1e-6)
        self.patch_norm, self.pooled = siglip_norm(config, tower / "post_layernorm"), patching.merge**2
        self.norm = RMSNorm(model / "multi_modal_projector.mm_soft_emb_norm", width, eps, from_one=True)
        self.projection = Linear(model, [Matrix(model.read(PROJECTION, width, hidden_size).T)], ("hidden",))

    def __call__(self, x: Stream) -> Float[Array, "tokens hidden"]:
        means = self.patch_norm(x).reshape(-1, self.pooled, x.shape[1]).mean(axis=1)
        return self.projection(self.norm(means))
