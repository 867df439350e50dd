"""Qwen3.5 and 3.6, dense and MoE: gated delta nets, with gated attention in every fourth layer."""

from typing import ClassVar

import jax
import numpy as np

from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.states import DeltaSpec
from tpullm.layers.attention import Attend, Attention, Projected, by_kv_head
from tpullm.layers.decoder import After, Mixer, Residual, Tokenwise, VisionDecoder
from tpullm.layers.delta_net import DeltaNet
from tpullm.layers.heads import MtpHead
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import GatedMLP
from tpullm.layers.moe import Experts, MixtureOfExperts, Router, Scoring
from tpullm.layers.norms import Norm
from tpullm.layers.rope import ROPE_KEYS, Heads, MRope, Positional, Rope, Rotation
from tpullm.models.llama import Defaults, Llama, head_dim, is_local
from tpullm.models.qwen3_vl import load_tower
from tpullm.weights.config import ModelConfig


class Qwen35(Llama):
    defaults: ClassVar[Defaults] = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    unused: ClassVar[tuple[str, ...]] = ("mtp.", "visual.")
    idle_keys = f"""
        {ROPE_KEYS} num_attention_heads attn_output_gate num_experts_per_tok norm_topk_prob mlp_only_layers
        linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim
        linear_conv_kernel_dim output_gate_type mamba_ssm_dtype decoder_sparse_step
    """
    norms_from_one = True
    fuses_projections: ClassVar[bool] = False
    """Whether the checkpoint has two input projections for a delta net, and not four."""

    def load_mixer(self, config: ModelConfig, at: Loader, index: int, norm: Norm, after: After) -> Mixer:
        usual = (index + 1) % config.integer("full_attention_interval", 4) != 0
        if not is_local(config, index, usual, "linear_attention"):
            return super().load_mixer(config, at, index, norm, after)
        config.require("hidden_act", "silu")
        config.require("output_gate_type", "swish", "silu")
        keys, values = (config.integer(f"linear_num_{kind}_heads") for kind in ("key", "value"))
        config.require("linear_num_value_heads", keys * max(1, values // keys))
        sizes = (config.integer(f"linear_{name}_dim") for name in ("key_head", "value_head", "conv_kernel"))
        spec = DeltaSpec(keys, values // keys, *sizes, eps=config.number("rms_norm_eps", 1e-6))  # type: ignore[misc]
        hidden = config.integer("hidden_size")
        return DeltaNet(at / "linear_attn", norm, spec, hidden, fused=self.fuses_projections)

    def load_mtp(self, config: ModelConfig, loader: Loader) -> MtpHead:
        config.require("mtp_use_dedicated_embeddings", False)
        attending = config.overriding({"layer_types": ["full_attention"]})
        layer = self.load_layer(attending, loader / "mtp.layers.0", 0)
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
        return self.mtp_head(config, loader / "mtp", layer, names)

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        config.require("attn_output_gate", True)
        spec, hidden = self.spec(config, index), config.integer("hidden_size")
        bias = config.flag("attention_bias", False)
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def arrange(name: str, tensor: np.ndarray) -> np.ndarray:
            heads = by_kv_head(spec, at.num_shards, name, tensor)
            if name != "q_proj":
                return heads
            pairs = heads.reshape(len(heads), -1, 2, spec.head_dim, *tensor.shape[1:])
            return pairs[:, :, ::-1].swapaxes(1, 2).reshape(heads.shape)

        sizes = {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys}
        qkv = Linear.load(at, Outputs(sizes, ("heads", None), 1, arrange), hidden, bias=bias)
        out = Linear.load(at, Outputs({"o_proj": hidden}), queries, "heads", bias=bias)
        return GatedAttention(spec, qkv, out, at, norms=self.load_head_norms(config, at))

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        if not (scoring := self.scoring(config, index)):
            return super().load_mlp(config, layer, index)
        at, hidden, activation = layer / "mlp", config.integer("hidden_size"), self.activation(config)
        count, size = config.integer("num_experts", 256), config.integer("moe_intermediate_size", 512)
        return MixtureOfExperts(
            Router(at / "gate", hidden, count, config.integer("num_experts_per_tok", 8), scoring),
            Experts.load(at / "experts", count, hidden, size, activation),
            SharedExpert(at, hidden, config.integer("shared_expert_intermediate_size", 512), activation),
        )

    def scoring(self, config: ModelConfig, index: int) -> Scoring | None:
        """Say how a layer weighs its experts, if it has any."""
        config.require("norm_topk_prob", True)  # transformers ignores it here, and vLLM does not
        return "softmax_of_chosen" if _is_moe(config) else None

    def spec(self, config: ModelConfig, index: int) -> AttentionSpec:
        return super().spec(config.with_defaults({"num_key_value_heads": 2 if _is_moe(config) else 4}), index)

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return Rope.partial(config, head_dim(config), 0.25)


class Qwen35Vision(Qwen35, VisionDecoder):
    unused = ("mtp.",)
    bodies = ("model.language_model", "language_model.model", "model")
    position_axes = 3

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        self.tower = load_tower(config, loader, self.hidden_size)

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return MRope.interleaved(config, head_dim(config), self.theta, (11, 11, 10), share=0.25)


def _is_moe(config: ModelConfig) -> bool:
    return "moe" in str(config.values["model_type"])


class GatedAttention(Attention):
    """Before a KV head's queries come the gates of their outputs."""

    def mixed(
        self, projected: Projected, rotation: Rotation | None, attend: Attend, params: AttentionParams
    ) -> Heads:
        out = super().mixed(projected[:, :, self.spec.group :], rotation, attend, params)
        return out * jax.nn.sigmoid(projected[:, :, : self.spec.group]).reshape(out.shape)


class SharedExpert(GatedMLP):
    def __init__(self, at: Loader, hidden_size: int, size: int, activation: str) -> None:
        super().__init__(at / "shared_expert", hidden_size, size, activation)
        self.share = Linear.load(at.unquantized(), Outputs({"shared_expert_gate": 1}), hidden_size)

    def __call__(self, x: Residual) -> Residual:  # type: ignore[override]
        return jax.nn.sigmoid(self.share(x)) * super().__call__(x)
