"""The photos that benchmarks send."""

from collections.abc import Iterable
from math import ceil, sqrt
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fgvc.bundle.probes import probe_images
from fgvc.images import decode
from fgvc.images.framing import Frame
from fgvc_train.data import find_photos
from fgvc_train.data.screening import screen
from fgvc_train.errors import DataError

UPLOADS = 64
# Of a sensor's noise, in grey levels. Without it a large JPEG has too few bytes to decode.
_GRAIN = 3
_LARGE_PIXELS = 12_000_000


def generated_uploads(width: int = 500, height: int = 375, count: int = UPLOADS) -> list[bytes]:
    """JPEGs, by default of the size of a typical CUB photo."""
    grain = _grain(width * height)
    return [_with_grain(image, grain) for image in probe_images(count, width, height)]


def enlarged(bodies: Iterable[bytes]) -> list[bytes]:
    """Each as a JPEG of 12 MP in its own shape. Only one at a time is held as pixels."""
    grain, large = _grain(_LARGE_PIXELS), []
    for body in bodies:
        pixels = decode(body, Frame.whole).pixels
        height, width = pixels.shape[:2]
        scale = sqrt(_LARGE_PIXELS / (width * height))
        size = int(scale * width), int(scale * height)
        large.append(_with_grain(cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC), grain))
    return large


def _grain(count: int) -> NDArray[np.int16]:
    return np.random.default_rng(0).normal(scale=_GRAIN, size=count).astype(np.int16)


def _with_grain(pixels: NDArray[Any], grain: NDArray[np.int16]) -> bytes:
    height, width = pixels.shape[:2]
    noisy = pixels + grain[: height * width].reshape(height, width, 1)
    noisy = noisy.clip(0, 255).astype(np.uint8)
    return bytes(simplejpeg.encode_jpeg(noisy, 90, colorsubsampling="420"))


def uploads_from(data: Path) -> list[bytes]:
    """Test photos if there are any: a cascade is surer of those that it was trained on."""
    found = find_photos(data)
    photos = found.split("test") or found.photos
    spread = photos[:: max(1, ceil(len(photos) / (4 * UPLOADS)))]
    if readable := screen(found.holding(spread)).photos:
        return [(found.root / photo.path).read_bytes() for photo in readable]
    raise DataError(f"{data} has no readable photos in class folders.")
