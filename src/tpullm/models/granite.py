"""Granite 3 and 4.1: Llama with multipliers on its embeddings, attention scores, branches and logits."""

from collections.abc import Sequence
from dataclasses import replace

from jaxtyping import Array, Float

from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.context import LayerEmbedding
from tpullm.layers.decoder import After, Ends, Multiplier, Residual, Tokens
from tpullm.layers.embedding import Tables
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig


class Granite(Llama):
    def load_ends(self, config: ModelConfig, at: Loader, tables: Tables) -> Ends:
        return GraniteEnds(config, tables, self.load_norm(config, at / "norm"))

    def load_afters(self, config: ModelConfig, layer: Loader) -> Sequence[After]:
        return [Multiplier(layer, config.number("residual_multiplier", 1))] * 2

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
