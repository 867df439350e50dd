"""Granite 3 and 4.1: Llama with multipliers on its embeddings, attention scores, branches and logits."""

from collections.abc import Sequence
from dataclasses import replace

from jaxtyping import Array, Float

from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import LayerEmbedding
from tpullm.layers.decoder import Ends, FeedForward, Layer, Mixer, Multiplier, Residual, Tokens
from tpullm.layers.embedding import Tables
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig


class Granite(Llama):
    def load_ends(self, config: ModelConfig, at: Loader, tables: Tables) -> Ends:
        return GraniteEnds(config, tables, self.load_norm(config, at / "norm"))

    def load_layer(self, config: ModelConfig, at: Loader, index: int) -> Layer:
        after = Multiplier(at, config.number("residual_multiplier", 1))
        mixer = self.load_mixer(config, at, index, self.load_norm(config, at / "input_layernorm"), after)
        mlp_norm = self.load_norm(config, at / "post_attention_layernorm")
        return Layer(mixer, FeedForward(mlp_norm, self.load_mlp(config, at, index), after))

    def load_mixer(self, config: ModelConfig, at: Loader, index: int, norm: Norm, after: Multiplier) -> Mixer:
        return Mixer(
            norm, self.load_attention(config, at / "self_attn", index), self.rope(config, index), after
        )

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        return replace(super().spec(config, index), scale=config.number("attention_multiplier", 1))


class GraniteEnds(Ends):
    def __init__(self, config: ModelConfig, tables: Tables, norm: Norm) -> None:
        super().__init__(tables, norm)
        self.multiplier = config.number("embedding_multiplier", 1)
        self.divisor = config.number("logits_scaling", 1)

    def layer_inputs(self, x: Residual, tokens: Tokens) -> tuple[Residual, Sequence[LayerEmbedding]]:
        """Unlike Gemma's gain, the multiplier applies to `prompt_embeds` too."""
        return super().layer_inputs(x, tokens)[0] * self.multiplier, ()

    def logits(self, x: Float[Array, "logits_rows hidden"]) -> Float[Array, "logits_rows vocab"]:
        return super().logits(x) / self.divisor
