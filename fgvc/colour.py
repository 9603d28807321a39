"""Any Pillow mode and colour profile as 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Pixels = NDArray[np.uint8]

_SRGB = ImageCms.createProfile("sRGB")
_LEVELS = np.arange(0, 256, 51, dtype=np.uint8)
_SWATCHES = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), axis=-1).reshape(1, -1, 3)


def flatten(image: Image.Image) -> Pixels:
    """[H,W,3] pixels, with transparency on white. RGB values stay in the image's own profile."""
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values instead of scaling them.
        values = np.asarray(image)
        grey = (values.clip(0, 65535) >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.has_transparency_data:
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    elif image.mode == "CMYK" and (transform := _transform(_profile(image), "CMYK")):
        image = transform.apply(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def to_srgb(pixels: Pixels, source: Image.Image) -> Pixels:
    transform = _transform(_profile(source), "RGB")
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


def _profile(image: Image.Image) -> bytes | None:
    profile = image.info.get("icc_profile")
    return profile if isinstance(profile, bytes) else None  # A TIFF's tag may have any type.


@lru_cache(maxsize=8)
def _transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do. Like browsers, we ignore a profile that does not fit."""
    if not profile:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        # Most embedded profiles are sRGB under one of its many names.
        converted = np.asarray(transform.apply(Image.fromarray(_SWATCHES)), dtype=np.int16)
        if np.abs(converted - _SWATCHES).max() <= 1:
            return None
    return transform
