"""SmolVLM and Idefics3: a picture is stretched over a grid of tiles, and then shown once more in one tile."""

from collections.abc import Sequence

from PIL import Image

from tpullm.errors import RequestError
from tpullm.text.images.base import BaseProcessor, Piece, tiles_of
from tpullm.text.images.settings import ImageSettings
from tpullm.weights.config import ModelConfig
from tpullm.weights.vision import Patching

_LONGEST = 4096
_AROUND = "<fake_token_around_image>"


class SmolVLMProcessor(BaseProcessor):
    OPTIONS = ("size", "do_image_splitting")

    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        self.filler = config.integer("image_token_id", 128_257, low=0)
        patching = Patching.of_smolvlm(config)
        self._edge, self.max_tokens = patching.tile_edge, patching.tile_tokens
        settings.allow_sizes("longest_edge")
        settings.stored.require("max_image_size", {"longest_edge": self._edge})
        self._longest = settings.integer("size.longest_edge", default=4 * self._edge, high=_LONGEST)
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
