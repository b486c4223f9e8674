"""Image files, fitted to an input's layout, size and type."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxcc.data.arrays import Port, kind_of
from onnxcc.errors import InputError, printable, quote

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: ("L", "grey"), 3: ("RGB", "RGB"), 4: ("RGBA", "RGBA")}
_LAYOUTS = {2: ("HW",), 3: ("CHW", "HWC", "NHW"), 4: ("NCHW", "NHWC")}


def read_image(
    path: Path, port: Port, raw_pixels: bool, fit: Callable[[str, int, int], int]
) -> tuple[np.ndarray, str]:
    """An image as a value for an input, and a sentence that says what was done to it."""
    layout, sizes = _layout(port)
    channels = sizes.get("C", 3 if "C" in layout else 1)
    mode, colours = _MODES[channels]
    image = _open(path, mode)
    own = {"W": image.width, "H": image.height}
    # With one side free, as in text recognisers, the free one keeps the proportions.
    ratio = next((sizes[side] / own[side] for side in own if side in sizes), 1)
    width, height = (
        sizes.get(side) or fit(port.name, layout.index(side), max(1, round(own[side] * ratio)))
        for side in own
    )
    fitted = "at its own size"
    if "W" in sizes or "H" in sizes or (width, height) != image.size:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        fitted = f"resized to width {width} and height {height}"

    pixels = np.asarray(image).reshape(1, image.height, image.width, channels)
    pixels, scaling = _scale(pixels, port, raw_pixels)
    absent = [axis for axis, letter in enumerate("NHWC") if letter not in layout]
    pixels = np.repeat(pixels, sizes.get("N", 1), axis=0)
    pixels = pixels.transpose([*absent, *map("NHWC".index, layout)])[(0,) * len(absent)]
    return pixels, f"input {quote(port.name)}: image as {colours} {layout}, {fitted}, {scaling}"


def _layout(port: Port) -> tuple[str, dict[str, int]]:
    """The letters of an input's axes, and the sizes of those that are fixed."""
    shape = (1, 3, "height", "width") if port.shape is None else port.shape
    candidates = [
        (layout, {letter: size for letter, size in zip(layout, shape) if isinstance(size, int)})
        for layout in _LAYOUTS.get(len(shape), ())
        if 0 not in shape
    ]
    certain = [each for each in candidates if each[1].get("C") in _MODES]
    possible = certain or [each for each in candidates if "C" not in each[1]]
    if not possible:
        raise InputError(
            f"input {quote(port.name)} has shape {list(shape)}, which is not that of an image "
            "with 1, 3 or 4 channels. Give it a .npy or .npz file."
        )
    return possible[0]


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as stored:
                image = ImageOps.exif_transpose(stored)
            if image.mode == "F":
                raise ValueError("its pixels are floats, with no known range")
            if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to 255.
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            return image.convert(mode)
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise InputError(
            f"cannot read the image {quote(path)}: {printable(str(error))}. "
            "Save it again as PNG or JPEG."
        ) from error


def _scale(pixels: np.ndarray, port: Port, raw_pixels: bool) -> tuple[np.ndarray, str]:
    kind = kind_of(port.dtype)
    if kind == "float" and not raw_pixels:
        return (pixels / 255).astype(port.dtype), "divided by 255 to 0..1"
    if port.dtype == np.int8:
        return (pixels.astype(np.int16) - 128).astype(np.int8), "less 128, to -128..127"
    if kind == "bool":
        return pixels >= 128, "true from 128 up"
    return pixels.astype(port.dtype) if kind == "float" else pixels, "values left at 0..255"
