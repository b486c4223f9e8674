"""Decodes an image file and converts it to an input's layout, size and type."""

import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from onnxcc.base.arrays import Port, kind_of
from onnxcc.base.errors import InputError, printable, quote

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "DIB")
_MODES = {1: ("L", "grey"), 3: ("RGB", "RGB"), 4: ("RGBA", "RGBA")}
_LAYOUTS = {2: ("HW",), 3: ("CHW", "HWC", "NHW"), 4: ("NCHW", "NHWC")}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow
_NEARLY_WHITE = 0.9
_REDUCED = "reduced to 8 bits"


class _Picture(NamedTuple):
    pixels: np.ndarray  # height, width, channels
    white: int | None  # None for measurements, such as depths, which have no fixed range
    remarks: list[str]


def read_image(
    path: Path, port: Port, raw_pixels: bool, fit: Callable[[str, int, int], int]
) -> tuple[np.ndarray, str]:
    """An image as a value for an input, and a sentence that says what was done to it."""
    layout, sizes = _layout(port)
    channels = sizes.get("C", 3 if "C" in layout else 1)
    mode, colours = _MODES[channels]
    pixels, white, remarks = _open(path, mode)
    if white is None and kind_of(port.dtype) == "int" and (pixels % 1 != 0).any():
        raise InputError(
            f"the image {quote(path)} holds fractions, and input {quote(port.name)} takes "
            f"{port.dtype.name}. Scale it to whole numbers."
        )
    if _REDUCED in remarks and kind_of(port.dtype) == "int" and port.dtype.itemsize > 1:
        raise InputError(
            f"only 8 of the 16 bits of the image {quote(path)} can be read, and input "
            f"{quote(port.name)} takes them all. Save it as a grey or RGB PNG, or as .npy."
        )
    own = {"W": pixels.shape[1], "H": pixels.shape[0]}
    # If only one side is fixed, as in text recognisers, keep the aspect ratio.
    ratio = next((sizes[side] / own[side] for side in own if side in sizes), 1)
    width, height = (
        sizes.get(side) or fit(port.name, layout.index(side), max(1, round(own[side] * ratio)))
        for side in own
    )
    fitted = "at its own size"
    if "W" in sizes or "H" in sizes or (width, height) != (own["W"], own["H"]):
        pixels = _resize(pixels, (width, height))
        fitted = f"resized to width {width} and height {height}"

    pixels, scaling = _scale(pixels[None], white, port, raw_pixels)
    absent = [axis for axis, letter in enumerate("NHWC") if letter not in layout]
    pixels = np.repeat(pixels, sizes.get("N", 1), axis=0)
    pixels = pixels.transpose([*absent, *map("NHWC".index, layout)])[(0,) * len(absent)]
    done = ", ".join([*remarks, fitted, scaling])
    return pixels, f"input {quote(port.name)}: image as {colours} {layout}, {done}"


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


def _open(path: Path, mode: str) -> _Picture:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as stored:
                frames = getattr(stored, "n_frames", 1)
                deep = _is_deep(stored)
                pixels, white = _decode(path, stored)
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise InputError(
            f"cannot read the image {quote(path)}: {printable(str(error))}. "
            "Save it again as PNG or JPEG, or its values as .npy."
        ) from error
    remarks = ["the first of several frames"] * (frames > 1) + [_REDUCED] * (deep and white == 255)
    if pixels.shape[2] == 4 and mode != "RGBA":
        pixels, backdrop = _flatten(pixels, white or 255)
        remarks += backdrop
    if white == 255:
        pixels = np.atleast_3d(np.asarray(Image.fromarray(pixels).convert(mode)))
    elif mode == "L":
        pixels = pixels if pixels.shape[2] == 1 else pixels @ _LUMA[:, None]
    else:
        pixels = np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels
        if pixels.shape[2] < len(mode):
            pixels = np.dstack([pixels, np.full(pixels.shape[:2], white or 1)])
    return _Picture(pixels, white, remarks)


