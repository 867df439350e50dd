"""GPT-NeoX and Pythia: attention beside the MLP, and RoPE on part of each head."""

from functools import partial

import numpy as np

from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Decoder, Ends, FeedForward, Layer, Mixer, ParallelLayer
from tpullm.layers.embedding import load_tables
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import MLP
from tpullm.layers.norms import LayerNorm
from tpullm.layers.rope import Rope, max_positions
from tpullm.weights.config import ModelConfig


class GPTNeoX(Decoder):
    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config = config.with_defaults({"max_position_embeddings": 2048})
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        size, activation = hidden // heads, config.choice("hidden_act", list(ACTIVATIONS), "gelu")
        share, theta = config.number("rotary_pct", 0.25), config.number("rotary_emb_base", 10_000)
        rope = Rope.partial(config, size, share, theta)
        norm = partial(LayerNorm, size=hidden, eps=config.number("layer_norm_eps", 1e-5))
        linear = partial(Linear.load, bias=config.flag("attention_bias", True))
        layer_class = ParallelLayer if config.flag("use_parallel_residual", True) else Layer

        def by_head(_: str, tensor: np.ndarray) -> np.ndarray:
            return tensor.reshape(heads, -1, *tensor.shape[1:])

        def attention(at: Loader) -> Attention:
            at.skip("bias", "masked_bias")  # the causal mask, which older checkpoints hold
            qkv = linear(at, Outputs({"query_key_value": 3 * hidden}, ("heads", None), 0, by_head), hidden)
            out = linear(at, Outputs({"dense": hidden}), hidden, "heads")
            return Attention(AttentionSpec(heads, heads, size, size**-0.5), qkv, out, at)

        def layer(at: Loader) -> Layer:
            mixer = Mixer(norm(at / "input_layernorm"), attention(at / "attention"), rope)
            names = ("dense_h_to_4h", "dense_4h_to_h")
            mlp = MLP.load(at / "mlp", names, hidden, config.integer("intermediate_size"), activation)
            return layer_class(mixer, FeedForward(norm(at / "post_attention_layernorm"), mlp))

        body = loader.under("gpt_neox", "", holding="final_layer_norm.weight")
        head = loader.under("embed_out", "lm_head", holding="weight")
        tied = config.flag("tie_word_embeddings", False)
        tables = load_tables(body / "embed_in", head, config.integer("vocab_size"), hidden, tied=tied)
        layers = [layer(body / "layers" / i) for i in range(config.integer("num_hidden_layers"))]
        super().__init__(Ends(tables, norm(body / "final_layer_norm")), layers, max_positions(config))
