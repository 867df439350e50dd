"""Gemma 3: a picture is stretched over one tile. With pan and scan, a long one is also shown in parts."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from tpullm.batch.media import EncoderInput
from tpullm.text.images.base import BaseProcessor, Piece
from tpullm.text.images.settings import ImageSettings
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching

_BEFORE_WHOLE, _BEFORE_CROPS = (
    "Here is the original image ",
    " and here are some crops to help you see better",
)
_CROPPING = [f"pan_and_scan_{name}" for name in ("min_crop_size", "max_num_crops", "min_ratio_to_activate")]


class Gemma3Processor(BaseProcessor):
    OPTIONS = ("do_pan_and_scan", *_CROPPING)
    bidirectional = True
    takes_bare_placeholders = True  # Programs that use the model for text alone rely on it.

    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        def token(name: str, default: int) -> int:
            older_spelling = config.integer(f"{name}_token_index", default, low=0)
            return config.integer(f"{name}_token_id", older_spelling, low=0)

        self.filler = token("image", 262_144)
        self._before, self._after = token("boi", 255_999), token("eoi", 256_000)
        patching = Patching.of_gemma3(config)
        self._edge, self.max_tokens = patching.tile_edge, patching.tile_tokens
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
        parts = [piece for box in crops for piece in (" ", *self._tile(image.crop(box)))]
        return [_BEFORE_WHOLE, *self._tile(image), _BEFORE_CROPS, *parts]

    def _tile(self, image: Image.Image) -> list[Piece]:
        pixels = np.asarray(image.resize((self._edge, self._edge), self._filter))
        return ["\n\n", self._before, EncoderInput.of(pixels, self.max_tokens), self._after, "\n\n"]

    def _crops(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        """Return nearly square boxes along the longer edge, or none if they would be too small."""
        longer, shorter = max(width, height), min(width, height)
        if not self._pans or longer / shorter < self._least_ratio:
            return []
        count = min(int(longer / shorter + 0.5), longer // self._least_edge)
        count = min(max(2, count), self._most_crops)
        step = -(-longer // count)
        if min(step, shorter) < self._least_edge:
            return []
        cuts = [(start, min(start + step, longer)) for start in range(0, longer, step)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in cuts]
