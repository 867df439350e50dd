"""gpt-oss: attention sinks, a window in every other layer, YaRN, and experts with a clamped SwiGLU."""

from dataclasses import replace

from tpullm.layers.attention import Attention
from tpullm.layers.loader import Loader
from tpullm.layers.moe import ClampedSwiGLU, Experts, MixtureOfExperts, Router
from tpullm.models.llama import Llama, is_local
from tpullm.weights.config import ModelConfig
from tpullm.weights.matrices import Matrix, read_mxfp4

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    defaults = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN,
        "sliding_window": 128,
    }
    theta = 150_000
    idle_keys = "hidden_act experts_per_token initial_context_length sliding_window"

    def load_attention(self, config: ModelConfig, at: Loader, index: int) -> Attention:
        hidden, bias = config.integer("hidden_size"), config.flag("attention_bias", True)
        return Attention.load(at, self.spec(config, index), hidden, bias=bias, sinks=True)

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> MixtureOfExperts:
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        count = config.integer("num_experts" if "num_experts" in config else "num_local_experts")
        at, top_k = layer / "mlp" / "experts", config.integer("num_experts_per_tok", 4)

        def stack(name: str, out_size: int, in_size: int) -> Matrix:
            if at.scheme and at.scheme.method == "mxfp4":
                matrix = read_mxfp4(at, name, count, out_size, in_size)
            else:
                matrix = Matrix(at.read(name, count, in_size, out_size).swapaxes(1, 2))
            return replace(matrix, bias=at.read(f"{name}_bias", count, out_size))

        both, down = stack("gate_up_proj", 2 * size, hidden), stack("down_proj", hidden, size)
        gating = ClampedSwiGLU(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))
        router = Router(layer / "mlp" / "router", hidden, count, top_k, "softmax_of_chosen", bias=True)
        experts = Experts(at, [both[:, 0::2]], [both[:, 1::2]], [down], gating)
        return MixtureOfExperts(router, experts, interleaved=True)

    def slides(self, config: ModelConfig, index: int) -> bool:
        return is_local(config, index, index % 2 == 0)
