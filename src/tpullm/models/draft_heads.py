"""EAGLE-3 and DFlash checkpoints, as they are published, and the MTP heads inside a model's own."""

from dataclasses import replace

import numpy as np
from flax import nnx

from tpullm.errors import CheckpointError, ConfigError
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Decoder
from tpullm.layers.embedding import TokenTable
from tpullm.layers.heads import BlockHead, DraftHead, Eagle3Head
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import NoNorm
from tpullm.layers.rope import Positional, Rope
from tpullm.models.llama import Llama, head_dim, is_local
from tpullm.models.qwen3 import Qwen3
from tpullm.weights.config import ModelConfig
from tpullm.weights.matrices import Matrix, read_matrix
from tpullm.weights.unread_keys import check_unread_keys

# Keys that would change a head's arithmetic, each with the one value that tpullm computes.
_FIXED_SETTINGS = {
    "add_swa_attention_sink_bias": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "input_embedding_scale": 1,
    "is_neox_style": True,
    "parallel_drafting": False,
    "sample_from_anchor": False,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}
# These describe the head's model or its training, or repeat what another key says.
_IDLE_KEYS = """
    speculators_config has_no_defaults_at_init embed_requires_grad max_anchors num_target_layers
    sliding_window max_position_embeddings tie_word_embeddings sliding_window_non_causal layer_ids
    target_layer_ids eagle_aux_hidden_state_layer_ids
"""


class _HeadLayers(Llama):
    """Loads a head's layers as Llama loads its own. It is never built as a model."""

    def __init__(self) -> None:
        pass

    def rope(self, config: ModelConfig, index: int) -> Positional:
        """A head may have its model's M-RoPE settings, which for text are plain RoPE."""
        return Rope.partial(config, head_dim(config), 1)

    def slides(self, config: ModelConfig, index: int) -> bool:
        from_here = index >= config.integer("max_window_layers", 28, low=0)
        return is_local(config, index, config.flag("use_sliding_window", False) and from_here)


class _Eagle3Layers(_HeadLayers):
    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        hidden, bias = config.integer("hidden_size"), config.flag("attention_bias", False)
        # In the authors' layout, model_type may be the model's and not the head's.
        kind = config.values.get("model_type" if _is_speculators(config) else "architectures")
        norms = self.load_head_norms(config, at) if "qwen3" in str(kind).lower() else None
        spec = self.spec(config, index)
        return Attention.load(at, spec, hidden, bias=bias, norms=norms, in_size=2 * hidden)


class _DFlashLayers(_HeadLayers, Qwen3):
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        """A sliding layer is causal and a full one sees its whole block, unless the config says otherwise."""
        if "swa_window_size" in config:
            config = config.overriding({"sliding_window": config.integer("swa_window_size")})
        is_causal = super().slides(config, index) and not config.flag("sliding_window_non_causal", False)
        is_causal = config.flag("is_causal", config.flag("causal", is_causal))
        return replace(super().spec(config, index), bidirectional=None if is_causal else self.block_size)

    def slides(self, config: ModelConfig, index: int) -> bool:
        if config.flag("use_swa", False) and "sliding_attention" not in config.texts("layer_types"):
            return True
        return super().slides(config, index)


def load_mtp(target: Decoder, num_drafts: int, config: ModelConfig, loader: Loader) -> DraftHead:
    head = None
    if isinstance(target, Llama):
        head = target.load_mtp(config.with_defaults(target.defaults), loader)
    if head is None:
        raise ConfigError(
            'speculative_config\'s method "mtp" needs a family with such a head, as Qwen3.5, DeepSeek V3 '
            "and GLM-4.5 have"
        )
    loader.skip("")  # the rest is the model
    return head


def load_eagle3(target: Decoder, num_drafts: int, stored: ModelConfig, loader: Loader) -> DraftHead:
    config = _flattened(stored, "eagle3", "eagle_config").with_defaults(Llama.defaults)
    config.require("num_hidden_layers", 1)
    config.require("is_causal", True)
    parts, hidden = _Eagle3Layers(), config.integer("hidden_size")
    hidden_layers = _eagle3_hidden_layers(stored, target)
    config.require("num_aux_hidden_states", len(hidden_layers))
    _check_fits(config, target, hidden_layers)
    at = loader.under("midlayer", "layers.0", holding="hidden_norm.weight")
    layer = parts.load_layer(config, at, 0)
    head = Eagle3Head(hidden_layers, [layer], parts.load_norm(config, loader / "norm"), target.max_length)
    joint_size, norm_per_layer = len(hidden_layers) * target.hidden_size, config.flag("fc_norm", False)
    head.input_norm = NoNorm()
    if config.flag("norm_before_fc", False):
        head.input_norm = parts.load_norm(config, loader / "input_norm", joint_size)
    head.layer_norms = nnx.List(
        parts.load_norm(config, loader / "fc_norm" / i, target.hidden_size) if norm_per_layer else NoNorm()
        for i in range(len(hidden_layers))
    )
    head.fuse = Linear.load(loader, Outputs({"fc": hidden}), joint_size)
    head.feature_norm = parts.load_norm(config, at / "hidden_norm")
    head.norm_before_residual = config.flag("norm_before_residual", _is_speculators(config))
    head.norm_output = config.flag("norm_output", False)
    _load_vocabulary(head, config, loader, target, has_lm_head=True)
    check_unread_keys(config, target.max_length)
    return head


