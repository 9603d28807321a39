"""Boxes [...,4] as x1, y1, x2, y2. One that is not known is NaN."""

import torch
from torch import Tensor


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
