"""What the families share: their settings, and putting a prompt's pictures in place of its placeholders."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from tpullm.base.arguments import Checks, config_check
from tpullm.base.files import is_present
from tpullm.batch.media import EncoderInput, Layout, Span
from tpullm.errors import CheckpointError, PromptTooLongError, RequestError
from tpullm.text.images.pictures import Picture
from tpullm.text.tokenizers.tokenizer import Tokenizer, load_tokenizer
from tpullm.weights.config import ModelConfig

_OPTION = "mm_processor_kwargs"
Piece = int | str | EncoderInput
"""A token id, some text, or what fills a span."""


class ImageSettings:
    """A processor's settings: the user's `mm_processor_kwargs`, over the checkpoint's own."""

    def __init__(self, folder: Path, options: Mapping[str, object] | None, known: Sequence[str]) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise config_check.refuse(_OPTION, options, "a dict")
        self._options = dict(options or {})
        config_check.names(_OPTION, self._options, known, {})
        self.stored = _stored_settings(folder)
        for key in ("do_resize", "do_rescale", "do_normalize"):
            self.stored.require(key, True)
        if not math.isclose(self.stored.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
            self.stored.require("rescale_factor", 1 / 255)

    def require_normalization(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """A tower normalizes on the device, as every published checkpoint of its family does."""
        for key, by_colour in (("image_mean", mean), ("image_std", std)):
            one_for_all = by_colour[:1] if len(set(by_colour)) == 1 else ()
            self.stored.require(key, list(by_colour), *one_for_all)

    def allow_sizes(self, *known: str) -> None:
        """Refuse a `size` of the user's that has other keys than these."""
        size = self._options.get("size", {})
        if not isinstance(size, Mapping):
            raise config_check.refuse(f"{_OPTION}['size']", size, f"a dict with {' or '.join(known)}")
        config_check.names(f"{_OPTION}['size']", size, known, {})

    def is_given(self, *spellings: str) -> bool:
        return any(_lookup(self._options, spelling) is not None for spelling in spellings)

    def integer(self, *spellings: str, default: int, high: float = math.inf) -> int:
        """Return the first of these settings that is set. "size.longest_edge" looks inside a dict."""
        check, name, value = self._find(spellings, default)
        return check.integer(name, value, 1, high)

    def number(self, key: str, default: float) -> float:
        check, name, value = self._find([key], default)
        return check.number(name, value, 0)

    def flag(self, key: str, default: bool) -> bool:
        check, name, value = self._find([key], default)
        return check.flag(name, value)

    def filter(self, default: Image.Resampling) -> Image.Resampling:
        self.stored.require("resample", *map(int, Image.Resampling))
        return Image.Resampling(self.stored.integer("resample", default, low=0))

    def _find(self, spellings: Sequence[str], default: object) -> tuple[Checks, str, object]:
        for spelling in spellings:
            if (value := _lookup(self._options, spelling)) is not None:
                return config_check, f"{spelling} in {_OPTION}", value
        for spelling in spellings:
            if (value := _lookup(self.stored.values, spelling)) is not None:
                return Checks(CheckpointError), self.stored.name(spelling), value
        return Checks(CheckpointError), f"the default {spellings[0]}", default


def _lookup(values: object, spelling: str) -> object:
    for key in spelling.split("."):
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def _stored_settings(folder: Path) -> ModelConfig:
    """Newer versions of transformers nest the settings in processor_config.json."""
    whole = ModelConfig.read_optional(folder / "processor_config.json")
    if "image_processor" in whole:
        return whole.section("image_processor")
    return ModelConfig.read_optional(folder / "preprocessor_config.json")


class BaseProcessor(ABC):
    OPTIONS: Sequence[str]
    """The keys that `mm_processor_kwargs` may have."""
    MEAN: Sequence[float] = (0.5, 0.5, 0.5)
    STD: Sequence[float] = (0.5, 0.5, 0.5)
    filler: int
    """The token id that stands at each position of a span."""
    bidirectional = False
    """Whether the tokens of a span all attend to each other."""
    takes_bare_placeholders = False
    """Whether a text with placeholders and no image runs, with a warning."""

    def __init__(
        self, folder: Path, config: ModelConfig, tokenizer: Tokenizer | None, options: Mapping | None
    ) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._vocab_size = config.integer("vocab_size")
        settings = ImageSettings(folder, options, self.OPTIONS)
        settings.require_normalization(self.MEAN, self.STD)
        self._configure(config, settings)

    @abstractmethod
    def _configure(self, config: ModelConfig, settings: ImageSettings) -> None:
        """Set `filler`, `max_tokens` and whatever else the family needs."""

    @cached_property
    def placeholder(self) -> int:
        """The token id that stands for a whole picture in a prompt."""
        return self.filler

    @abstractmethod
    def count_tokens(self, width: int, height: int) -> int:
        """Count the tokens that the vision tower makes of a picture."""

    @abstractmethod
    def pieces(self, image: Image.Image) -> Sequence[Piece]:
        """Return what takes the place of a picture's placeholder."""

    def lay_out(self, prompt: str | tuple[int, ...], images: Sequence[object], max_length: int) -> Layout:
        prompt_ids = self._encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
        placeholder = self.placeholder
        if self.takes_bare_placeholders and placeholder in prompt_ids and not images:
            warnings.warn("The prompt has an image placeholder and no image.", stacklevel=2)
        else:
            self._check_count(prompt_ids.count(placeholder), len(images))
        if not images:
            return Layout(prompt_ids)
        pictures = [Picture(image, f"Image {index}") for index, image in enumerate(images)]
        least = sum(self.count_tokens(picture.width, picture.height) for picture in pictures)
        _check_length(len(prompt_ids) - len(images) + least, max_length)
        remaining = iter(pictures)
        pieces: list[Piece] = []
        for token in prompt_ids:
            pieces += self.pieces(next(remaining).decode()) if token == placeholder else [token]
        ids: list[int] = []
        spans: list[Span] = []
        for piece in self._without_text(pieces):
            if isinstance(piece, EncoderInput):
                spans.append(Span(len(ids), piece, self.bidirectional))
                ids += [self.filler] * piece.num_tokens
            else:
                ids.append(piece)
        _check_length(len(ids), max_length)
        if max(ids) >= self._vocab_size:
            raise RequestError(
                f"An image needs the token id {max(ids)}, but the model has only {self._vocab_size} tokens. "
                "Check the image token ids in its config.json and its tokenizer."
            )
        return Layout(tuple(ids), tuple(spans))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The engine's tokenizer or else the folder's, since the markers around tiles need ids either way."""
        stored = any(is_present(self._folder / name) for name in ("tokenizer.json", "tokenizer.model"))
        return self._tokenizer or (load_tokenizer(self._folder) if stored else None)

    def _encode(self, text: str, add_special_tokens: bool = False) -> tuple[int, ...]:
        if self.tokenizer is None:
            raise RequestError(
                f"This model's images need the ids of {text!r:.60}, and {self._folder} has no tokenizer."
            )
        return tuple(self.tokenizer.encode(text, add_special_tokens))

    def _without_text(self, pieces: Sequence[Piece]) -> Iterator[int | EncoderInput]:
        """Encode each text with the white space beside it, as if the prompt had been written so."""

        def text_of(piece: Piece) -> str:
            if isinstance(piece, int) and self.tokenizer and self.tokenizer.token_bytes(piece).isspace():
                return self.tokenizer.token_text(piece)
            return piece if isinstance(piece, str) else ""

        for _, group in groupby(pieces, lambda piece: bool(text_of(piece))):
            run = list(group)
            ready = [piece for piece in run if not isinstance(piece, str)]
            yield from ready if len(ready) == len(run) else self._encode("".join(map(text_of, run)))

    def _check_count(self, placeholders: int, images: int) -> None:
        if placeholders != images:
            text = self.tokenizer.decode([self.placeholder]) if self.tokenizer else ""
            raise RequestError(
                f"The prompt has {placeholders} image placeholder(s) for {images} image(s). "
                f"It needs exactly one {text or 'placeholder'} (token id {self.placeholder}) for each."
            )


def tiles_of(canvas: Image.Image, edge: int, num_tokens: int) -> Iterator[EncoderInput]:
    """Cut a canvas into square tiles, row by row."""
    pixels = np.asarray(canvas)
    for top in range(0, canvas.height, edge):
        for left in range(0, canvas.width, edge):
            yield EncoderInput.of(pixels[top : top + edge, left : left + edge], num_tokens)


def _check_length(length: int, max_length: int) -> None:
    if length > max_length:
        raise PromptTooLongError(
            f"With its images the prompt has at least {length} tokens, and max_model_len leaves room for "
            f"{max_length}. Send fewer images, or lower their resolution with mm_processor_kwargs."
        )
