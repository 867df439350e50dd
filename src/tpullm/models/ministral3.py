"""Ministral 3: Mistral with YaRN, and with queries that grow beyond the length that it was trained on.

`mistral3` is the type of a checkpoint with a vision tower. Its text model is this one or Mistral.
"""

from tpullm.layers.decoder import Decoder
from tpullm.layers.loader import Loader
from tpullm.layers.rope import Positional, TunedRope
from tpullm.models.llama import head_dim
from tpullm.models.mistral import Mistral
from tpullm.weights.config import TEXT_MODEL_TYPE, ModelConfig

_TOWER = ("vision_tower.", "multi_modal_projector.")


class Ministral3(Mistral):
    defaults = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1_000_000,
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    }
    unused = _TOWER
    idle_keys = "llama_4_scaling"  # Mistral's own spelling of llama_4_scaling_beta

    def rope(self, config: ModelConfig, index: int) -> Positional:
        return TunedRope.of(config, head_dim(config), self.theta)


class MistralSmall3(Mistral):
    unused = _TOWER


def load_mistral3(config: ModelConfig, loader: Loader) -> Decoder:
    config.skip(
        "multimodal_projector_bias", "projector_hidden_act", "spatial_merge_size", "vision_feature_layer"
    )
    text_models = {"mistral": MistralSmall3, "ministral3": Ministral3}
    return text_models[config.choice(TEXT_MODEL_TYPE, list(text_models), "mistral")](config, loader)
