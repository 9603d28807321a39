"""Generated images, for checks and timing where no photos are at hand."""

import cv2
import numpy as np

from fgvc.images.colour import Pixels


def probe_images(count: int, width: int, height: int, seed: int = 0) -> Pixels:
    """[count,height,width,3]: coloured noise with less contrast at finer scales, as in photos.

    White noise would drive a network far outside the range of values that photos give it.
    """
    random = np.random.default_rng(seed)
    images = np.full((count, height, width, 3), 120, dtype=np.float32)
    for image in images:
        for cells, contrast in (3, 40), (8, 28), (24, 18), (72, 12), (216, 7):
            grey, tint = (
                random.normal(size=(cells, cells, 1)),
                random.normal(size=(cells, cells, 3)),
            )
            layer = (contrast * (grey + 0.4 * tint)).astype(np.float32)
            image += cv2.resize(layer, (width, height))
    return images.clip(0, 255).astype(np.uint8)
