"""Mixtral: Mistral with experts in place of every MLP."""

from tpullm.layers.decoder import Tokenwise
from tpullm.layers.loader import Loader
from tpullm.layers.moe import Experts, MixtureOfExperts, Router
from tpullm.models.mistral import Mistral
from tpullm.weights.config import ModelConfig


class Mixtral(Mistral):
    defaults = {**Mistral.defaults, "sliding_window": None, "rms_norm_eps": 1e-5}
    theta = 1_000_000

    def load_mlp(self, config: ModelConfig, layer: Loader, index: int) -> Tokenwise:
        at = layer.under("block_sparse_moe", "mlp", holding="gate.weight")
        count = config.integer("num_experts", config.integer("num_local_experts", 8))
        hidden, size = config.integer("hidden_size"), config.integer("intermediate_size")
        top_k, activation = config.integer("num_experts_per_tok", 2), self.activation(config)
        router = Router(at / "gate", hidden, count, top_k, "softmax_of_chosen")
        experts = Experts.load(at / "experts", count, hidden, size, activation, names=("w1", "w3", "w2"))
        return MixtureOfExperts(router, experts)
