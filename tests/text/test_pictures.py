import base64
import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.tiny_vision import noise
from tpullm import RequestError
from tpullm.text.images.pictures import Picture

PIXELS = np.asarray(noise(7, 5))


def decoded(source):
    return np.asarray(Picture(source, "Image 0").decode())


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def png_header(width, height):
    data = bytearray(saved(noise(1, 1)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def test_every_form_gives_the_same_pixels(tmp_path):
    image, path = Image.fromarray(PIXELS), tmp_path / "a café.png"
    image.save(path)
    arrays = [PIXELS, PIXELS / 255, PIXELS.astype(np.uint16) * 257, np.moveaxis(PIXELS, 2, 0)]
    for source in (image, path, str(path), data_url(saved(image)), saved(image, "TIFF"), *arrays):
        np.testing.assert_array_equal(decoded(source), PIXELS)


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_turns_a_picture_upright(orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for kind in ("PNG", "TIFF"):
        data = saved(Image.fromarray(PIXELS), kind, exif=exif)
        for source in (data, Image.open(io.BytesIO(data))):
            np.testing.assert_array_equal(decoded(source), np.rot90(PIXELS, turns))


def palette(transparent):
    image = Image.new("P", (1, 1), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return saved(image, **({"transparency": 1} if transparent else {}))


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        (Image.new("RGBA", (1, 1), (0, 0, 0, 0)), [255, 255, 255]),
        (Image.new("RGBA", (1, 1), (255, 0, 0, 51)), [255, 204, 204]),
        (Image.new("LA", (1, 1), (9, 0)), [255, 255, 255]),
        (Image.new("L", (1, 1), 77), [77, 77, 77]),
        (Image.new("1", (1, 1), 1), [255, 255, 255]),
        (palette(transparent=False), [10, 20, 30]),
        (palette(transparent=True), [255, 255, 255]),
        (saved(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF"), [255, 0, 0]),
        (saved(Image.new("I;16", (1, 1), 100 * 257)), [100, 100, 100]),
        (Image.new("L", (1, 1), 200).convert("I"), [200, 200, 200]),
        (saved(Image.new("I", (1, 1), 200), "TIFF"), [200, 200, 200]),
        (Image.new("I", (1, 1), 100 * 257), [100, 100, 100]),
        (b"P5 1 1 65535\n\x00\xc8", [1, 1, 1]),
    ],
    ids=range(13),
)
def test_colour_modes(source, colour):
    assert decoded(source).tolist() == [[colour]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(noise(64, 64))[:-2000], "cut off"),
        (saved(noise(64, 64), "JPEG")[:-500], "cut off"),
        (b"%PDF-1.7", "not a picture"),
        (png_header(10_000, 9_000), "limit is 80,000,000 pixels"),
        (png_header(60_000, 60_000), "limit is 80,000,000 pixels"),
        (np.broadcast_to(np.uint8(0), (1, 70_000, 3)), "65,535 along an edge"),
        (np.zeros((0, 3, 3), np.uint8), "is empty"),
        (np.zeros((2, 8, 8, 3), np.uint8), "no video"),
        (np.full((2, 2, 3), np.nan), "values from nan"),
        ("https://example.com/a.png", "fetches no URLs"),
        ("data:audio/wav;base64,AAAA", "only text and images"),
        ("data:image/png;base64,@@", "base64 is damaged"),
        ("no such file.png", "not a file"),
        (7, "is a int"),
    ],
    ids=range(14),
)
def test_bad_pictures_are_refused_before_any_large_allocation(source, message):
    Image.init()
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=f"Image 0 .*{message}"):
            decoded(source)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
