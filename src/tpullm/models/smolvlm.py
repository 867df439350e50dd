"""SmolVLM and Idefics3: a SigLIP tower on square tiles, before a Llama."""

from typing import ClassVar

from flax import nnx
from jaxtyping import Array, Float

from tpullm.layers.decoder import VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.layers.vision import Stream, load_linear, load_siglip, siglip_norm
from tpullm.models.llama import Llama
from tpullm.weights.config import TEXT_MODEL_TYPE, ModelConfig
from tpullm.weights.vision import Patching, vision_config


class SmolVLMText(Llama):
    bodies = ("model.text_model",)
    unused: ClassVar[tuple[str, ...]] = ("model.vision_model.", "model.connector.")
    idle_keys = "scale_factor pixel_shuffle_factor perceiver_config image_seq_len"

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.require(TEXT_MODEL_TYPE, "llama")
        super().__init__(config, loader)


class SmolVLM(SmolVLMText, VisionDecoder):
    unused = ()

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        tower_config, patching = vision_config(config), Patching.of_smolvlm(config)
        model = loader.unquantized() / "model"
        connector = _Connector(tower_config, model, patching, self.hidden_size)
        self.tower = load_siglip(tower_config, model / "vision_model", patching, connector)


class _Connector(nnx.Module):
    def __init__(self, config: ModelConfig, model: Loader, patching: Patching, hidden_size: int) -> None:
        self.norm = siglip_norm(config, model / "vision_model.post_layernorm")
        self.joined = config.integer("hidden_size") * patching.merge**2
        at = model / "connector.modality_projection.proj"
        self.projection = load_linear(at, hidden_size, self.joined, bias=False)

    def __call__(self, x: Stream) -> Float[Array, "tokens hidden"]:
        return self.projection(self.norm(x).reshape(-1, self.joined))
