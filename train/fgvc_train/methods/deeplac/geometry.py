"""Boxes, and poses: the rotated square crops that the search tries around a box.

A box is [...,4], as x1, y1, x2, y2. An unknown box is NaN.
"""

from itertools import product
from math import radians
from typing import NamedTuple

import torch
from torch import Tensor

from fgvc_train.methods.sampling import sample

_SHIFTS = (0, -1 / 8, 1 / 8)  # of the box's width or height
_SCALES = (1, 0.8, 1.25)  # of its longer side
_DEGREES = (0, -20, 20, -40, 40, -60, 60)


def centre_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    first, second = boxes[..., :2], boxes[..., 2:]
    return (first + second) / 2, second - first


def corners(centre: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centre - sides / 2, centre + sides / 2], dim=-1)


def is_known(boxes: Tensor) -> Tensor:
    return ~boxes.isnan().any(-1)


def into_view(boxes: Tensor, transforms: Tensor) -> Tensor:
    """[B,P,4], from the photos' pixels to 0..1 over their views. NaN if the centre is cut off."""
    linear, offset = transforms[:, None, :, :2], transforms[:, None, :, 2]
    centre, sides = centre_and_sides(boxes)
    # No matrix product, which autocast would round.
    centre = (linear * centre.unsqueeze(-2)).sum(-1) + offset
    # Around the box's inner ellipse. One around its corners would swell with every rotation.
    sides = (linear * sides.unsqueeze(-2)).norm(dim=-1)
    inside = ((centre >= 0) & (centre <= 1)).all(-1, keepdim=True)
    return torch.where(inside, corners(centre, sides).clamp(0, 1), torch.nan)


def into_photo(boxes: Tensor, transforms: Tensor) -> Tensor:
    """The way back, from views that are neither turned nor flipped."""
    scale, offset = transforms.diagonal(dim1=1, dim2=2), transforms[:, :, 2]
    return (boxes - offset.repeat(1, 2).unsqueeze(1)) / scale.repeat(1, 2).unsqueeze(1)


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
