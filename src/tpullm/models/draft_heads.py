"""EAGLE-3 and DFlash checkpoints, as they are published, and the MTP heads inside a model's own."""

from dataclasses import replace

import numpy as np

from tpullm.checkpoints.config import ModelConfig
from tpullm.errors import CheckpointError, ConfigError
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.attention import Attention
from tpullm.layers.decoder import Decoder
from tpullm.layers.embedding import TokenTable
from tpullm.layers.heads import BlockHead, DraftHead, Eagle3Head
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.matrices import Matrix, read_matrix
from tpullm.models.llama import Llama
from tpullm.models.qwen3 import Qwen3


class _Eagle3Layers(Llama):
    """Only its ways of loading are used."""

    def __init__(self) -> None:
        pass

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        hidden, bias = config.integer("hidden_size"), config.flag("attention_bias", False)
        return Attention.load(at, self.spec(config, index), hidden, bias=bias, in_size=2 * hidden)


class _DFlashLayers(Qwen3):
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        return replace(super().spec(config, index), bidirectional=self.block_size)


def load_mtp(target: Decoder, num_drafts: int, config: ModelConfig, loader: Loader) -> DraftHead:
    if (
        not isinstance(target, Llama)
        or (head := target.load_mtp(config.with_defaults(target.defaults), loader)) is None
    ):
        raise ConfigError(
            'speculative_config\'s method "mtp" needs Qwen3.5 or DeepSeek V3, which have such a head'
        )
    loader.skip("")  # the rest is the model
    return head


def load_eagle3(target: Decoder, num_drafts: int, given: ModelConfig, loader: Loader) -> DraftHead:
    """The speculators library nests the layer's config."""
    config = given.overriding(given.section("transformer_layer_config").values).with_defaults(Llama.defaults)
    config.require("num_hidden_layers", 1)
    config.require("norm_before_fc", False)
    parts, hidden, taps = _Eagle3Layers(), config.integer("hidden_size"), _eagle3_taps(config, target)
    has_embedding = loader.has("embed_tokens.weight")
    _check_fits(config, target, taps, config.integer("target_hidden_size", hidden))
    at = loader.under("midlayer", "layers.0", holding="hidden_norm.weight")
    head = Eagle3Head(
        taps, [parts.load_layer(config, at, 0)], parts.load_norm(config, loader / "norm"), target.max_length
    )
    head.fuse = Linear.load(loader, Outputs({"fc": hidden}), len(taps) * target.hidden_size)
    head.feature_norm = parts.load_norm(config, at / "hidden_norm")
    head.norm_before_residual = config.flag("norm_before_residual", False)
    if has_embedding or hidden != target.hidden_size:
        head.embedding = TokenTable(
            loader, Matrix(loader.read("embed_tokens.weight", target.vocab_size, hidden))
        )
    else:
        head.embedding = None
    size = config.integer("draft_vocab_size", target.vocab_size)
    head.head = TokenTable(loader, read_matrix(loader / "lm_head", size, hidden, seldom_quantized=True))
    loader.skip("t2d")  # it says no more than d2t
    if loader.has("d2t") or size != target.vocab_size:
        offsets = loader.read("d2t", size, dtype=np.dtype(np.int64))
        ids = offsets + np.arange(size)
        if loader.has("d2t") and (ids.min() < 0 or ids.max() >= target.vocab_size):
            raise CheckpointError(f"the head's d2t names tokens outside the model's {target.vocab_size}")
        head.offsets = loader.place([offsets], (None,), 0, np.dtype(np.int32))
    else:
        head.offsets = None
    return head


def load_dflash(target: Decoder, num_drafts: int, given: ModelConfig, loader: Loader) -> DraftHead:
    config = given.overriding(given.section("dflash_config").values).with_defaults(Qwen3.defaults)
    hidden, taps, block = (
        config.integer("hidden_size"),
        config.integers("target_layer_ids"),
        config.integer("block_size"),
    )
    if not taps or "mask_token_id" not in config:
        raise CheckpointError(
            "a DFlash head's config.json needs target_layer_ids and mask_token_id in dflash_config"
        )
    _check_fits(config, target, taps, hidden)
    if num_drafts >= block:
        raise ConfigError(f"this head fills blocks of {block}, so num_speculative_tokens must be under that")
    parts = _DFlashLayers(1 + num_drafts)
    layers = [
        parts.load_layer(config, loader / "layers" / i, i) for i in range(config.integer("num_hidden_layers"))
    ]
    head = BlockHead(taps, layers, parts.load_norm(config, loader / "norm"), target.max_length)
    head.fuse = Linear.load(loader, Outputs({"fc": hidden}), len(taps) * hidden)
    head.feature_norm = parts.load_norm(config, loader / "hidden_norm")
    head.mask_token_id = config.integer("mask_token_id", low=0)
    if head.mask_token_id >= target.vocab_size:
        raise CheckpointError(f"the head's mask_token_id is outside the model's {target.vocab_size} tokens")
    return head


HEADS = {"mtp": load_mtp, "eagle3": load_eagle3, "dflash": load_dflash}


def _eagle3_taps(config: ModelConfig, target: Decoder) -> tuple[int, ...]:
    """Under `eagle_config` the ids count layers' outputs, and elsewhere their inputs."""
    key, count = "eagle_aux_hidden_state_layer_ids", len(target.layers)
    (nested := config.section("eagle_config")).require("use_aux_hidden_state", True)
    return nested.integers(key) or tuple(i - 1 for i in config.integers(key) or (2, count // 2, count - 3))


def _check_fits(config: ModelConfig, target: Decoder, taps: tuple[int, ...], width: int) -> None:
    problem = None
    if width != target.hidden_size:
        problem = f"it reads states of {width} numbers, and the model's have {target.hidden_size}"
    elif (size := config.integer("vocab_size", target.vocab_size)) != target.vocab_size:
        problem = f"it has {size} tokens, and the model has {target.vocab_size}"
    elif min(taps) < 0 or max(taps) >= len(target.layers):
        problem = f"it reads the outputs of layers {list(taps)}, and the model has {len(target.layers)}"
    if problem:
        raise ConfigError(f"the head in speculative_config is for another model: {problem}")
