"""Which part of a photo a network sees, and at what size."""

from collections.abc import Sequence
from math import ceil, inf, isfinite
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fgvc._support.files import Record
from fgvc.errors import ImageError

Resize = Literal["zoom", "crop", "squash", "pad"]

# Width over height, or its inverse. Up to 16:9, one glance takes in the whole photo.
_LONGEST_TILE = 1.8
# A longer photo is cut into tiles of about this shape, which overlap by at least this share.
_TILE_SHAPE, _TILE_OVERLAP, _MOST_TILES = 1.5, 0.25, 8
# In pixels. A smaller box was probably given in fractions of the photo.
LEAST_BOX_SIDE = 2


class Box(NamedTuple):
    """In pixels of the upright photo."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def checked(cls, corners: str | Sequence[float]) -> "Box":
        """A caller's box, as four numbers or as text with commas between them."""
        try:
            box = cls(*map(float, corners.split(",") if isinstance(corners, str) else corners))
            if all(map(isfinite, box)) and min(box.size) >= LEAST_BOX_SIDE:
                return box
        except (TypeError, ValueError):
            pass
        raise ImageError(
            "A box is four numbers, x1,y1,x2,y2, in pixels of the upright photo. x2 and y2 must "
            f"be at least {LEAST_BOX_SIDE} more than x1 and y1.",
            "invalid_box",
        )

    @classmethod
    def around(cls, x: float, y: float, width: float, height: float) -> "Box":
        return cls(x - width / 2, y - height / 2, x + width / 2, y + height / 2)

    @property
    def size(self) -> tuple[float, float]:
        return self.right - self.left, self.bottom - self.top

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def scaled(self, factor: float) -> "Box":
        width, height = self.size
        return Box.around(*self.centre, factor * width, factor * height)

    def within(self, bounds: "Box") -> "Box":
        """The overlap. Where there is none, a side of its `size` is not positive."""
        return Box(*map(max, self[:2], bounds[:2]), *map(min, self[2:], bounds[2:]))

    def part(self, shares: "Box") -> "Box":
        """The box that `shares` gives in 0..1 over this one."""
        origin, size = 2 * self[:2], 2 * self.size
        return Box(
            *(float(o + share * s) for o, share, s in zip(origin, shares, size, strict=True))
        )

    def shares_of(self, whole: "Box") -> "Box":
        """The inverse of `part`: this box in 0..1 over `whole`."""
        origin, size = 2 * whole[:2], 2 * whole.size
        return Box(*((edge - o) / s for o, edge, s in zip(origin, self, size, strict=True)))


class Frame(NamedTuple):
    """A box, which may reach past the photo's edges, and the size in pixels that it is given."""

    box: Box
    width: int
    height: int

    @classmethod
    def scaled(cls, box: Box, across: float, down: float) -> "Frame":
        """Shrunk by these factors, but never enlarged."""
        width, height = box.size
        sides = min(across, 1) * width, min(down, 1) * height
        return cls(box, *(max(1, round(side)) for side in sides))

    @classmethod
    def whole(cls, width: int, height: int, longest_side: float = inf) -> "Frame":
        """All of a photo, shrunk if it must be."""
        scale = longest_side / max(width, height)
        return cls.scaled(Box(0, 0, width, height), scale, scale)

    @property
    def spare_detail(self) -> float:
        """The photo's pixels for each of the frame's, along the axis that has fewer."""
        width, height = self.box.size
        return min(width / self.width, height / self.height)


class Preprocessing(Record):
    """How a photo becomes a square input.

    `zoom` takes the subject, which a first stage finds. `crop` takes the central square, `squash`
    the whole photo with its aspect ratio lost, and `pad` the whole photo on a grey square. Of that,
    the central `crop_fraction` is kept.
    """

    size: int = Field(ge=16, le=2048)
    resize: Resize = "crop"
    crop_fraction: float = Field(default=0.875, gt=0, le=1)

    def seen(self, bounds: Box, subject: Box | None = None) -> Box:
        """What the input covers of the photo `bounds`. By default, the subject fills the photo."""
        width, height = bounds.size
        if self.resize == "zoom":
            return zoom_on((subject or bounds).scaled(self.crop_fraction), bounds)
        if self.resize != "squash":
            width = height = min(width, height) if self.resize == "crop" else max(width, height)
        return Box.around(*bounds.centre, width, height).scaled(self.crop_fraction)

    def frame(self, width: int, height: int, subject: Box | None = None) -> Frame:
        """`subject` is in 0..1 over the photo, so it holds for a shrunk copy too."""
        bounds = Box(0, 0, width, height)
        return Frame(self.seen(bounds, subject and bounds.part(subject)), self.size, self.size)


def scales(frame: Frame, zoom: float) -> tuple[float, float]:
    """How far a photo may shrink, across and down, if a frame `zoom` times as wide stays sharp."""
    width, height = frame.box.scaled(zoom).size
    return frame.width / width, frame.height / height


def zoom_on(subject: Box, bounds: Box) -> Box:
    """The square around the subject, moved into the photo. It narrows where it does not fit."""
    side = min(max(*subject.size, LEAST_BOX_SIDE), _LONGEST_TILE * min(bounds.size))
    width, height = (min(side, room) for room in bounds.size)
    x, y = subject.centre
    left = min(max(x - width / 2, bounds.left), bounds.right - width)
    top = min(max(y - height / 2, bounds.top), bounds.bottom - height)
    return Box(left, top, left + width, top + height)


def tiles(bounds: Box) -> list[Box]:
    """Boxes that cover a photo of any shape, and are square enough for a glance each."""
    width, height = bounds.size
    shape = max(width, height) / min(width, height)
    if shape <= _LONGEST_TILE:
        return [bounds]
    count = min(ceil((shape / _TILE_SHAPE - _TILE_OVERLAP) / (1 - _TILE_OVERLAP)), _MOST_TILES)
    length = 1 / (count - (count - 1) * _TILE_OVERLAP)
    starts = [number * length * (1 - _TILE_OVERLAP) for number in range(count)]
    spans = [(start, min(start + length, 1)) for start in starts]
    return [bounds.part(Box(a, 0, b, 1) if width > height else Box(0, a, 1, b)) for a, b in spans]


def to_input(box: Box, angle: float = 0, mirror: bool = False) -> NDArray[np.float64]:
    """[2,3]: (x, y, 1) in the photo's pixels -> (x, y) in 0..1 over an input that shows `box`."""
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = np.diag([-1 if mirror else 1, 1]) @ rotation / box.size
    return np.column_stack([linear, 0.5 - linear @ box.centre])
