"""A photo that is looked at more than once, and decoded again only for detail that it lacks."""

from collections.abc import Sequence
from functools import partial
from math import floor, log
from typing import NamedTuple

from fgvc.errors import ImageError
from fgvc.images import Guard, Picture, cut, decode
from fgvc.images.formats import ImageSource
from fgvc.images.framing import LEAST_BOX_SIDE, Box, Frame

# An overview has between this many and four times as many pixels as the largest input.
_INPUTS_HELD = 2
MOST_INPUTS_HELD = 4 * _INPUTS_HELD
# Enlarging an overview by this much costs no accuracy, and a second decoding costs much time.
_MOST_ENLARGEMENT = 1.25


class Overview(NamedTuple):
    source: ImageSource
    picture: Picture  # all of the photo, or all of the caller's box

    @classmethod
    def of(cls, source: ImageSource, size: int, box: Box | None, guard: Guard | None) -> "Overview":
        """For inputs of up to `size` px. Nothing outside `box` will be seen."""
        picture = decode(source, partial(_frame, size, box), guard)
        if box and min(box.within(picture.bounds).size) < LEAST_BOX_SIDE:
            raise ImageError(
                f"The box {','.join(f'{edge:g}' for edge in box)} holds too little of this "
                f"{picture.width} x {picture.height} photo. Give x1,y1,x2,y2 in pixels of the "
                "upright photo, from its top left corner.",
                "invalid_box",
            )
        return cls(source, picture)

    @property
    def bounds(self) -> Box:
        return self.picture.frame.box

    def cut(self, frames: Sequence[Frame], guard: Guard | None) -> list[Picture]:
        """They share one further decoding, if any of them needs it."""
        picture, finest = self.picture, min(frame.spare_detail for frame in frames)
        if picture.frame.spare_detail >= _MOST_ENLARGEMENT * max(finest, 1):
            lefts, tops, rights, bottoms = zip(*(frame.box for frame in frames), strict=True)
            hull = Box(min(lefts), min(tops), max(rights), max(bottoms)).within(self.bounds)
            closer = Frame.scaled(hull, 1 / finest, 1 / finest)
            picture = decode(self.source, lambda *_: closer, guard)
        return [cut(picture, frame) for frame in frames]


def _frame(size: int, box: Box | None, width: int, height: int) -> Frame:
    """Shrunk by a power of two, which a JPEG's decoder does for nothing."""
    bounds = Box(0, 0, width, height)
    if box and min(box.within(bounds).size) >= LEAST_BOX_SIDE:
        bounds = Box(*map(round, box.within(bounds)))
    across, down = bounds.size
    factor = 2 ** max(0, floor(log(across * down / (_INPUTS_HELD * size**2), 4)))
    return Frame(bounds, max(1, int(across // factor)), max(1, int(down // factor)))
