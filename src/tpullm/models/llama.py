"""Llama 1 to 3, and the models that share its layout, such as SmolLM2.

Most other families are this one with a few of its methods replaced.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from tpullm.errors import CheckpointError
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.attention import Attention, stored_kv_heads
from tpullm.layers.decoder import After, Decoder, Ends, FeedForward, Layer, Mixer, Tokenwise
from tpullm.layers.embedding import Tables, load_tables
from tpullm.layers.heads import MtpHead
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.norms import AllHeadsRMSNorm, NoNorm, Norm, RMSNorm
from tpullm.layers.rope import Positional, Rope, max_positions
from tpullm.weights.config import ModelConfig

Defaults = Mapping[str, object]


class Llama(Decoder):
    defaults: ClassVar[Defaults] = {"max_position_embeddings": 2048}
    """transformers assumes these values for the keys that a config.json leaves out."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Tensors with these prefixes, bare or under "model.", are no part of the text model."""
    idle_keys: ClassVar[str] = ""
    """These keys of config.json may stay unread. They have no effect, or only on layers that it may lack."""
    bodies: ClassVar[tuple[str, ...]] = ("model", "language_model.model", "model.language_model", "")
    """Checkpoints keep the text model under one of these, of which the first is usual."""
    stacks: ClassVar[tuple[str, ...]] = ("layers",)
    """The body keeps its layers under one of these."""
    heads: ClassVar[tuple[str, ...]] = ("lm_head", "language_model.lm_head")
    embedding: ClassVar[str] = "embed_tokens"
    final_norm: ClassVar[str] = "norm"
    norms_before: ClassVar[tuple[str | None, str | None]] = ("input_layernorm", "post_attention_layernorm")
    """A layer has these norms before its mixer and before its MLP."""
    norms_after: ClassVar[tuple[str | None, str | None]] = (None, None)
    head_bias: ClassVar[bool] = False
    norms_from_one: ClassVar[bool] = False
    """Whether the norms' stored weights are their gains less one."""
    theta: ClassVar[float] = 10_000
    """RoPE has this base unless the config gives one."""

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config = config.with_defaults(self.defaults)
        config.skip(*self.idle_keys.split())
        loader.skip(*self.unused, *(f"model.{prefix}" for prefix in self.unused))
        body = self.body(loader)
        head = loader.under(*self.heads, holding="weight")
        vocab_size, hidden = config.integer("vocab_size"), config.integer("hidden_size")
        tied = config.flag("tie_word_embeddings", False)
        tables = load_tables(body / self.embedding, head, vocab_size, hidden, tied=tied, bias=self.head_bias)
        ends = self.load_ends(config, body, tables)
        depth = config.integer("num_hidden_layers")
        stack = body.under(*self.stacks, holding="0.input_layernorm.weight")
        layers = [self.load_layer(config, stack / i, i) for i in range(depth)]
        super().__init__(ends, layers, max_positions(config))

    def body(self, loader: Loader) -> Loader:
        return loader.under(*self.bodies, holding=f"{self.final_norm}.weight")

    def skip_layers_after_last(self, loader: Loader, count: int) -> None:
        """Leave out the layers that predict further tokens. `load_mtp` may load one apart."""
        body, depth = self.body(loader), len(self.layers)
        body.skip(*(f"layers.{depth + index}." for index in range(min(count, depth))))

    def load_mtp(self, config: ModelConfig, loader: Loader) -> MtpHead | None:
        """Load the family's head that predicts further tokens, if its checkpoints have one."""
        return None

    def mtp_head(self, config: ModelConfig, at: Loader, layer: Layer, names: Sequence[str]) -> MtpHead:
        """`names` are those of the embedding's norm, the features' norm, the last norm and their matrix."""
        norms = [self.load_norm(config, at / name) for name in names[:3]]
        join = Linear.load(at, Outputs({names[3]: self.hidden_size}), 2 * self.hidden_size)
        return MtpHead(len(self.layers) - 1, norms, join, layer, self.max_length)

    def load_ends(self, config: ModelConfig, at: Loader, tables: Tables) -> Ends:
        return Ends(tables, self.load_norm(config, at / self.final_norm))

    def load_layer(self, config: ModelConfig, at: Loader, index: int) -> Layer:
        norms = [self.load_norm(config, at / name) if name else NoNorm() for name in self.norms_before]
        after_mixer, after_mlp = self.load_afters(config, at)
        mixer = self.load_mixer(config, at, index, norms[0], after_mixer)
        return Layer(mixer, FeedForward(norms[1], self.load_mlp(config, at, index), after_mlp))

    def load_afters(self, config: ModelConfig, layer: Loader) -> Sequence[After]:
        """Load what follows the mixer, and what follows the MLP."""
        return [self.load_norm(config, layer / name) if name else None for name in self.norms_after]

    def load_mixer(self, config: ModelConfig, at: Loader, index: int, norm: Norm, after: After) -> Mixer:
        attention = self.load_attention(config, at / "self_attn", index)
        return Mixer(norm, attention, self.rope(config, index), after)

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        bias = config.flag("attention_bias", False)
        return Attention.load(at, self.spec(config, index), config.integer("hidden_size"), bias=bias)

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        bias = config.flag("mlp_bias", False)
        return GatedMLP(layer / "mlp", hidden, size, self.activation(config), bias=bias)

    def load_norm(self, config: ModelConfig, at: Loader, size: int | None = None) -> Norm:
        eps = config.number("rms_norm_eps", 1e-6)
        return RMSNorm(at, size or config.integer("hidden_size"), eps, from_one=self.norms_from_one)

    def load_head_norms(self, config: ModelConfig, at: Loader) -> tuple[Norm, Norm]:
        size = head_dim(config)
        return self.load_norm(config, at / "q_norm", size), self.load_norm(config, at / "k_norm", size)

    def load_all_heads_norms(self, config: ModelConfig, at: Loader, spec: AttentionSpec) -> tuple[Norm, Norm]:
        """Load one norm over all of a token's queries, and one over all of its keys."""
        eps = config.number("rms_norm_eps", 1e-6)
        copies = stored_kv_heads(spec, at.num_shards) // spec.num_kv_heads
        q_norm = AllHeadsRMSNorm(at / "q_norm", spec.num_heads, spec.head_dim, eps)
        return q_norm, AllHeadsRMSNorm(at / "k_norm", spec.num_kv_heads, spec.head_dim, eps, copies)

    def activation(self, config: ModelConfig) -> str:
        return config.choice("hidden_act", list(ACTIVATIONS), "silu")

    def rope(self, config: ModelConfig, index: int) -> Positional | None:
        return Rope.of(config, head_dim(config), self.theta)

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        heads, size = config.integer("num_attention_heads"), head_dim(config)
        window = config.integer("sliding_window") if self.slides(config, index) else None
        return AttentionSpec(heads, config.integer("num_key_value_heads", heads), size, size**-0.5, window)

    def slides(self, config: ModelConfig, index: int) -> bool:
        """Tell whether a layer's attention has a sliding window."""
        return False


def head_dim(config: ModelConfig) -> int:
    return config.integer("head_dim", config.integer("hidden_size") // config.integer("num_attention_heads"))


def is_local(config: ModelConfig, index: int, default: bool, kind: str = "sliding_attention") -> bool:
    """Tell whether `layer_types` makes a layer `kind` and not full attention. Older configs lack it."""
    if "layer_types" not in config:
        return default
    return config.layer_type("layer_types", index, ("full_attention", kind)) == kind


def has_rope(config: ModelConfig, index: int) -> bool:
    """Despite its name, `no_rope_layers` has 1 for a layer with RoPE."""
    listed = config.integers("no_rope_layers")
    if not listed:
        return (index + 1) % config.integer("no_rope_layer_interval", 4) != 0
    if index >= len(listed):
        raise CheckpointError(f"{config.name('no_rope_layers')} has nothing for layer {index}")
    return bool(listed[index])
