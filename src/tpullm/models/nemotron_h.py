"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer is Mamba-2, attention, an MLP or experts alone."""

from tpullm.errors import CheckpointError
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.decoder import FeedForward, Layer, Mixer, NoFeedForward, NoMixer, Tokenwise
from tpullm.layers.heads import MtpHead
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.mamba import Mamba, mamba_spec
from tpullm.layers.mlp import MLP, UNGATED
from tpullm.layers.moe import GROUPED_KEYS, Experts, GroupedRouter, LatentExperts, MixtureOfExperts
from tpullm.layers.norms import Norm
from tpullm.layers.rope import ROPE_KEYS
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig

_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
_ALIASES = {
    "rms_norm_eps": "layer_norm_epsilon",
    "layers_block_type": "layer_types",
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "time_step_limit": "mamba_dt_limit",
    "use_conv_bias": "mamba_conv_bias",
}


class NemotronH(Llama):
    defaults = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    unused = ("mtp.",)
    bodies = ("backbone", "model", "")
    embedding, final_norm = "embeddings", "norm_f"
    idle_keys = f"""
        {ROPE_KEYS} {GROUPED_KEYS} num_attention_heads mlp_hidden_act moe_latent_size
        moe_shared_expert_overlap mamba_hidden_act mamba_num_heads mamba_head_dim n_groups ssm_state_size
        conv_kernel use_bias use_conv_bias time_step_limit time_step_min time_step_max time_step_floor
        time_step_rank chunk_size expand mamba_num_groups mamba_state_dim mamba_proj_bias
        mamba_ssm_cache_dtype use_mamba_kernels norm_eps num_query_groups rescale_prenorm_residual
        residual_in_fp32 hybrid_override_pattern
    """

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.require("sliding_window")  # of the code that comes with the checkpoints, only some applies it
        super().__init__(self.respelt(config), loader)

    def respelt(self, config: ModelConfig) -> ModelConfig:
        """Return the config with Llama's keys, and with a pattern of layers."""
        config = config.with_aliases(_ALIASES)
        pattern = _pattern(config, "layers_block_type", "hybrid_override_pattern")
        head_dim = config.integer("head_dim", config.integer("attention_head_dim", 128))
        sizes = {"num_hidden_layers": len(pattern), "head_dim": head_dim}
        return config.overriding({"hybrid_override_pattern": pattern, **sizes})

    def load_layer(self, config: ModelConfig, at: Loader, index: int) -> Layer:
        letter = str(config.values["hybrid_override_pattern"])[index]
        if letter in "M*":
            return Layer(self.load_mixer_of(config, at, letter), NoFeedForward())
        return Layer(NoMixer(), self.load_feed_forward_of(config, at, letter))

    def load_mtp(self, config: ModelConfig, loader: Loader) -> MtpHead:
        """The head is a layer of attention and one of experts, which run here as the halves of one."""
        config = self.respelt(config).with_defaults({"mtp_hybrid_override_pattern": "*E"})
        if (pattern := _pattern(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern")) != "*E":
            raise CheckpointError(f"the MTP head has the layers {pattern!r}, and tpullm runs only '*E'")
        at = loader / "mtp.layers"
        layer = Layer(self.load_mixer_of(config, at / 0, "*"), self.load_feed_forward_of(config, at / 1, "E"))
        return self.mtp_head(config, at, layer, ("0.enorm", "0.hnorm", "1.final_layernorm", "0.eh_proj"))

    def load_mixer_of(self, config: ModelConfig, at: Loader, letter: str) -> Mixer:
        norm = self.load_norm(config, at / "norm")
        if letter == "M":
            return _load_mamba(config, at / "mixer", norm)
        config.require("attention_bias", False)  # transformers ignores it
        return Mixer(norm, self.load_attention(config, at / "mixer", 0), None)

    def load_feed_forward_of(self, config: ModelConfig, at: Loader, letter: str) -> FeedForward:
        norm = self.load_norm(config, at / "norm")
        if letter == "E":
            return FeedForward(norm, _load_mixture(config, at / "mixer"))
        return FeedForward(norm, _load_mlp(config, at / "mixer", config.integer("intermediate_size")))


def _pattern(config: ModelConfig, listed: str, spelt: str) -> str:
    """Return a letter for each layer. A config either lists their kinds or spells them."""
    if listed in config:
        indices = range(len(config.texts(listed)))
        return "".join(_LETTERS[config.layer_type(listed, index, _LETTERS)] for index in indices)
    pattern = config.values.get(spelt)
    if not isinstance(pattern, str) or not set(pattern) <= set(_LETTERS.values()):
        raise CheckpointError(f"{config.name(spelt)} must have M, *, - or E for each layer, got {pattern!r}")
    return pattern


def _load_mamba(config: ModelConfig, at: Loader, norm: Norm) -> Mamba:
    config.require("mamba_hidden_act", "silu")
    groups, heads = config.integer("n_groups", 8), config.integer("mamba_num_heads", 128)
    sizes = config.integer("ssm_state_size", 128), config.integer("mamba_head_dim", 64)
    spec = mamba_spec(config, groups, heads, *sizes, config.integer("conv_kernel", 4))
    bias, conv_bias = config.flag("use_bias", False), config.flag("use_conv_bias", True)
    return Mamba(at, norm, spec, config.integer("hidden_size"), bias=bias, conv_bias=conv_bias)


def _load_mlp(config: ModelConfig, at: Loader, size: int) -> MLP:
    hidden, bias = config.integer("hidden_size"), config.flag("mlp_bias", False)
    return MLP.load(at, UNGATED, hidden, size, _activation(config), bias=bias)


def _load_mixture(config: ModelConfig, at: Loader) -> Tokenwise:
    config.require("n_shared_experts", 1)
    hidden, router = config.integer("hidden_size"), GroupedRouter.of(config, at / "gate")
    latent, size = config.integer("moe_latent_size", hidden), config.integer("moe_intermediate_size")
    experts = Experts.load(at / "experts", router.count, latent, size, _activation(config), names=UNGATED)
    shared = _load_mlp(config, at / "shared_experts", config.integer("moe_shared_expert_intermediate_size"))
    if "moe_latent_size" not in config:
        return MixtureOfExperts(router, experts, shared)
    bias = config.flag("mlp_bias", False)
    into = Linear.load(at, Outputs({"fc1_latent_proj": latent}), hidden, bias=bias)
    back = Linear.load(at, Outputs({"fc2_latent_proj": hidden}), latent, bias=bias)
    return LatentExperts(into, MixtureOfExperts(router, experts), back, shared)


def _activation(config: ModelConfig) -> str:
    return config.choice("mlp_hidden_act", list(ACTIVATIONS), "relu2")
