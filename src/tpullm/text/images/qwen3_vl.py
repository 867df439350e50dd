"""Qwen3-VL: a picture keeps its shape, and its tokens are numbered by row and column."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Int32
from PIL import Image

from tpullm.batch.media import EncoderInput, Layout
from tpullm.errors import ConfigError
from tpullm.text.images.base import BaseProcessor, Piece
from tpullm.text.images.pictures import MAX_PIXELS
from tpullm.text.images.settings import ImageSettings
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching

_LEAST = ("min_pixels", "size.shortest_edge", "size.min_pixels")
_MOST = ("max_pixels", "size.longest_edge", "size.max_pixels")
_THINNEST = 200
"""transformers refuses a picture with a larger ratio of edges. Here it is squeezed if it must be."""


class Qwen3VLProcessor(BaseProcessor):
    OPTIONS = ("size", "min_pixels", "max_pixels")

    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        usual = 248_056 if str(config.values.get("model_type")).startswith("qwen3_5") else 151_655
        self.filler = config.integer("image_token_id", usual, low=0)
        patching = Patching.of_qwen3_vl(config)
        self._unit = patching.size * patching.merge
        settings.allow_sizes("shortest_edge", "longest_edge")
        settings.stored.require("patch_size", patching.size)
        settings.stored.require("merge_size", patching.merge)
        self._filter = settings.filter(Image.Resampling.BICUBIC)
        area = self._unit**2
        self._least = settings.integer(*_LEAST, default=64 * area, high=MAX_PIXELS)
        self._most = settings.integer(*_MOST, default=16_384 * area, high=MAX_PIXELS)
        if self._least > self._most and settings.is_given(*_LEAST):
            raise ConfigError(
                f"mm_processor_kwargs asks for at least {self._least} pixels and at most {self._most}"
            )
        self._least = min(self._least, self._most)
        # Rounding an edge up to whole tokens can take a picture past either setting.
        least, most = self._least / area, self._most / area
        rounded_up = least + math.sqrt(least * (_THINNEST + 3)) + 1
        self.max_tokens = int(max(most, math.sqrt(most * _THINNEST), rounded_up))

    def count_tokens(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def pieces(self, image: Image.Image) -> Sequence[Piece]:
        columns, rows = self._grid(*image.size)
        resized = image.resize((columns * self._unit, rows * self._unit), self._filter)
        return [EncoderInput.of(np.asarray(resized), rows * columns)]

    def lay_out(self, prompt: str | tuple[int, ...], images: Sequence[object], max_length: int) -> Layout:
        layout = super().lay_out(prompt, images, max_length)
        return replace(layout, positions=self._positions(layout)) if images else layout

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of a picture's tokens."""
        unit, edges = self._unit, (width, height)
        grid = [round(edge / unit) for edge in edges]
        if math.prod(grid) * unit**2 > self._most:
            shrink = math.sqrt(width * height / self._most)
            grid = [max(1, math.floor(edge / shrink / unit)) for edge in edges]
        elif math.prod(grid) * unit**2 < self._least:
            grow = math.sqrt(self._least / (width * height))
            grid = [math.ceil(edge * grow / unit) for edge in edges]
        longest = self.max_tokens // min(grid)
        return min(grid[0], longest), min(grid[1], longest)

    def _positions(self, layout: Layout) -> Int32[np.ndarray, "3 tokens"]:
        """Number the tokens for M-RoPE. A picture takes as many positions as its longer edge has tokens."""
        positions = np.tile(np.arange(len(layout.token_ids), dtype=np.int32), (3, 1))
        for span in layout.spans:
            rows, columns = (edge // self._unit for edge in span.input.data.shape[:2])
            first = positions[0, span.start]
            positions[:, span.start : span.end] = first + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, span.end :] -= rows * columns - max(rows, columns)
        return positions
