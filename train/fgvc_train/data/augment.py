"""A photo's random training views. One affine map makes each, so boxes can follow it exactly."""

from math import dist
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fgvc.images import PADDING, Picture, decode
from fgvc.images.colour import Pixels
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Box, Frame, scales, tiles, to_input
from fgvc.subject import surroundings
from fgvc_train.config import RunConfig

# How far a training zoom strays from the subject, in shares of its side, as a glance's does.
_ZOOM_SHIFT = 0.1
_LEAST_CROP = 0.75
# A glance learns nothing of the class from a zoom that is a smaller share of it than this.
_FAR = 0.3


class View(NamedTuple):
    pixels: Pixels
    # [2,3]: (x, y, 1) in 0..1 over the upright photo -> (x, y) in 0..1 over `pixels`
    transform: NDArray[np.float32]


def plain_view(picture: Picture) -> View:
    return View(picture.pixels, _from_shares(to_input(picture.frame.box), picture))


def random_view(
    source: ImageSource, subject: Box | None, config: RunConfig, random: np.random.Generator
) -> View:
    recipe, size, preprocessing = config.recipe, config.size, config.preprocessing
    zoom = random.uniform(*recipe.zoom)

    def whole_photo(width: int, height: int) -> Frame:
        # Shrunk to the crop's scale, because the warp below does not filter.
        served = preprocessing.frame(width, height, subject)
        return Frame.scaled(Box(0, 0, width, height), *scales(served, zoom))

    picture = decode(source, whole_photo)
    seen = preprocessing.frame(picture.width, picture.height, subject).box.scaled(zoom)
    photo, extent = np.array(picture.bounds.size), np.array(seen.size)
    # A crop stays inside a photo that is larger; a photo that is smaller stays inside the crop.
    shift, room = random.uniform(-1, 1, size=2), np.abs(photo - extent) / 2
    if config.glances:
        wanted = seen.centre + _ZOOM_SHIFT * shift * extent
        x, y = wanted.clip(photo / 2 - room, photo / 2 + room)
    else:
        x, y = photo / 2 + shift * room
    angle = np.radians(random.uniform(-recipe.rotation, recipe.rotation))
    mirror = recipe.flip and random.random() < 0.5
    transform = _from_shares(to_input(Box.around(x, y, *seen.size), angle, mirror), picture)
    return View(_warped(picture.pixels, transform, size), transform)


def _warped(pixels: Pixels, transform: NDArray[np.float32], size: int) -> Pixels:
    """By a `View`'s transform. It does not filter, so `pixels` should be of about that scale."""
    linear = size * transform[:, :2] / pixels.shape[1::-1]
    # OpenCV counts from the centre of the first pixel, and we from its corner.
    warp = np.column_stack([linear, size * transform[:, 2] + linear.sum(1) / 2 - 0.5])
    return cast(Pixels, cv2.warpAffine(pixels, warp, (size, size), borderValue=PADDING))


def _random_part(random: np.random.Generator) -> Box:
    """Most of a photo, in 0..1 over it."""
    size = random.uniform(_LEAST_CROP, 1, size=2)
    corner = random.uniform(0, 1 - size)
    return Box(*corner, *(corner + size))


def random_crop(pixels: Pixels, may_flip: bool, random: np.random.Generator) -> Pixels:
    left, top, right, bottom = map(
        round, Box(0, 0, *pixels.shape[1::-1]).part(_random_part(random))
    )
    step = -1 if may_flip and random.random() < 0.5 else 1
    return np.ascontiguousarray(pixels[top:bottom, left:right][:, ::step])


def glance_frame(subject: Box | None, size: int, width: int, height: int) -> Frame:
    """A glance that shows the subject well. That is given in 0..1 over the photo."""
    bounds = Box(0, 0, width, height)
    box = bounds.part(subject) if subject else bounds
    tile = min(tiles(bounds), key=lambda tile: dist(tile.centre, box.centre))
    is_far = max(box.shares_of(tile).size) < _FAR
    return Frame(surroundings(box, bounds) if is_far else tile, size, size)


def glance_view(
    source: ImageSource,
    subject: Box | None,
    size: int,
    may_flip: bool,
    random: np.random.Generator | None,
) -> View:
    """With `random`, a part of that glance, so that the subject's place and size vary."""
    part = Box(0, 0, 1, 1) if random is None else _random_part(random)

    def frame(width: int, height: int) -> Frame:
        return Frame(glance_frame(subject, size, width, height).box.part(part), size, size)

    picture = decode(source, frame)
    mirror = random is not None and may_flip and random.random() < 0.5
    pixels = picture.pixels[:, ::-1] if mirror else picture.pixels
    return View(pixels, _from_shares(to_input(picture.frame.box, mirror=mirror), picture))


def _from_shares(transform: NDArray[np.float64], picture: Picture) -> NDArray[np.float32]:
    return (transform * (picture.width, picture.height, 1)).astype(np.float32)
