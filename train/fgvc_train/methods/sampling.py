"""Cutting regions from images in a way that exports: values change, shapes never do.

Coordinates are x right and y down, in 0..1 over the image. Pixel i of S has its centre at
(i + 0.5) / S.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def centred_grid(side: int) -> Tensor:
    """[side,side,2]: the (x, y) of each cell's centre over -1/2..1/2."""
    steps = (torch.arange(side) + 0.5) / side - 0.5
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)


def sample(images: Tensor, points: Tensor) -> Tensor:
    """Bilinear values [B,C,h,w] at `points` [B,h,w,2], in FP32. Past an edge, the edge repeats."""
    grid = 2 * points.float() - 1
    return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
