"""A photo's random training view. One affine map makes it, so boxes can follow it exactly."""

from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fgvc.images import PADDING, Picture, decode
from fgvc.images.colour import Pixels
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Frame
from fgvc_train.config import RunConfig


class View(NamedTuple):
    pixels: Pixels
    # [2,3]: (x, y, 1) in 0..1 over the upright photo -> (x, y) in 0..1 over `pixels`
    transform: NDArray[np.float32]


def plain_view(picture: Picture) -> View:
    left, top, right, bottom, _, _ = picture.frame
    transform = np.array([[picture.width, 0, -left], [0, picture.height, -top]])
    return View(picture.pixels, (transform / [[right - left], [bottom - top]]).astype(np.float32))


def random_view(source: ImageSource, config: RunConfig, random: np.random.Generator) -> View:
    recipe, size, preprocessing = config.recipe, config.size, config.preprocessing
    zoom = random.uniform(*recipe.zoom)

    def whole_photo(width: int, height: int) -> Frame:
        # Shrunk to the crop's scale, because the warp below does not filter.
        seen_width, seen_height = preprocessing.extent(width, height)
        across, down = min(1, size / seen_width / zoom), min(1, size / seen_height / zoom)
        return Frame(
            0, 0, width, height, max(1, round(width * across)), max(1, round(height * down))
        )

    picture = decode(source, whole_photo)
    photo = np.array([picture.width, picture.height])
    extent = zoom * np.array(preprocessing.extent(picture.width, picture.height))
    # A crop stays inside a photo that is larger; a photo that is smaller stays inside the crop.
    centre = photo / 2 + random.uniform(-0.5, 0.5, size=2) * np.abs(photo - extent)
    angle = np.radians(random.uniform(-recipe.rotation, recipe.rotation))
    mirror = -1 if recipe.flip and random.random() < 0.5 else 1
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = np.diag([mirror, 1]) @ rotation / extent
    offset = 0.5 - linear @ centre

    # OpenCV counts from the centre of the first pixel, and we from its corner.
    in_pixels = size * linear * photo / picture.pixels.shape[1::-1]
    warp = np.column_stack([in_pixels, size * offset + in_pixels.sum(1) / 2 - 0.5])
    pixels = cv2.warpAffine(picture.pixels, warp, (size, size), borderValue=PADDING)
    return View(cast(Pixels, pixels), np.column_stack([linear * photo, offset]).astype(np.float32))
