"""Gemma 3 with its tower: SigLIP, whose patches are averaged into tokens that all see each other."""

from dataclasses import replace

from flax import nnx
from jaxtyping import Array, Float

from tpullm.errors import CheckpointError
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers import vision
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.layers.norms import RMSNorm
from tpullm.layers.vision_siglip import last_norm, load_siglip
from tpullm.models.gemma3 import Gemma3
from tpullm.weights.config import ModelConfig
from tpullm.weights.matrices import Matrix
from tpullm.weights.vision import Patching, vision_config

PROJECTION = "multi_modal_projector.mm_input_projection_weight"


class Gemma3Vision(Gemma3, VisionDecoder):
    unused = ()

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        tower_config, patching = vision_config(config), Patching.of_gemma3(config)
        model = vision.unquantized(loader).under("", "model", holding=PROJECTION)
        at = model.under("vision_tower.vision_model", "vision_tower", holding="post_layernorm.weight")
        at.skip("head.")  # SigLIP's summary of a whole picture
        self.tower = load_siglip(
            tower_config,
            at,
            patching,
            lambda: _Projector(tower_config, at, model, patching, self.hidden_size),
        )

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        return replace(super().spec(config, index), bidirectional=Patching.of_gemma3(config).tile_tokens)


def load_gemma3(config: ModelConfig, loader: Loader) -> Decoder:
    has_tower = "vision_config" in config and not tower_obstacle(config, loader.num_shards)
    return (Gemma3Vision if has_tower else Gemma3)(config, loader)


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
        self.patch_norm, self.pooled = last_norm(config, tower), patching.merge**2
        self.norm = RMSNorm(model / "multi_modal_projector.mm_soft_emb_norm", width, eps, from_one=True)
        self.projection = Linear(model, [Matrix(model.read(PROJECTION, width, hidden_size).T)], ("hidden",))

    def __call__(self, x: vision.Stream) -> Float[Array, "tokens hidden"]:
        return self.projection(
            self.norm(self.patch_norm(x).reshape(-1, self.pooled, x.shape[1]).mean(axis=1))
        )