def load_dflash(target: Decoder, num_drafts: int, stored: ModelConfig, loader: Loader) -> DraftHead:
    config = _flattened(stored, "dflash", "dflash_config").with_defaults(Qwen3.defaults)
    hidden, block = config.integer("hidden_size"), config.integer("block_size")
    inputs = config.integers("aux_hidden_state_layer_ids")
    hidden_layers = config.integers("target_layer_ids") or _outputs_into(inputs)
    if not hidden_layers or "mask_token_id" not in config:
        raise CheckpointError(
            "a DFlash head's config.json needs target_layer_ids and mask_token_id in dflash_config"
        )
    _check_fits(config, target, hidden_layers)
    if num_drafts >= block:
        raise ConfigError(f"this head fills blocks of {block}, so num_speculative_tokens must be under that")
    parts = _DFlashLayers(1 + num_drafts)
    depth = config.integer("num_hidden_layers")
    layers = [parts.load_layer(config, loader / "layers" / i, i) for i in range(depth)]
    head = BlockHead(hidden_layers, layers, parts.load_norm(config, loader / "norm"), target.max_length)
    head.fuse = Linear.load(loader, Outputs({"fc": hidden}), len(hidden_layers) * target.hidden_size)
    head.feature_norm = parts.load_norm(config, loader / "hidden_norm")
    head.mask_token_id = config.integer("mask_token_id", low=0)
    if head.mask_token_id >= target.vocab_size:
        raise CheckpointError(f"the head's mask_token_id is outside the model's {target.vocab_size} tokens")
    # The authors train through the model's embedding, with Gemma's scale, and speculators on its bare table.
    head.embedding_gain = 1 if _is_speculators(config) else target.ends.gain
    _load_vocabulary(head, config, loader, target, has_lm_head=loader.has("lm_head.weight"))
    check_unread_keys(config, target.max_length)
    return head


HEADS = {"mtp": load_mtp, "eagle3": load_eagle3, "dflash": load_dflash}


def _is_speculators(config: ModelConfig) -> bool:
    """Tell whether the speculators library saved the head, and not its authors' code."""
    return "transformer_layer_config" in config


def _flattened(stored: ModelConfig, method: str, section: str) -> ModelConfig:
    """Lift the sections in which either layout nests its settings, and refuse what tpullm lacks."""
    nested = stored.section("transformer_layer_config").values | stored.section(section).values
    config = stored.overriding(nested)
    config.skip("transformer_layer_config", section, *_IDLE_KEYS.split())
    config.require("speculators_model_type", method)
    for key, value in _FIXED_SETTINGS.items():
        config.require(key, value)
    return config


def _eagle3_hidden_layers(config: ModelConfig, target: Decoder) -> tuple[int, ...]:
    """Under `eagle_config` these ids count layers' outputs, and elsewhere their inputs."""
    key, nested = "eagle_aux_hidden_state_layer_ids", config.section("eagle_config")
    count = len(target.layers)
    inputs = config.integers(key) or nested.integers("layer_ids") or (2, count // 2, count - 3)
    return nested.integers(key) or config.integers("target_layer_ids") or _outputs_into(inputs)


def _outputs_into(layers: tuple[int, ...]) -> tuple[int, ...]:
    """Return the layers whose outputs are these layers' inputs."""
    return tuple(layer - 1 for layer in layers)


def _load_vocabulary(
    head: DraftHead, config: ModelConfig, loader: Loader, target: Decoder, *, has_lm_head: bool
) -> None:
    """Give the head whichever of an embedding and an LM head it has of its own."""
    hidden, size = config.integer("hidden_size"), config.integer("draft_vocab_size", target.vocab_size)
    if loader.has("embed_tokens.weight") or hidden != target.hidden_size:
        table = Matrix(loader.read("embed_tokens.weight", target.vocab_size, hidden))
        head.embedding = TokenTable(loader, table)
    if has_lm_head or (size, hidden) != (target.vocab_size, target.hidden_size):
        table = read_matrix(loader / "lm_head", size, hidden, seldom_quantized=True)
        head.lm_head = TokenTable(loader, table)
    head.logit_scale = config.number("logit_scale", 1)
    head.soft_cap = config.number("final_logit_softcapping", 0) or None
    loader.skip("t2d")  # it says no more than d2t
    if loader.has("d2t") or size != target.vocab_size:
        offsets = loader.read("d2t", size, dtype=np.dtype(np.int64))
        ids = offsets + np.arange(size)
        if loader.has("d2t") and (ids.min() < 0 or ids.max() >= target.vocab_size):
            raise CheckpointError(f"the head's d2t names tokens outside the model's {target.vocab_size}")
        head.offsets = loader.place([offsets], (None,), 0, np.int32)


def _check_fits(config: ModelConfig, target: Decoder, hidden_layers: tuple[int, ...]) -> None:
    problem, width = None, config.integer("target_hidden_size", config.integer("hidden_size"))
    if width != target.hidden_size:
        problem = f"it reads states of {width} numbers, and the model's have {target.hidden_size}"
    elif (size := config.integer("vocab_size", target.vocab_size)) != target.vocab_size:
        problem = f"it has {size} tokens, and the model has {target.vocab_size}"
    elif min(hidden_layers) < 0 or max(hidden_layers) >= len(target.layers):
        problem = f"it reads the outputs of layers {list(hidden_layers)}, and there are {len(target.layers)}"
    if problem:
        raise ConfigError(f"the head in speculative_config is for another model: {problem}")
