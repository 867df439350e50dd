"""What a vision family's tower and its preprocessing must agree on, from config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int32, UInt8

from tpullm.errors import CheckpointError
from tpullm.weights.config import ModelConfig

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
"""Qwen2.5-VL normalizes red, green and blue with these."""

# What transformers assumes for the keys that a vision_config leaves out.
_SIGLIP = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_IDEFICS3 = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_QWEN = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen2_5_vl": {
        **dict.fromkeys(("hidden_size", "out_hidden_size"), 3584),
        "depth": 32,
        "fullatt_block_indexes": [7, 15, 23, 31],
        "intermediate_size": 3420,
        "num_heads": 16,
        "patch_size": 14,
        "window_size": 112,
    },
    "qwen3_vl": {**_QWEN, "deepstack_visual_indexes": [8, 16, 24]},
    "qwen3_5": _QWEN,
    "gemma3": _SIGLIP | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16},
    "llama4": {"num_hidden_layers": 34, "num_attention_heads": 16, "image_size": 448, "patch_size": 14},
}
# These are for videos, for the image processor, or for a head of the tower that is left out.
_IDLE_KEYS = """
    tokens_per_second spatial_patch_size size max_image_size use_base_siglip vision_use_head
    tie_word_embeddings
"""


def vision_config(config: ModelConfig) -> ModelConfig:
    vision = config.section("vision_config")
    vision.require("num_channels", 3)
    vision.require("in_channels", 3)
    vision.require("in_chans", 3)
    vision.skip(*_IDLE_KEYS.split())
    family = str(config.values.get("model_type")).removesuffix("_moe")
    if family.startswith("qwen"):
        vision = vision.with_aliases({"depth": "num_hidden_layers", "num_heads": "num_attention_heads"})
    return vision.with_defaults(_DEFAULTS.get(family, {}))


@dataclass(frozen=True)
class Patching:
    """How a picture is cut up."""

    size: int
    """Pixels along a side of a patch."""
    merge: int
    """Patches along a side of a token."""
    side: int | None = None
    """Patches along a side of a tile. None for a tower that takes whole pictures of any shape."""

    @classmethod
    def of_smolvlm(cls, config: ModelConfig) -> "Patching":
        return cls._of_tiles(vision_config(config), config.integer("scale_factor", 2))

    @classmethod
    def of_gemma3(cls, config: ModelConfig) -> "Patching":
        vision, count = vision_config(config), config.integer("mm_tokens_per_image", 256)
        side = vision.integer("image_size") // vision.integer("patch_size")
        if math.isqrt(count) ** 2 != count or not side or side % math.isqrt(count):
            raise CheckpointError(
                f"{config.name('mm_tokens_per_image')} is {count}, and {side} x {side} patches cannot be "
                "pooled into that many squares"
            )
        return cls._of_tiles(vision, side // math.isqrt(count))

    @classmethod
    def of_llama4(cls, config: ModelConfig) -> "Patching":
        vision = vision_config(config)
        vision.require("pixel_shuffle_ratio", 1, 0.5, 0.25)
        return cls._of_tiles(vision, round(1 / vision.number("pixel_shuffle_ratio", 0.5)))

    @classmethod
    def of_qwen(cls, config: ModelConfig) -> "Patching":
        vision = vision_config(config)
        return cls(vision.integer("patch_size"), vision.integer("spatial_merge_size", 2))

    @classmethod
    def _of_tiles(cls, vision: ModelConfig, merge: int) -> "Patching":
        edge, size = vision.integer("image_size"), vision.integer("patch_size")
        if edge % (size * merge):
            raise CheckpointError(
                f"{vision.name('image_size')} is {edge}, which is not a whole number of tokens "
                f"of {merge} patches of {size} pixels"
            )
        return cls(size, merge, edge // size)

    @property
    def values(self) -> int:
        return 3 * self.size**2

    @property
    def tile_edge(self) -> int:
        assert self.side is not None
        return self.side * self.size

    @property
    def tile_tokens(self) -> int:
        assert self.side is not None
        return (self.side // self.merge) ** 2

    def cut(
        self, pixels: UInt8[np.ndarray, "height width 3"]
    ) -> tuple[UInt8[np.ndarray, "patches values"], Int32[np.ndarray, "2"]]:
        """Return the patches, with those of each token together, and how many rows and columns they make."""
        grid = np.array(pixels.shape[:2], np.int32) // self.size
        rows, columns = grid // self.merge
        nested = pixels.reshape(rows, self.merge, self.size, columns, self.merge, self.size, 3)
        return nested.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, self.values), grid
