"""Any Pillow mode as 8-bit RGB, with transparency on white."""

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fgvc.images.depth import STRIP_PIXELS, grey_levels, has_deep_colour, load_deep_colour, strips
from fgvc.images.spaces import icc_transform

Pixels = NDArray[np.uint8]


def load_pixels(image: Image.Image, file: BinaryIO | None) -> None:
    """`image.load()`, which also brings a 16-bit PNG's transparent colour to the pixels' 8 bits."""
    tiles, key = getattr(image, "tile", None), image.info.get("transparency")
    if image.format == "PNG" and tiles and key and tiles[0].args == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    if has_deep_colour(image):
        load_deep_colour(image, file)
    image.load()


def flatten(image: Image.Image, file: BinaryIO | None = None, reduction: int = 1) -> Pixels:
    """[H,W,3], shrunk by a whole factor. RGB values stay in the image's own colour space."""
    levels = grey_levels(image, file) if image.mode.startswith("I") else None
    if reduction == 1 and image.width * image.height <= STRIP_PIXELS:
        return np.asarray(_as_rgb(image, levels))
    width, height = (-(-side // reduction) for side in image.size)
    pixels = np.empty((height, width, 3), np.uint8)
    for box in strips(image, reduction):
        strip, top = _as_rgb(image.crop(box), levels).reduce(reduction), box[1] // reduction
        pixels[top : top + strip.height] = np.asarray(strip)
    return pixels


def _as_rgb(image: Image.Image, levels: Pixels | None) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if levels is not None:
        image = Image.fromarray(levels[np.asarray(image)])
    elif image.has_transparency_data:
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    elif image.mode == "CMYK" and (transform := icc_transform(image, "CMYK")):
        image = transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")
