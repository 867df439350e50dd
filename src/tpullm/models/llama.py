"""Llama 1 to 3, and the models that share its layout, such as SmolLM2."""

from tpullm.checkpoints.config import ModelConfig
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Decoder, Ends, FeedForward, Layer, Mixer
from tpullm.layers.embedding import load_tables
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import ACTIVATIONS, GatedMLP
from tpullm.layers.norms import RMSNorm
from tpullm.layers.rope import Rope


class Llama(Decoder):
    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        head_dim = config.integer("head_dim", hidden // heads)
        spec = AttentionSpec(heads, config.integer("num_key_value_heads", heads), head_dim, head_dim**-0.5)
        rope, eps = Rope.of(config, head_dim), config.number("rms_norm_eps", 1e-6)
        activation = config.choice("hidden_act", list(ACTIVATIONS), "silu")

        def layer(at: Loader) -> Layer:
            attention = Attention.load(
                at / "self_attn", spec, hidden, bias=config.flag("attention_bias", False)
            )
            size = config.integer("intermediate_size")
            mlp = GatedMLP(at / "mlp", hidden, size, activation, bias=config.flag("mlp_bias", False))
            return Layer(
                Mixer(RMSNorm(at / "input_layernorm", hidden, eps), attention, rope),
                FeedForward(RMSNorm(at / "post_attention_layernorm", hidden, eps), mlp),
            )

        body = loader.under("model", "", holding="norm.weight")
        tied = config.flag("tie_word_embeddings", False)
        tables = load_tables(
            body / "embed_tokens", loader / "lm_head", config.integer("vocab_size"), hidden, tied=tied
        )
        super().__init__(
            Ends(tables, RMSNorm(body / "norm", hidden, eps)),
            [layer(body / "layers" / i) for i in range(config.integer("num_hidden_layers"))],
            config.integer("max_position_embeddings", 2048),
        )
