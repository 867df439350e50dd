"""Each family's way from a picture to the tiles and tokens that its model reads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32
from PIL import Image

from tpullm.batch.media import EncoderInput, Layout
from tpullm.errors import ConfigError, RequestError
from tpullm.text.images.base import BaseProcessor, ImageSettings, Piece, tiles_of
from tpullm.text.images.pictures import MAX_PIXELS
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import CLIP_MEAN, CLIP_STD, Patching

# Gemma 3
_BEFORE_WHOLE = "Here is the original image "
_BEFORE_CROPS = " and here are some crops to help you see better"
_CROPPING = [f"pan_and_scan_{name}" for name in ("min_crop_size", "max_num_crops", "min_ratio_to_activate")]
# Llama 4
_MOST_TILES = 256
# Qwen2.5-VL and Qwen3-VL
_LEAST_PIXELS = ("min_pixels", "size.shortest_edge", "size.min_pixels")
_MOST_PIXELS = ("max_pixels", "size.longest_edge", "size.max_pixels")
_THINNEST = 200
"""transformers refuses a picture with a larger ratio of edges. Here it is squeezed if it must be."""
# SmolVLM and Idefics3
_LONGEST_EDGE = 4096
_AROUND = "<fake_token_around_image>"


class Gemma3Processor(BaseProcessor):
    """A picture is stretched over one tile. With pan and scan, a long one is also shown in parts."""

    OPTIONS = ("do_pan_and_scan", *_CROPPING)
    bidirectional = True
    takes_bare_placeholders = True  # Programs that use the model for text alone rely on it.

    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        def token(name: str, default: int) -> int:
            older_spelling = config.integer(f"{name}_token_index", default, low=0)
            return config.integer(f"{name}_token_id", older_spelling, low=0)

        self.filler = token("image", 262_144)
        self.placeholder, self._after = token("boi", 255_999), token("eoi", 256_000)
        patching = Patching.of_gemma3(config)
        self._edge, self.max_tokens = patching.tile_edge, patching.tile_tokens
        settings.stored.require("size", {"height": self._edge, "width": self._edge})
        self._filter = settings.filter(Image.Resampling.BILINEAR)
        self._pans = settings.flag("do_pan_and_scan", False)
        self._least_edge = settings.integer(_CROPPING[0], default=256)
        self._most_crops = settings.integer(_CROPPING[1], default=4)
        self._least_ratio = settings.number(_CROPPING[2], default=1.2)

    def count_tokens(self, width: int, height: int) -> int:
        return (1 + len(self._crops(width, height))) * self.max_tokens

    def pieces(self, image: Image.Image) -> Sequence[Piece]:
        if not (crops := self._crops(*image.size)):
            return self._tile(image)
        parts = [piece for box in crops for piece in (" ", *self._tile(image.crop(box)))]
        return [_BEFORE_WHOLE, *self._tile(image), _BEFORE_CROPS, *parts]

    def _tile(self, image: Image.Image) -> list[Piece]:
        pixels = np.asarray(image.resize((self._edge, self._edge), self._filter))
        return ["\n\n", self.placeholder, EncoderInput.of(pixels, self.max_tokens), self._after, "\n\n"]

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


class _Markers(NamedTuple):
    image: int
    image_start: int
    image_end: int
    tile_x_separator: int
    tile_y_separator: int


_PUBLISHED, _PUBLISHED_PATCH = _Markers(200_090, 200_080, 200_081, 200_084, 200_085), 200_092


class Llama4Processor(BaseProcessor):
    """A picture is laid, undistorted, on the canvas of tiles that fits it best."""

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

    @cached_property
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


class Qwen3VLProcessor(BaseProcessor):
    """A picture keeps its shape, and its tokens are numbered by row and column."""

    OPTIONS = ("size", "min_pixels", "max_pixels")
    LEAST_TOKENS, MOST_TOKENS = 64, 16_384
    """These hold if neither the user nor the checkpoint sets the areas."""

    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        usual = 248_056 if str(config.values.get("model_type")).startswith("qwen3_5") else 151_655
        self.filler = config.integer("image_token_id", usual, low=0)
        patching = Patching.of_qwen(config)
        self._unit = patching.size * patching.merge
        settings.allow_sizes("shortest_edge", "longest_edge")
        settings.stored.require("patch_size", patching.size)
        settings.stored.require("merge_size", patching.merge)
        self._filter = settings.filter(Image.Resampling.BICUBIC)
        area = self._unit**2
        self._least = settings.integer(*_LEAST_PIXELS, default=self.LEAST_TOKENS * area, high=MAX_PIXELS)
        self._most = settings.integer(*_MOST_PIXELS, default=self.MOST_TOKENS * area, high=MAX_PIXELS)
        if self._least > self._most and settings.is_given(*_LEAST_PIXELS):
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


class Qwen25VLProcessor(Qwen3VLProcessor):
    MEAN, STD = CLIP_MEAN, CLIP_STD
    LEAST_TOKENS, MOST_TOKENS = 4, 1280


class SmolVLMProcessor(BaseProcessor):
    """A picture is stretched over a grid of tiles, and then shown once more in one tile."""

    OPTIONS = ("size", "do_image_splitting")

    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        self.filler = config.integer("image_token_id", 128_257, low=0)
        patching = Patching.of_smolvlm(config)
        self._edge, self.max_tokens = patching.tile_edge, patching.tile_tokens
        settings.allow_sizes("longest_edge")
        settings.stored.require("max_image_size", {"longest_edge": self._edge})
        self._longest = settings.integer("size.longest_edge", default=4 * self._edge, high=_LONGEST_EDGE)
        self._splits = settings.flag("do_image_splitting", True)
        self._filter = settings.filter(Image.Resampling.LANCZOS)

    def count_tokens(self, width: int, height: int) -> int:
        columns, rows = self._grid(*self._scaled(width, height))
        return (rows * columns + (rows * columns > 1)) * self.max_tokens

    def pieces(self, image: Image.Image) -> Sequence[Piece]:
        # Each resize starts from the one before, as in training.
        image = image.resize(self._scaled(*image.size), self._filter)
        columns, rows = self._grid(*image.size)
        image = image.resize((columns * self._edge, rows * self._edge), self._filter)
        tiles, text = list(tiles_of(image, self._edge, self.max_tokens)), ""
        if len(tiles) > 1:
            tiles += tiles_of(image.resize((self._edge,) * 2, self._filter), self._edge, self.max_tokens)
            for row in range(1, rows + 1):
                text += "".join(f"{_AROUND}<row_{row}_col_{i + 1}><image>" for i in range(columns)) + "\n"
            text += "\n"
        ids = self._encode(f"{text}{_AROUND}<global-img><image>{_AROUND}")
        if ids.count(self.filler) != len(tiles):
            raise RequestError(f"The tokenizer does not give <image> config.json's id for it, {self.filler}.")
        remaining = iter(tiles)
        return [next(remaining) if token == self.filler else token for token in ids]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """Return the size with the longer edge as set, and the shorter in proportion and even."""
        ratio = width / height
        shorter = int(self._longest / ratio if width >= height else self._longest * ratio)
        shorter = max(1, shorter + shorter % 2)
        return (self._longest, shorter) if width >= height else (shorter, self._longest)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return enough columns and rows for the longer edge, and then for the shorter in proportion."""
        if not self._splits:
            return 1, 1
        ratio, along = width / height, -(-max(width, height) // self._edge)
        shorter = int(along * self._edge / ratio if width >= height else along * self._edge * ratio)
        across = max(1, -(-shorter // self._edge))
        return (along, across) if width >= height else (across, along)
