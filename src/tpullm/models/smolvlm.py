"""SmolVLM and Idefics3: a SigLIP tower on square tiles, before a Llama."""

from typing import ClassVar

from flax import nnx
from jaxtyping import Array, Float

from tpullm.layers import vision
from tpullm.layers.decoder import VisionDecoder
from tpullm.layers.loader import Loader
from tpullm.layers.vision import Stream, load_siglip, siglip_last_norm
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching, vision_config


class SmolVLMText(Llama):
    bodies = ("model.text_model",)
    unused: ClassVar[tuple[str, ...]] = ("model.vision_model.", "model.connector.")


class SmolVLM(SmolVLMText, VisionDecoder):
    unused = ()

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        tower_config, patching = vision_config(config), Patching.of_smolvlm(config)
        model = vision.unquantized(loader) / "model"
        self.tower = load_siglip(
            tower_config,
            model / "vision_model",
            patching,
            lambda: _Connector(tower_config, model, patching, self.hidden_size),
        )


class _Connector(nnx.Module):
    def __init__(self, config: ModelConfig, model: Loader, patching: Patching, hidden_size: int) -> None:
        self.norm = siglip_last_norm(config, model / "vision_model")
        self.joined = config.integer("hidden_size") * patching.merge**2
        at = model / "connector.modality_projection.proj"
        self.projection = vision.load_linear(at, hidden_size, self.joined, bias=False)

    def __call__(self, x: Stream) -> Float[Array, "tokens hidden"]:
        return self.projection(self.norm(x).reshape(-1, self.joined))
