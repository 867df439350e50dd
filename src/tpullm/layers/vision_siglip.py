"""SigLIP, the tower of SmolVLM and of Gemma 3."""

from collections.abc import Callable

from flax import nnx

from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers import vision
from tpullm.layers.loader import Loader
from tpullm.layers.norms import LayerNorm
from tpullm.layers.vision import Block, BlockInputs, Grid, Merger, Patches, Stream, Tower
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching


def load_siglip(config: ModelConfig, at: Loader, patching: Patching, merger: Callable[[], Merger]) -> Tower:
    """`merger` loads the family's own last part, which begins with `last_norm`."""
    stem = _Stem(at / "embeddings", config.integer("hidden_size"), patching)
    blocks = [_block(config, at / "encoder.layers" / i) for i in range(config.integer("num_hidden_layers"))]
    return Tower(patching, stem, blocks, merger())


def last_norm(config: ModelConfig, at: Loader) -> LayerNorm:
    return _norm(config, at / "post_layernorm")


class _Stem(nnx.Module):
    def __init__(self, at: Loader, width: int, patching: Patching) -> None:
        count = patching.tile_tokens * patching.merge**2
        self.projection = vision.load_convolution(at / "patch_embedding", width, patching.size, patching.size)
        self.positions, self.merge = at.param("position_embedding.weight", count, width), patching.merge

    def __call__(self, patches: Patches, grid: Grid) -> tuple[Stream, BlockInputs]:
        row, column = vision.places(len(patches), grid, self.merge)
        x = self.projection(vision.centred(patches)) + self.positions[...][row * grid[1] + column]
        return x, BlockInputs()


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
