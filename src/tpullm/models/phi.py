"""Phi-1 and Phi-2, whose attention and MLP share a norm; and Phi-3 and Phi-4, which are Llama fused."""

from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Ends, FeedForward, Layer, Mixer, ParallelLayer, Tokenwise
from tpullm.layers.embedding import Tables
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import MLP, GatedMLP
from tpullm.layers.norms import LayerNorm, NoNorm, Norm
from tpullm.layers.rope import Positional, Rope
from tpullm.models.llama import Llama, head_dim
from tpullm.weights.config import ModelConfig


class Phi(Llama):
    defaults = {**Llama.defaults, "hidden_act": "gelu_new"}
    head_bias = True

    def load_ends(self, config: ModelConfig, at: Loader, tables: Tables) -> Ends:
        return Ends(tables, self.load_norm(config, at / "final_layernorm"))

    def load_layer(self, config: ModelConfig, at: Loader, index: int) -> Layer:
        config.require("qk_layernorm", False)
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        attention = Attention.load(at / "self_attn", self.spec(config, index), hidden, bias=True, out="dense")
        mixer = Mixer(self.load_norm(config, at / "input_layernorm"), attention, self.rope(config, index))
        mlp = MLP.load(at / "mlp", ("fc1", "fc2"), hidden, size, self.activation(config))
        return ParallelLayer(mixer, FeedForward(NoNorm(), mlp), shares_norm=True)

    def load_norm(self, config: ModelConfig, at: Loader, size: int | None = None) -> Norm:
        return LayerNorm(at, size or config.integer("hidden_size"), config.number("layer_norm_eps", 1e-5))

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return Rope.partial(config, head_dim(config), 0.5)


class Phi3(Llama):
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        return Attention.load(at, spec, hidden, bias=False, fused="qkv_proj")

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        return GatedMLP(
            layer / "mlp", hidden, size, self.activation(config), names=("gate_up_proj", "down_proj")
        )

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return Rope.partial(config, head_dim(config), 1)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return "sliding_window" in config
