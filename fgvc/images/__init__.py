"""The one path from an image to pixels, for training, export, the library and the server."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple, cast

import cv2
import numpy as np
from PIL import ExifTags, Image

from fgvc._support.memory import reserved
from fgvc.images.colour import Pixels, flatten, load_pixels
from fgvc.images.depth import has_deep_colour
from fgvc.images.formats import DECODER_FAULTS, FORMATS, JPEG_FORMATS, ImageSource, opened
from fgvc.images.framing import Box, Frame
from fgvc.images.jpeg import decode_jpeg, held_bytes
from fgvc.images.spaces import to_srgb

Framing = Callable[[int, int], Frame]
# Told an image's pixels and the most bytes that decoding them takes, it may raise to stop that.
Guard = Callable[[int, int], None]

Borders = tuple[int, int, int, int]  # above, below, before, after

PADDING = (128, 128, 128)

# Photos are decoded side by side, so threads within one resize would only compete for the cores.
cv2.setNumThreads(0)

# EXIF orientation -> OpenCV's flip code. From 5 on, a transposition comes first.
_FLIPS: dict[object, int] = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_TRANSPOSED = (5, 6, 7, 8)
# Per pixel that a decoder gives: Pillow's image, our array, and that array turned upright.
_COPIES_BYTES = 10
# From this size on, an image of any format shrinks by a whole factor before it is resized.
_LARGE_PIXELS = 4_000_000


class Picture(NamedTuple):
    """Upright sRGB pixels [H,W,3], and where in a photo of `width` x `height` they come from."""

    pixels: Pixels
    frame: Frame
    width: int
    height: int

    @property
    def bounds(self) -> Box:
        return Box(0, 0, self.width, self.height)


def decode(source: ImageSource, framing: Framing, guard: Guard | None = None) -> Picture:
    """Cut from an image the frame that `framing` chooses, given its upright width and height.

    With no `guard`, it waits until the process's other threads leave it enough memory.
    """
    with ExitStack() as held, opened(source) as (image, file):
        guard = guard or (lambda _, size: held.enter_context(reserved(size)))
        if file and image.format in JPEG_FORMATS:
            picture = _read_jpeg(image, file, framing, guard)
        else:
            picture = _read_other(image, file, framing, guard)
        pixels, borders = _inside(picture.pixels, picture.bounds, picture.frame)
        pixels = to_srgb(pixels, image, file)
        if file:  # Its pixels are freed before the memory goes to another thread.
            image.close()
    return picture._replace(pixels=_padded(pixels, borders))


def cut(picture: Picture, frame: Frame) -> Picture:
    """Another frame of the same photo. What the picture does not show of it is grey."""
    pixels = _padded(*_inside(picture.pixels, picture.frame.box, frame))
    return picture._replace(pixels=pixels, frame=frame)


def _inside(pixels: Pixels, shown: Box, frame: Frame) -> tuple[Pixels, Borders]:
    """What `pixels`, which show `shown`, hold of the frame, at the frame's scale."""
    left, top, right, bottom = frame.box.shares_of(shown)
    rows, above, below = _span(top, bottom, len(pixels), frame.height)
    columns, before, after = _span(left, right, pixels.shape[1], frame.width)
    size = frame.width - before - after, frame.height - above - below
    return resized(pixels[rows, columns], *size), (above, below, before, after)


def _padded(pixels: Pixels, borders: Borders) -> Pixels:
    if not any(borders):
        return pixels
    return cast(Pixels, cv2.copyMakeBorder(pixels, *borders, cv2.BORDER_CONSTANT, value=PADDING))


def _read_jpeg(image: Image.Image, file: BinaryIO, framing: Framing, guard: Guard) -> Picture:
    """All of the photo, shrunk while it decodes as far as the frame's detail allows."""
    orientation, width, height = _orientation(image)
    frame = framing(width, height)
    reduction = next((factor for factor in (8, 4, 2) if factor <= frame.spare_detail), 1)
    file.seek(0)
    content = file.read()
    count = width * height
    guard(count, held_bytes(image, content) + _COPIES_BYTES * count // reduction**2)
    pixels = decode_jpeg(image, content, reduction)
    return Picture(_upright(pixels, orientation), frame, width, height)


def _read_other(
    image: Image.Image, file: BinaryIO | None, framing: Framing, guard: Guard
) -> Picture:
    count = image.width * image.height
    spare = min(framing(*size).spare_detail for size in (image.size, image.size[::-1]))
    copies = _COPIES_BYTES * count // _reduction(count, spare) ** 2
    readings = 2 if has_deep_colour(image) else 1
    guard(count, readings * FORMATS.get(image.format or "", 0) * count + copies)
    # Loading turns a TIFF upright and removes its tag, so it must come first.
    load_pixels(image, file)
    orientation, width, height = _orientation(image)
    frame = framing(width, height)
    pixels = flatten(image, file, _reduction(count, frame.spare_detail))
    return Picture(_upright(pixels, orientation), frame, width, height)


def _reduction(count: int, spare_detail: float) -> int:
    """It leaves twice the frame's detail, so that the result is all but that of one resize."""
    return max(1, int(spare_detail / 2)) if count > _LARGE_PIXELS else 1


def _orientation(image: Image.Image) -> tuple[object, int, int]:
    """With the upright width and height."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except DECODER_FAULTS:
        orientation = None  # Viewers, too, show a photo with damaged EXIF as it is stored.
    width, height = image.size[::-1] if orientation in _TRANSPOSED else image.size
    return orientation, width, height


def _upright(pixels: Pixels, orientation: object) -> Pixels:
    if orientation in _TRANSPOSED:
        pixels = cast(Pixels, cv2.transpose(pixels))
    if orientation in _FLIPS:
        pixels = cast(Pixels, cv2.flip(pixels, _FLIPS[orientation]))
    return pixels


def _span(start: float, stop: float, source: int, target: int) -> tuple[slice, int, int]:
    """Along one axis: the pixels inside [start, stop] of 0..1, and the padding at either end."""
    first = min(round(max(start, 0) * source), source - 1)
    last = max(source - round(max(1 - stop, 0) * source), first + 1)
    before = min(int(max(-start, 0) / (stop - start) * target), target - 1)
    after = min(int(max(stop - 1, 0) / (stop - start) * target), target - 1 - before)
    return slice(first, last), before, after


def resized(pixels: Pixels, width: int, height: int) -> Pixels:
    """Shrinks by area, which does not alias, and enlarges bilinearly."""
    shrunk = min(width, pixels.shape[1]), min(height, pixels.shape[0])
    for size, filter_ in (shrunk, cv2.INTER_AREA), ((width, height), cv2.INTER_LINEAR):
        if size != pixels.shape[1::-1]:
            pixels = cast(Pixels, cv2.resize(pixels, size, interpolation=filter_))
    return np.ascontiguousarray(pixels)
