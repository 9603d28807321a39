"""Samples of more than 8 bits as 8-bit ones.

Cameras and microscopes store 10, 12 or 14 bits in 16 without scaling them, and their files seldom
say so. The depth is therefore the least of those that holds an image's highest value, and any
highest value that its file states.
"""

import re
import sys
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

# A large image is converted in strips of about this many pixels, which spares copies of it all.
STRIP_PIXELS = 2**20
_DEPTHS = (8, 10, 12, 14, 16)
# Of 16-bit colour, Pillow keeps each sample's high byte. Told the other order, it keeps the low.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# PNG's chunks that say what the values mean. With sBIT, too, they are scaled to all 16 bits.
_FULL_RANGE = re.compile(rb"\0\0\0[\1-\4](sBIT|sRGB|cICP)")
_HEADER_BYTES = 2**16
_HIGHEST_TAGS = ExifTags.Base.MaxSampleValue, ExifTags.Base.SMaxSampleValue
_OME_BITS = re.compile(r'<Pixels [^<>]*SignificantBits="(\d\d?)"')


def strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, int, int, int]]:
    """Boxes from top to bottom, whose heights but the last are multiples of `multiple`."""
    rows = max(1, STRIP_PIXELS // image.width // multiple) * multiple
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def grey_levels(image: Image.Image, file: BinaryIO | None) -> NDArray[np.uint8]:
    """For an image of mode I, each value's 8 bits. Pillow's own conversion would clip them."""
    tags = getattr(image, "tag_v2", {})
    parts = (np.asarray(image.crop(box)) for box in strips(image))
    lows, highs = zip(*((part.min(), part.max()) for part in parts), strict=True)
    if min(lows) < 0 or max(highs) >= 2**16:
        raise ValueError("its pixels are signed or have 32 bits, so their range is unknown")
    is_packed = tags.get(ExifTags.Base.BitsPerSample) == (12,)
    depth = 12 if is_packed else _depth(image, file, max(highs))
    levels = (np.arange(2**depth) >> (depth - 8)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # White is zero.
        levels = ~levels
    if (key := image.info.get("transparency", len(levels))) < len(levels):
        levels[key] = 255
    return levels


def has_deep_colour(image: Image.Image) -> bool:
    """Whether an image that is not loaded yet has several channels of 16 bits."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF") or image.mode.startswith("I"):
        return False
    return ";16" in _raw_mode(tiles[0].args)


def load_deep_colour(image: Image.Image, file: BinaryIO | None) -> None:
    raw_mode = _raw_mode(image.tile[0].args)  # type: ignore[attr-defined]
    is_planar = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    image.load()
    colours = zip(image.getbands(), image.getextrema(), strict=True)
    highest = max(extremes[1] for band, extremes in colours if band != "A")  # type: ignore[index]
    if (depth := _depth(image, file, highest << 8 | 0xFF)) == 16:
        return
    if not file or is_planar or not raw_mode.startswith(("RGB;", "RGBA;", "RGBX;")):
        if not highest:  # Black on a transparent ground
            return
        raise ValueError(
            f"its 16-bit values use only {depth} bits, and those can be scaled only in a file of "
            "plain grey or RGB"
        )
    low = Image.open(file, formats=[str(image.format)])
    low.tile = [tile._replace(args=_swapped(tile.args)) for tile in low.tile]
    for box in strips(image):
        values = np.asarray(image.crop(box), np.uint16) << 8 | np.asarray(low.crop(box))
        if key := low.info.get("transparency"):
            values[(values == key).all(-1)] = 0xFFFF
        # Alpha saturates, so it may have either range.
        image.paste(Image.fromarray((values >> (depth - 8)).clip(0, 255).astype(np.uint8)), box)
    image.info.pop("transparency", None)


def _depth(image: Image.Image, file: BinaryIO | None, highest: int) -> int:
    # A profile says what the values mean, and HEIF's decoder has scaled them.
    if image.info.get("icc_profile") or image.format == "HEIF":
        return 16
    if file and image.format == "PNG":
        file.seek(0)
        if _FULL_RANGE.search(file.read(_HEADER_BYTES).partition(b"IDAT")[0]):
            return 16
    tags = getattr(image, "tag_v2", {})
    stated = [value for tag in _HIGHEST_TAGS for value in np.ravel(tags.get(tag, 0)).tolist()]
    if bits := _OME_BITS.search(str(tags.get(ExifTags.Base.ImageDescription))):
        stated.append(2 ** int(bits[1]) - 1)
    usable = (value for value in stated if isinstance(value, int | float) and value < 2**16)
    most = max([highest, *usable])
    return next(depth for depth in _DEPTHS if most < 2**depth)


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _swapped(arguments: object) -> str | tuple[object, ...]:
    raw_mode = _raw_mode(arguments)
    swapped = raw_mode[:-1] + _OTHER_ORDER[raw_mode[-1]]
    return (swapped, *arguments[1:]) if isinstance(arguments, tuple) else swapped
