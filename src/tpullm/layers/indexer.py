"""The indexer of DeepSeek Sparse Attention: a few light heads, which share one key for each token."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tpullm.errors import CheckpointError
from tpullm.kernels.indexing import Index
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import LayerNorm
from tpullm.layers.rope import Heads, Rotation
from tpullm.weights.config import ModelConfig

_EPS = 1e-6
_KINDS = {"F": "full", "S": "shared"}


class Indexer(nnx.Module):
    def __init__(self, config: ModelConfig, at: Loader, rotated: int) -> None:
        """Every device has all of it. RoPE turns the first `rotated` numbers of each head."""
        config.require("index_kpool", 1)
        self.heads = config.integer("index_n_heads")
        self.head_dim = config.integer("index_head_dim", low=rotated)
        self.interleaved = rotated if config.flag("indexer_rope_interleave", False) else 0
        at, hidden = at.unquantized(), config.integer("hidden_size")
        self.q = Linear.load(at, Outputs({"wq_b": self.heads * self.head_dim}), config.integer("q_lora_rank"))
        self.k = Linear.load(at, Outputs({"wk": self.head_dim}), hidden)
        self.k_norm = LayerNorm(at / "k_norm", self.head_dim, _EPS)
        # Checkpoints quantize `wk` and not this, so the two cannot run as one.
        self.head_weights = Linear.load(at, Outputs({"weights_proj": self.heads}), hidden)

    def __call__(
        self, x: Float[Array, "tokens hidden"], low_q: Float[Array, "tokens rank"], rotation: Rotation | None
    ) -> Index:
        """The scores are only ranked, so their constant factors are left out."""
        q = self._in_halves(self.q(low_q).reshape(len(x), self.heads, self.head_dim))
        k = self._in_halves(self.k_norm(self.k(x))[:, None])
        if rotation is not None:
            q, k = rotation.apply(q, k)
        return Index(q.astype(self.q.dtype), self.head_weights(x), k[:, 0].astype(self.q.dtype))

    def _in_halves(self, x: Heads) -> Heads:
        end = self.interleaved
        return jnp.concatenate([x[..., 0:end:2], x[..., 1:end:2], x[..., end:]], axis=-1)


def has_indexer(config: ModelConfig, index: int) -> bool:
    """Tell whether a layer selects for itself. An MTP layer always does."""
    if index >= config.integer("num_hidden_layers"):
        return True
    listed = layer_kind(config, "indexer_types", index, list(_KINDS.values()))
    key, scheduled = _scheduled_kind(config, index)
    if listed and key in config and listed != scheduled:
        raise CheckpointError(
            f"{config.name('indexer_types')} makes layer {index} {listed!r}, and {key} makes it "
            f"{scheduled!r}; set one of them to None in hf_overrides"
        )
    if index == 0 and (listed or scheduled) == "shared":
        cause = config.name("indexer_types" if listed else key)
        raise CheckpointError(f"{cause} makes layer 0 'shared', but no layer before it selects")
    return (listed or scheduled) == "full"


def _scheduled_kind(config: ModelConfig, index: int) -> tuple[str, str | None]:
    """Return the shorthand for `indexer_types` that counts, and what it makes a layer."""
    if (key := "index_topk_pattern") in config:
        if isinstance(pattern := config.values[key], str):
            config = config.overriding({key: [_KINDS.get(letter, letter) for letter in pattern]})
        return key, layer_kind(config, key, index, list(_KINDS.values()))
    period = max(config.integer("index_topk_freq", 1, low=0), 1)
    offset = config.integer("index_skip_topk_offset", 2, low=0)
    return "index_topk_freq", "shared" if max(index - offset + 1, 0) % period else "full"


def layer_kind(config: ModelConfig, key: str, index: int, known: list[str]) -> str | None:
    """Read a layer's item of a list. It is None without the list, and for an MTP layer, which none has."""
    if key not in config or index >= config.integer("num_hidden_layers"):
        return None
    return config.layer_type(key, index, known)
