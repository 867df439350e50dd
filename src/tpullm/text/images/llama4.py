"""Llama 4: a picture is laid, undistorted, on the canvas of tiles that fits it best."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from tpullm.errors import RequestError
from tpullm.text.images.base import BaseProcessor, Piece, tiles_of
from tpullm.text.images.settings import ImageSettings
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching

_MOST_TILES = 256


class _Markers(NamedTuple):
    image: int
    image_start: int
    image_end: int
    tile_x_separator: int
    tile_y_separator: int


_PUBLISHED, _PUBLISHED_PATCH = _Markers(200_090, 200_080, 200_081, 200_084, 200_085), 200_092


class Llama4Processor(BaseProcessor):
    OPTIONS = ("max_patches", "resize_to_max_canvas")

    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        self.filler = config.integer("image_token_index", _PUBLISHED_PATCH, low=0)
        patching = Patching.of_llama4(config)
        self._edge, self.max_tokens = patching.tile_edge, patching.tile_tokens
        settings.stored.require("size", {"height": self._edge, "width": self._edge})
        most = settings.integer("max_patches", default=16, high=_MOST_TILES)
        self._grids = [(x, y) for x in range(1, most + 1) for y in range(1, most // x + 1)]
        self._fills = settings.flag("resize_to_max_canvas", False)
        self._filter = settings.filter(Image.Resampling.BILINEAR)

    @property
    def placeholder(self) -> int:
        return self._markers.image

    def count_tokens(self, width: int, height: int) -> int:
        tiles = math.prod(self._grid(width, height))
        return (tiles + (tiles > 1)) * self.max_tokens

    def pieces(self, image: Image.Image) -> Sequence[Piece]:
        edge, markers, (columns, rows) = self._edge, self._markers, self._grid(*image.size)
        canvas = Image.new("RGB", (columns * edge, rows * edge))
        canvas.paste(image.resize(self._fitted(image.size, canvas.size), self._filter))
        pieces: list[Piece] = [markers.image_start]
        if rows * columns > 1:
            for count, tile in enumerate(tiles_of(canvas, edge, self.max_tokens), 1):
                pieces += [tile, markers.tile_x_separator if count % columns else markers.tile_y_separator]
            canvas = image.resize((edge, edge), self._filter)
        return [*pieces, markers.image, *tiles_of(canvas, edge, self.max_tokens), markers.image_end]

    @cached_property
    def _markers(self) -> _Markers:
        if self.tokenizer is None and self.filler == _PUBLISHED_PATCH:
            return _PUBLISHED
        ids = {f"<|{name}|>": self._encode(f"<|{name}|>") for name in _Markers._fields}
        if missing := [marker for marker, tokens in ids.items() if len(tokens) != 1]:
            raise RequestError(f"This model's images need {', '.join(missing)}, which its tokenizer lacks.")
        return _Markers(*(tokens[0] for tokens in ids.values()))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Choose the columns and rows that enlarge the picture least, or else shrink it least."""
        # Ties decide between canvases, so this is float32 as in transformers.
        canvases = np.array(self._grids, np.float32) * self._edge
        scales = (canvases / np.array([width, height], np.float32)).min(axis=1)
        enlarging = scales[scales >= 1]
        best = enlarging.min() if len(enlarging) and not self._fills else scales.max()
        return min((self._grids[index] for index in np.flatnonzero(scales == best)), key=math.prod)

    def _fitted(self, size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
        """Return the picture's size on the canvas. Unless it fills that, it grows only to one tile."""
        (width, height), (room_x, room_y) = size, canvas
        if not self._fills:
            room_x, room_y = min(max(width, self._edge), room_x), min(max(height, self._edge), room_y)
        if room_x / width < room_y / height:
            return room_x, max(1, min(math.floor(height * (room_x / width)), room_y))
        return max(1, min(math.floor(width * (room_y / height)), room_x)), room_y