def _is_deep(stored: ImageFile.ImageFile) -> bool:
    """Whether the file has more than 8 bits for each channel."""
    bits = getattr(stored, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))
    return max(bits) > 8 or any(re.search(";16[BLN]", repr(tile.args)) for tile in stored.tile)


def _decode(path: Path, stored: ImageFile.ImageFile) -> tuple[np.ndarray, int | None]:
    """Decode to upright grey, RGB or RGBA at full bit depth. Also returns the value of white."""
    tags = getattr(stored, "tag_v2", {})
    codec, _, offset, args = stored.tile[0] if stored.tile else ("", None, 0, None)
    if codec == "ppm" and isinstance(args, tuple) and args[1] > 255:  # Pillow would rescale it.
        shape = (stored.height, stored.width, len(stored.getbands()))
        pixels = np.fromfile(path, ">u2", math.prod(shape), offset=offset)
        return pixels.astype(np.uint16).reshape(shape), args[1]
    planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    image = ImageOps.exif_transpose(stored)
    if re.match(r"\(?'RGB[AX]?;16[BLN]", repr(args)) and not planar:
        return np.asarray(image).astype(np.uint16) << 8 | _low_bytes(path), 65535
    if image.mode != "F" and not image.mode.startswith("I"):
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB")), 255
    pixels = np.atleast_3d(np.asarray(image))
    if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
        return pixels.astype(np.uint16), 65535
    unsigned = image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
    return pixels.view(np.uint32) if unsigned else pixels, None


def _low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. The other byte order gives the low one."""

    def swapped(raw_mode: str) -> str:
        return raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")

    with Image.open(path, formats=_FORMATS) as stored:
        for number, tile in enumerate(stored.tile):
            args: Any = tile.args
            args = swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:])
            stored.tile[number] = tile._replace(args=args)
        return np.asarray(ImageOps.exif_transpose(stored))


def _flatten(pixels: np.ndarray, white: int) -> tuple[np.ndarray, list[str]]:
    """Composite RGBA onto white, or onto black if the picture would vanish on white."""
    colours, alpha = pixels[..., :3], pixels[..., 3:] / np.float32(white)
    if alpha.min() == 1:
        return colours, []
    light = ((colours @ _LUMA) * alpha[..., 0]).sum() > _NEARLY_WHITE * white * alpha.sum()
    flat = colours * alpha + (0 if light else white) * (1 - alpha)
    return flat.round().astype(pixels.dtype), [f"transparency on {'black' if light else 'white'}"]


def _resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if size == pixels.shape[1::-1]:
        return pixels
    if pixels.dtype == np.uint8:
        planes = [pixels.squeeze(2) if pixels.shape[2] == 1 else pixels]
    else:  # Pillow resizes more than 8 bits only one channel at a time.
        planes = list(pixels.astype(np.float32).transpose(2, 0, 1))
    resized = [Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes]
    return np.dstack([np.asarray(plane) for plane in resized])


def _scale(
    pixels: np.ndarray, white: int | None, port: Port, raw_pixels: bool
) -> tuple[np.ndarray, str]:
    """Scale pixels for the input's type. Values outside its range are refused later."""
    kind = kind_of(port.dtype)
    if white is None:
        if kind == "bool":
            return pixels != 0, "true where not 0"
        values = pixels.astype(float) if kind == "float" else pixels.round().astype(np.int64)
        return values, "values as stored"
    if kind == "bool":
        return pixels > white / 2, f"true from {white // 2 + 1} up"
    if kind == "float" and not raw_pixels:
        return (pixels / white).astype(port.dtype), f"divided by {white} to 0..1"
    scaling = f"values left at 0..{white}"
    if white > 255 and (kind == "float" or port.dtype.itemsize == 1):
        pixels, scaling = pixels / (white / 255), "scaled to 0..255"
    if kind == "float":
        return pixels.astype(port.dtype), scaling
    pixels = pixels.round().astype(np.int32)
    return (pixels - 128, "shifted to -128..127") if port.dtype == np.int8 else (pixels, scaling)
