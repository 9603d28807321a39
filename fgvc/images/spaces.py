"""An image's colour space as sRGB, whether a profile or a standard's number names it."""

import io
import re
from functools import lru_cache
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

_SRGB = ImageCms.createProfile("sRGB")
_LEVELS = np.arange(0, 256, 51, dtype=np.uint8)
_SWATCHES = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), axis=-1).reshape(1, -1, 3)

# The numbers are ITU-T H.273's, as in HEIC, AVIF and PNG. It has none for Adobe RGB.
_BT709, _BT2020, _DISPLAY_P3, _PQ, _HLG, _ADOBE = 1, 9, 12, 16, 18, -1
# x and y of red, green and blue. White is D65 in all.
_PRIMARIES = {
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
    _ADOBE: ((0.640, 0.330), (0.210, 0.710), (0.150, 0.060)),
}
_D65 = 0.3127, 0.3290
# Pillow does not report these fields, which stand in the file's header.
_CODE_POINTS = {"AVIF": rb"colrnclx\0(.)\0(.)", "PNG": rb"\0\0\0\x04cICP(.)(.)"}
_HEADER_BYTES = 2**16


def to_srgb(
    pixels: NDArray[np.uint8], source: Image.Image, file: BinaryIO | None
) -> NDArray[np.uint8]:
    """`pixels` [H,W,3] come from `source`."""
    if not source.info.get("icc_profile"):
        primaries, transfer = _code_points(source, file)
        if primaries == _BT709 and transfer not in (_PQ, _HLG):
            return pixels
        light = _light(transfer)[pixels] @ _to_srgb_primaries(primaries)
        light = light.clip(0, 1)
        signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        return np.asarray(255 * signal + 0.5, np.uint8)
    if transform := icc_transform(source, "RGB"):
        return np.asarray(transform.apply(Image.fromarray(pixels)))
    if source.mode[0] in "LI" and (transform := icc_transform(source, "L")):
        return np.asarray(transform.apply(Image.fromarray(pixels).getchannel(0)))
    return pixels


def icc_transform(image: Image.Image, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do. Like browsers, we ignore a profile that does not fit."""
    profile = image.info.get("icc_profile")  # A TIFF's tag may have any type.
    return _transform(profile, mode) if isinstance(profile, bytes) else None


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "RGB":
        # Most embedded profiles are sRGB under one of its many names.
        converted = np.asarray(transform.apply(Image.fromarray(_SWATCHES)), dtype=np.int16)
        if np.abs(converted - _SWATCHES).max() <= 1:
            return None
    return transform


def _code_points(image: Image.Image, file: BinaryIO | None) -> tuple[int, int]:
    """The primaries and the transfer curve. What is missing or rare counts as sRGB."""
    primaries = transfer = _BT709
    if stated := image.info.get("nclx_profile"):
        primaries, transfer = stated["color_primaries"], stated["transfer_characteristics"]
    elif file and image.format in _CODE_POINTS:
        file.seek(0)
        if found := re.search(_CODE_POINTS[image.format], file.read(_HEADER_BYTES), re.DOTALL):
            primaries, transfer = ord(found[1]), ord(found[2])
    elif b"R03\0" in (image.info.get("exif") or b"") and _is_adobe_rgb(image):
        primaries = transfer = _ADOBE
    return primaries if primaries in _PRIMARIES else _BT709, transfer


def _is_adobe_rgb(image: Image.Image) -> bool:
    """Cameras embed no profile for it, and say so in this tag."""
    try:
        return bool(image.getexif().get_ifd(ExifTags.IFD.Interop)[1] == "R03")
    except (KeyError, SyntaxError):
        return False


@lru_cache
def _light(transfer: int) -> NDArray[np.float32]:
    """[256]: linear light, in which diffuse white is 1. HDR highlights lie above, and clip."""
    signal = np.linspace(0, 1, 256, dtype=np.float32)
    if transfer == _PQ:  # SMPTE ST 2084, with white at 203 cd/m² (ITU-R BT.2408)
        root = signal ** (1 / 78.84375)
        share = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        light = share * 10_000 / 203
    elif transfer == _HLG:  # ITU-R BT.2100, with white at a signal of 0.75
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = (np.where(signal <= 0.5, signal**2 / 3, upper) / 0.26496) ** 1.2
    elif transfer == _ADOBE:
        light = signal ** (563 / 256)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@lru_cache
def _to_srgb_primaries(primaries: int) -> NDArray[np.float32]:
    """[3,3], for rows of linear RGB."""

    def to_xyz(number: int) -> NDArray[np.float64]:
        *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*_PRIMARIES[number], _D65))
        matrix = np.column_stack(colours)
        return np.asarray(matrix * np.linalg.solve(matrix, white))

    return np.linalg.solve(to_xyz(_BT709), to_xyz(primaries)).T.astype(np.float32)
