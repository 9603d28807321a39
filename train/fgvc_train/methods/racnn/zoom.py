"""Enlarging a square, and the two ways in which a loss on the enlargement reaches the square."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from fgvc_train.methods.sampling import centred_grid, sample

Gradient = Literal["sampler", "mask"]

_STEEPNESS = 0.05  # kappa, per pixel of the parent
# A larger mask is never lower anywhere, so without this the squares could only grow.
_SHRINKAGE = 0.005


class Zoom(nn.Module):
    grid: Tensor

    def __init__(self, side: int, gradient: Gradient) -> None:
        super().__init__()
        self.gradient = gradient
        self.register_buffer("grid", 2 * centred_grid(side))

    def forward(self, images: Tensor, squares: Tensor) -> Tensor:
        """[B,3,side,side]. The gradient goes to `squares` [B,3] and never to `images`."""
        points = squares[:, None, None, :2] + squares[:, None, None, 2:] * self.grid
        crops = sample(images.detach(), points)
        if self.gradient == "mask" and squares.requires_grad:
            crops = _MaskGradient.apply(crops.detach(), squares, self.grid, images.shape[-1])
        return crops


def mask_slopes(offsets: Tensor, half_side: Tensor) -> Tensor:
    """[...,3]: the derivatives of the paper's soft mask M by the square's x, y and half-side.

    `offsets` [...,2] are from the square's centre. All lengths are in pixels.
    """
    rising = torch.sigmoid(_STEEPNESS * (offsets + half_side))
    falling = torch.sigmoid(_STEEPNESS * (offsets - half_side))
    # M is the product of one profile along x and one along y.
    other_axis = (rising - falling).flip(-1)
    near, far = (_STEEPNESS * edge * (1 - edge) * other_axis for edge in (rising, falling))
    return torch.cat([far - near, (far + near).sum(-1, keepdim=True)], dim=-1)


class _MaskGradient(torch.autograd.Function):
    """As in the authors' Caffe layer: the square drifts towards pixels with large gradients."""

    @staticmethod
    def forward(context: Any, crops: Tensor, squares: Tensor, grid: Tensor, parent: int) -> Tensor:
        context.save_for_backward(squares, grid)
        context.parent = parent
        return crops.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        squares, grid = context.saved_tensors
        half_side = context.parent * squares[:, None, None, 2:]
        slopes = mask_slopes(half_side * grid, half_side)  # [B,side,side,3]
        slopes[..., 2] -= _SHRINKAGE
        energy = gradient.abs()
        energy = (energy / energy.amax((2, 3), keepdim=True).clamp_min(1e-30)).mean(1)
        return None, -context.parent * (energy.unsqueeze(3) * slopes).mean((1, 2)), None, None
