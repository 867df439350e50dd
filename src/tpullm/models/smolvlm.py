"""SmolVLM and Idefics3: a SigLIP tower on square tiles, before a Llama."""

from flax import nnx
from jaxtyping import Array, Float

from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.vision import Patching, vision_config
from tpullm.layers import vision
from tpullm.layers.decoder import VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import ACTIVATIONS
from tpullm.layers.norms import LayerNorm
from tpullm.layers.vision import Block, Grid, Patches, Stream, Surroundings, Tower
from tpullm.models.llama import Llama


class SmolVLM(Llama, VisionDecoder):
    bodies = ("model.text_model",)

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        own, patching = vision_config(config), Patching.of_smolvlm(config)
        model = vision.unquantized(loader) / "model"
        at, depth = model / "vision_model", own.integer("num_hidden_layers")
        self.tower = Tower(
            patching,
            _Stem(at / "embeddings", own.integer("hidden_size"), patching),
            [_block(own, at / "encoder.layers" / i) for i in range(depth)],
            _Connector(own, model, patching, self.hidden_size),
        )


class _Stem(nnx.Module):
    def __init__(self, at: Loader, width: int, patching: Patching) -> None:
        count = patching.tile_tokens * patching.merge**2
        self.projection = vision.load_convolution(at / "patch_embedding", width, patching.size, patching.size)
        self.positions, self.merge = at.param("position_embedding.weight", count, width), patching.merge

    def __call__(self, patches: Patches, grid: Grid) -> tuple[Stream, Surroundings]:
        row, column = vision.places(len(patches), grid, self.merge)
        x = self.projection(vision.centred(patches)) + self.positions[...][row * grid[1] + column]
        return x, Surroundings()


class _Connector(nnx.Module):
    def __init__(self, config: ModelConfig, model: Loader, patching: Patching, hidden_size: int) -> None:
        self.norm = _norm(config, model / "vision_model.post_layernorm")
        self.joined = config.integer("hidden_size") * patching.merge**2
        at = model / "connector.modality_projection.proj"
        self.projection = vision.load_linear(at, hidden_size, self.joined, bias=False)

    def __call__(self, x: Stream) -> Float[Array, "tokens hidden"]:
        return self.projection(self.norm(x).reshape(-1, self.joined))


def _block(config: ModelConfig, at: Loader) -> Block:
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    sizes = (width, config.integer("intermediate_size"), width)
    activation = config.choice("hidden_act", list(ACTIVATIONS), "gelu_pytorch_tanh")
    return Block(
        [_norm(config, at / name) for name in ("layer_norm1", "layer_norm2")],
        *vision.load_attention(at / "self_attn", vision.APART, "out_proj", width, heads),
        vision.load_mlp(at / "mlp.fc1", at / "mlp.fc2", sizes, activation, bias=True),
    )


def _norm(config: ModelConfig, at: Loader) -> LayerNorm:
    return LayerNorm(at, config.integer("hidden_size"), config.number("layer_norm_eps", 1e-6))
