"""Which part of a photo a network sees, and at what size."""

from math import inf
from typing import Literal, NamedTuple

from pydantic import Field

from fgvc._support.files import Record

Resize = Literal["crop", "squash", "pad"]


class Frame(NamedTuple):
    """A box in pixels of the upright photo, which may reach past its edges, and its new size."""

    left: float
    top: float
    right: float
    bottom: float
    width: int
    height: int

    @classmethod
    def whole(cls, width: int, height: int, longest_side: float = inf) -> "Frame":
        """All of a photo, shrunk if it must be."""
        scale = min(1, longest_side / max(width, height))
        return cls(0, 0, width, height, max(1, round(scale * width)), max(1, round(scale * height)))

    @property
    def spare_detail(self) -> float:
        """The photo's pixels for each of the frame's, along the axis that has fewer."""
        return min((self.right - self.left) / self.width, (self.bottom - self.top) / self.height)


class Preprocessing(Record):
    """How a photo becomes a square input.

    `crop` takes the central square, `squash` the whole photo with its aspect ratio lost, and
    `pad` the whole photo on a grey square. Of that, the central `crop_fraction` is kept.
    """

    size: int = Field(ge=16, le=2048)
    resize: Resize = "crop"
    crop_fraction: float = Field(default=0.875, gt=0, le=1)

    def extent(self, width: int, height: int) -> tuple[float, float]:
        """The width and height that the input covers, in the photo's pixels."""
        if self.resize != "squash":
            width = height = min(width, height) if self.resize == "crop" else max(width, height)
        return width * self.crop_fraction, height * self.crop_fraction

    def frame(self, width: int, height: int) -> Frame:
        seen_width, seen_height = self.extent(width, height)
        left, top = (width - seen_width) / 2, (height - seen_height) / 2
        return Frame(left, top, width - left, height - top, self.size, self.size)
