"""GPT-2. Its matrices are stored [in, out]."""

from functools import partial

import numpy as np

from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Decoder, Ends, FeedForward, Layer, Mixer
from tpullm.layers.embedding import load_tables
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import MLP
from tpullm.layers.norms import LayerNorm
from tpullm.weights.config import ModelConfig

_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}
_IDLE_KEYS = """
    n_ctx n_special predict_special_tokens reorder_and_upcast_attn summary_type summary_use_proj
    summary_activation summary_proj_to_labels position_embedding_type
"""


class GPT2(Decoder):
    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config = config.with_aliases(_ALIASES)
        config.skip(*_IDLE_KEYS.split())
        config.require("add_cross_attention", False)
        hidden, heads = config.integer("n_embd", 768), config.integer("n_head", 12)
        inner, max_length = config.integer("n_inner", 4 * hidden), config.integer("n_positions", 1024)
        activation = config.choice("activation_function", list(ACTIVATIONS), "gelu_new")
        norm = partial(LayerNorm, size=hidden, eps=config.number("layer_norm_epsilon", 1e-5))
        linear = partial(Linear.load, bias=True, transposed=True)

        def by_head(_: str, tensor: np.ndarray) -> np.ndarray:
            rest = tensor.shape[1:]
            return tensor.reshape(3, heads, -1, *rest).swapaxes(0, 1).reshape(heads, -1, *rest)

        def layer(at: Loader, index: int) -> Layer:
            scale = (hidden // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
            if config.flag("scale_attn_by_inverse_layer_idx", False):
                scale /= index + 1
            spec = AttentionSpec(heads, heads, hidden // heads, scale)
            qkv = linear(at / "attn", Outputs({"c_attn": 3 * hidden}, ("heads", None), 0, by_head), hidden)
            out = linear(at / "attn", Outputs({"c_proj": hidden}), hidden, "heads")
            attention = Attention(spec, qkv, out, at / "attn")
            mlp = MLP.load(at / "mlp", ("c_fc", "c_proj"), hidden, inner, activation, transposed=True)
            return Layer(Mixer(norm(at / "ln_1"), attention, rope=None), FeedForward(norm(at / "ln_2"), mlp))

        body = loader.under("transformer", "", holding="ln_f.weight")
        vocab_size, tied = config.integer("vocab_size", 50257), config.flag("tie_word_embeddings", True)
        tables = load_tables(body / "wte", loader / "lm_head", vocab_size, hidden, tied=tied)
        ends = Ends(tables, norm(body / "ln_f"), (body / "wpe").param("weight", max_length, hidden))
        layers = [layer(body / "h" / i, i) for i in range(config.integer("n_layer", 12))]
        super().__init__(ends, layers, max_length)
