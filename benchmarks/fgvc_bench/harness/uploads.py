"""The photos that benchmarks send."""

from math import ceil
from pathlib import Path

import numpy as np
import simplejpeg

from fgvc.bundle.probes import probe_images
from fgvc_train.data import find_photos
from fgvc_train.data.screening import screen
from fgvc_train.errors import DataError

UPLOADS = 64
# Of a sensor's noise, in grey levels. Without it a large JPEG has too few bytes to decode.
_GRAIN = 3


def generated_uploads(width: int = 500, height: int = 375, count: int = UPLOADS) -> list[bytes]:
    """JPEGs, by default of the size of a typical CUB photo."""
    grain = np.random.default_rng(0).normal(scale=_GRAIN, size=(height, width, 1)).astype(np.int16)
    return [
        simplejpeg.encode_jpeg(
            (image + grain).clip(0, 255).astype(np.uint8), 90, colorsubsampling="420"
        )
        for image in probe_images(count, width, height)
    ]


def uploads_from(data: Path) -> list[bytes]:
    """Test photos if there are any: a cascade is surer of those that it was trained on."""
    found = find_photos(data)
    photos = found.split("test") or found.photos
    spread = photos[:: max(1, ceil(len(photos) / (4 * UPLOADS)))]
    if readable := screen(found.holding(spread)).photos:
        return [(found.root / photo.path).read_bytes() for photo in readable]
    raise DataError(f"{data} has no readable photos in class folders.")
