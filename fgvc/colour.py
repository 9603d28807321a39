"""Any Pillow mode as 8-bit RGB, with transparency on white."""

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fgvc.spaces import icc_transform

Pixels = NDArray[np.uint8]

# A large image is converted in strips of about this many pixels, which spares copies of it all.
_STRIP_PIXELS = 2**20
# A PNG names its transparent colour at its own depth, while Pillow's pixels have 8 bits.
_KEY_SCALES = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}


def load_pixels(image: Image.Image) -> None:
    """`image.load()`, which also brings a PNG's transparent colour to the pixels' depth."""
    tiles, key = getattr(image, "tile", None), image.info.get("transparency")
    if image.format == "PNG" and tiles and key and (scale := _KEY_SCALES.get(tiles[0].args)):
        scaled = (np.array(key) * scale).astype(int).tolist()
        # From 13.1 on, Pillow scales a grey key itself, and scaling that again would pass 255.
        if np.max(scaled) <= 255:
            image.info["transparency"] = tuple(scaled) if image.mode == "RGB" else scaled
    image.load()


def flatten(image: Image.Image, reduction: int = 1) -> Pixels:
    """[H,W,3], shrunk by a whole factor. RGB values stay in the image's own colour space."""
    tags = getattr(image, "tag_v2", {})
    depth = min(tags.get(ExifTags.Base.BitsPerSample, (16,))[0], 16)
    if reduction == 1 and image.width * image.height <= _STRIP_PIXELS:
        return np.asarray(_as_rgb(image, depth))
    width, height = (-(-side // reduction) for side in image.size)
    pixels = np.empty((height, width, 3), np.uint8)
    rows = max(1, _STRIP_PIXELS // image.width // reduction)
    for top in range(0, height, rows):
        box = 0, top * reduction, image.width, min((top + rows) * reduction, image.height)
        pixels[top : top + rows] = np.asarray(_as_rgb(image.crop(box), depth).reduce(reduction))
    return pixels


def _as_rgb(image: Image.Image, depth: int) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):
        image = _grey_of_8_bits(image, depth)
    elif image.has_transparency_data:
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    elif image.mode == "CMYK" and (transform := icc_transform(image, "CMYK")):
        image = transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey_of_8_bits(image: Image.Image, depth: int) -> Image.Image:
    """Pillow's own conversion clips the values instead of scaling them."""
    values = np.asarray(image)
    if values.min() < 0 or values.max() >= 2**depth:
        raise ValueError("its pixels are signed or have 32 bits, so their range is unknown")
    grey = (values >> (depth - 8)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
