"""Pictures as people have them, brought to upright 8-bit RGB."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tpullm.base.arguments import is_array
from tpullm.errors import RequestError

MAX_PIXELS = 80_000_000
MAX_EDGE = 65_535
"""Resizing takes memory in proportion to an edge, however thin the picture."""

# Pillow knows many more, and reads one of them, EPS, by running a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class Picture:
    """A picture whose size has been checked, from its header alone if it is a file."""

    def __init__(self, source: object, name: str) -> None:
        self._name = name
        self._source = self._resolved(source)
        if isinstance(self._source, np.ndarray):
            self.height, self.width = self._source.shape[:2]
            self._check_size(self.width, self.height)
        else:
            with self._opened() as image:
                self.width, self.height = image.size

    def decode(self) -> Image.Image:
        """Return the picture upright, so its width and height may have changed places."""
        if isinstance(self._source, np.ndarray):
            return _flattened(Image.fromarray(self._bytes(self._source)))
        with self._opened() as image:
            upright = ImageOps.exif_transpose(image)
            is_deep = upright.mode.startswith(("I", "F"))
            return _flattened(self._narrowed(upright, image.format) if is_deep else upright)

    def _resolved(self, source: object) -> Image.Image | np.ndarray | Path | bytes:
        if isinstance(source, Image.Image):
            return source
        if isinstance(source, bytes | bytearray):
            return bytes(source)
        if isinstance(source, str) and source[:5].lower() == "data:":
            return self._data_of(source)
        if isinstance(source, str) and _URL.match(source):
            raise self._refuse(
                f"is the URL {source!r:.80}, and tpullm fetches no URLs. "
                "Download it, and pass the picture, its path or a data URL"
            )
        if isinstance(source, str | os.PathLike):
            if not os.path.isfile(source):
                raise self._refuse(f"is {os.fspath(source)!r:.200}, which is not a file")
            return Path(os.fsdecode(source))
        if is_array(source):
            return self._channels_last(source)
        raise self._refuse(f"is a {type(source).__name__}. Give a PIL image, an array, a path or a data URL")

    def _data_of(self, url: str) -> bytes:
        header, _, payload = url.partition(",")
        if header[5:].lower().startswith(("video/", "audio/")):
            raise self._refuse(f"is {header[5:10]}, and tpullm takes only text and images")
        if not header.lower().endswith(";base64"):
            raise self._refuse(f"starts with {url!r:.40}, not like 'data:image/png;base64,'")
        try:
            text = "".join(unquote(payload).split())
            return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
        except ValueError as error:
            raise self._refuse(f"is a data URL whose base64 is damaged or cut off ({error})") from None

    def _channels_last(self, source: object) -> np.ndarray:
        try:
            array = np.asarray(source)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refuse(f"cannot be read as a NumPy array ({error})") from error
        if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] in (1, 3, 4):
            array = np.moveaxis(array, 0, 2)
        if array.ndim != 2 and (array.ndim != 3 or not 1 <= array.shape[2] <= 4):
            video = " tpullm takes no video, and several pictures go in a list." if array.ndim > 3 else ""
            raise self._refuse(
                f"is an array of shape {array.shape}.{video} Give [height, width] or [height, width, 1 to 4]"
            )
        return array[..., 0] if array.shape[2:] == (1,) else array

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        source = self._source
        assert not isinstance(source, np.ndarray)
        try:
            if isinstance(source, Image.Image):
                self._check_size(*source.size)
                yield source
                return
            with _open(source) as image:
                self._check_size(*image.size)
                yield image
        except (RequestError, MemoryError):
            raise
        except Image.DecompressionBombError as error:
            raise self._refuse(f"is too large: the limit is {MAX_PIXELS:,} pixels. {error}"[:-1]) from None
        except UnidentifiedImageError:
            formats = ", ".join(_FORMATS)
            raise self._refuse(f"is cut off, or is not a picture in one of the formats {formats}") from None
        except Exception as error:  # Pillow's decoders raise errors of many types.
            raise self._refuse(f"cannot be read, and may be cut off or damaged: {error}") from error

    def _check_size(self, width: int, height: int) -> None:
        if not width or not height:
            raise self._refuse(f"is empty: it has {width} x {height} pixels")
        if width * height > MAX_PIXELS or max(width, height) > MAX_EDGE:
            raise self._refuse(
                f"has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} pixels, "
                f"with {MAX_EDGE:,} along an edge. Scale it down"
            )

    def _narrowed(self, image: Image.Image, file_format: str | None) -> Image.Image:
        """Bring deep greys to 8 bits. Pillow's own conversion would clip them at 255."""
        values = np.asarray(image)
        # Mode I states no depth. Pillow uses it for converted 8-bit pictures, and for some 16-bit files.
        is_8_bit = image.mode == "I" and file_format not in ("PNG", "PPM") and values.max() <= 255
        grey = self._bytes(values, 1 if image.mode == "F" else 255 if is_8_bit else 65_535)
        if "transparency" in image.info:
            grey = np.where(values == image.info["transparency"], np.uint8(255), grey)
        return Image.fromarray(grey)

    def _bytes(self, values: np.ndarray, white: int | None = None) -> np.ndarray:
        kind = values.dtype.kind
        if values.dtype == np.uint8:
            return values
        if kind not in "biuf":
            raise self._refuse(f"is an array of {values.dtype}. Give uint8")
        white = white or (1 if kind in "bf" else 65_535 if (kind, values.itemsize) == ("u", 2) else 255)
        low, high = values.min(), values.max()
        if not 0 <= low <= high <= white:
            raise self._refuse(
                f"has {values.dtype} values from {low} to {high}, which must be from 0 to {white}. Give uint8"
            )
        return np.rint(values.astype(np.float32) * np.float32(255 / white)).astype(np.uint8)

    def _refuse(self, problem: str) -> RequestError:
        return RequestError(f"{self._name} {problem}.")


def _open(source: Path | bytes) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)


def _flattened(image: Image.Image) -> Image.Image:
    """Convert to RGB. What is transparent shows white, as on a page."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    straight = image.convert("LA") if image.mode == "La" else image
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, straight.convert("RGBA")).convert("RGB")
