"""Images of every depth and kind keep their values."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from onnxcc.base.arrays import Port
from onnxcc.base.errors import InputError
from onnxcc.tools.data.files import read_feeds


@pytest.fixture
def read(tmp_path):
    def read(image, name, shape, dtype, raw_pixels=False, **saving):
        path = tmp_path / name
        path.write_bytes(image) if isinstance(image, bytes) else image.save(path, **saving)
        return next(read_feeds([path], [Port("x", np.dtype(dtype), shape)], print, raw_pixels))["x"]

    return read


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_text_on_a_transparent_ground_shows(read, mode, ink, paper):
    image = Image.fromarray(np.uint8([[[ink] * 3 + [255], [ink] * 3 + [0]]])).convert(mode)
    assert read(image, "i.png", (1, 2), "uint8").tolist() == [[ink, paper]]
    assert read(image, "i.png", ("h", "w", 3), "uint8").tolist() == [[[ink] * 3, [paper] * 3]]
    assert read(image, "i.png", ("h", "w", 4), "uint8")[0, :, 3].tolist() == [255, 0]


@pytest.mark.parametrize("name", ["i.png", "i.tif", "i.pgm"])
def test_sixteen_bits(read, name):
    depths = np.uint16([[1500, 1501], [0, 65535]])
    image = Image.fromarray(depths)
    np.testing.assert_array_equal(read(image, name, ("h", "w"), "uint16"), depths)
    np.testing.assert_allclose(read(image, name, (3, 2, 2), "f"), [depths / 65535] * 3, 1e-6)
    np.testing.assert_allclose(read(image, name, (2, 2), "f", raw_pixels=True), depths / 257, 1e-6)
    assert read(image, name, (2, 2), "int8").tolist() == [[-122, -122], [-128, 127]]
    assert read(image, name, (2, 4), "int32")[0].tolist() == [1500, 1500, 1501, 1501]
    with pytest.raises(InputError, match="outside the range"):
        read(image, name, (2, 2), "int16")


def deep_png(pixels, colour_type):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], 1, 16, colour_type, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(b"\0" + pixels.tobytes()), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def test_sixteen_bits_in_colour(read):
    pixels, shape = np.array([[[1500, 2, 4095], [300, 4000, 0]]], ">u2"), ("h", "w", 3)
    ppm = b"P6 2 1 4095\n" + pixels.tobytes()
    np.testing.assert_array_equal(read(deep_png(pixels, 2), "i.png", shape, "uint16"), pixels)
    np.testing.assert_array_equal(read(ppm, "i.ppm", shape, "uint16"), pixels)
    np.testing.assert_allclose(read(ppm, "i.ppm", shape, "f"), pixels / 4095, 1e-6)


def test_bits_that_cannot_be_read_are_not_dropped_for_an_input_that_takes_them(read):
    grey_and_alpha = deep_png(np.array([[[1500, 65535]]], ">u2"), 4)
    assert read(grey_and_alpha, "i.png", (1, 1), "uint8").item() == 1500 >> 8
    with pytest.raises(InputError, match="only 8 of the 16 bits"):
        read(grey_and_alpha, "i.png", (1, 1), "uint16")


@pytest.mark.parametrize("stored", [np.int32([[-7, 2**30 + 1]]), np.float32([[-0.25, 1e6]])])
def test_measurements_are_left_as_stored(read, stored):
    image = Image.fromarray(stored)
    np.testing.assert_array_equal(read(image, "i.tif", (1, 2), stored.dtype), stored)
    np.testing.assert_array_equal(read(image, "i.tif", (3, 1, 2), "float64"), [stored] * 3)
    with pytest.raises(InputError, match=r"outside the range|fractions"):
        read(image, "i.tif", (1, 2), "uint8")


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr", "LAB", "P", "1"])
def test_colour_models_and_rotation(read, mode):
    pixels = np.uint8([[0, 255, 255], [0, 0, 255]])
    image = Image.fromarray(pixels).convert("RGB").convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6
    result = read(image, "i.tif", (3, "h", "w"), "int32", exif=exif)
    np.testing.assert_allclose(result, [np.rot90(pixels, -1)] * 3, atol=2)
