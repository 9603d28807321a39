"""Square crops that may be turned, and the table of those that the search tries around a box."""

from itertools import product
from math import radians
from typing import NamedTuple

import torch
from torch import Tensor

from fgvc_train.methods.deeplac.boxes import centre_and_sides
from fgvc_train.methods.sampling import sample

_SHIFTS = (0, -1 / 8, 1 / 8)  # of the box's width or height
_SCALES = (1, 0.8, 1.25)  # of its longer side
_DEGREES = (0, -20, 20, -40, 40, -60, 60)


class Poses(NamedTuple):
    centre: Tensor  # [B,K,2]
    side: Tensor  # [B,K,1]
    angle: Tensor  # [B,K,1] or [K,1], in radians


def move_table() -> Tensor:
    """[189,4]: shift in x, shift in y, scale and angle. Row 0 leaves a box as it is."""
    return torch.tensor(list(product(_SHIFTS, _SHIFTS, _SCALES, map(radians, _DEGREES))))


def upright(boxes: Tensor) -> Poses:
    """The square around each of `boxes` [B,K,4]."""
    centre, sides = centre_and_sides(boxes)
    side = sides.amax(-1, keepdim=True)
    # `zeros_like` would export as shape arithmetic, which ONNX Runtime keeps on the CPU.
    return Poses(centre, side, 0 * side)


def moved(boxes: Tensor, moves: Tensor) -> Poses:
    """Boxes [B,K,4] after their own moves [B,K,4], or boxes [B,1,4] after each of [K,4]."""
    centre, sides = centre_and_sides(boxes)
    side = sides.amax(-1, keepdim=True)
    return Poses(centre + moves[..., :2] * sides, side * moves[..., 2:3], moves[..., 3:])


def cut(images: Tensor, poses: Poses, grid: Tensor) -> Tensor:
    """[B,C,K,n]: the images at c + side * Rot(angle) * g, for each g in `grid` [2,n]."""
    cos, sin = poses.side * poses.angle.cos(), poses.side * poses.angle.sin()
    x = poses.centre[..., :1] + cos * grid[0] - sin * grid[1]
    y = poses.centre[..., 1:] + sin * grid[0] + cos * grid[1]
    return sample(images, torch.stack([x, y], dim=-1))
