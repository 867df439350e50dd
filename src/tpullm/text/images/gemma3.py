"""Gemma 3: a picture is stretched over one tile. With pan and scan, a long one is also shown in parts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tpullm.batch.media import EncoderInput
from tpullm.text.images.base import BaseProcessor, Piece
from tpullm.text.images.settings import Settings
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching

_CROPPING = [f"pan_and_scan_{name}" for name in ("min_crop_size", "max_num_crops", "min_ratio_to_activate")]


class Processor(BaseProcessor):
    bidirectional = True
    takes_bare_placeholders = True  # programs that use the model for text alone rely on it

    def __init__(
        self, folder: Path, config: ModelConfig, tokenizer: Tokenizer | None, options: Mapping | None
    ) -> None:
        def token(name: str, default: int) -> int:
            return config.integer(
                f"{name}_token_id", config.integer(f"{name}_token_index", default, low=0), low=0
            )

        super().__init__(folder, config, tokenizer, token("image", 262_144))
        self._before, self._after = token("boi", 255_999), token("eoi", 256_000)
        patching = Patching.of_gemma3(config)
        self._edge, self.max_tokens = patching.tile_edge, patching.tile_tokens
        settings = Settings(folder, options, ["do_pan_and_scan", *_CROPPING])
        settings.stored.require("size", {"height": self._edge, "width": self._edge})
        self._filter = settings.filter(Image.Resampling.BILINEAR)
        self._pans = settings.flag("do_pan_and_scan", False)
        self._least_edge = settings.integer(_CROPPING[0], default=256)
        self._most_crops = settings.integer(_CROPPING[1], default=4)
        self._least_ratio = settings.number(_CROPPING[2], default=1.2)

    @property
    def placeholder(self) -> int:
        return self._before

    def count_tokens(self, width: int, height: int) -> int:
        return (1 + len(self._crops(width, height))) * self.max_tokens

    def pieces(self, image: Image.Image) -> Sequence[Piece]:
        if not (crops := self._crops(*image.size)):
            return self._tile(image)
        pieces = [
            "Here is the original image ",
            *self._tile(image),
            " and here are some crops to help you see better",
        ]
        return pieces + [piece for box in crops for piece in (" ", *self._tile(image.crop(box)))]

    def _tile(self, image: Image.Image) -> list[Piece]:
        pixels = np.asarray(image.resize((self._edge, self._edge), self._filter))
        return ["\n\n", self._before, EncoderInput.of(pixels, self.max_tokens), self._after, "\n\n"]

    def _crops(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        """Nearly square parts along the longer edge, or none if they would be too small."""
        longer, shorter = max(width, height), min(width, height)
        if not self._pans or longer / shorter < self._least_ratio:
            return []
        count = min(max(2, min(int(longer / shorter + 0.5), longer // self._least_edge)), self._most_crops)
        step = -(-longer // count)
        if min(step, shorter) < self._least_edge:
            return []
        cuts = [(start, min(start + step, longer)) for start in range(0, longer, step)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in cuts]
