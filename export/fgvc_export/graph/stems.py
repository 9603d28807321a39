"""A network's first steps, rewritten with the same results for integer kernels.

As they stand, normalising and the first convolution take a third of an INT8 ResNet-18's time.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class NormaliseRows(nn.Module):
    """Integer kernels keep channels last, where a loop over just three values is slow."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalise: Any, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", normalise.mean.flatten().repeat(size))
        self.register_buffer("std", normalise.std.flatten().repeat(size))

    def forward(self, pixels: Tensor) -> Tensor:
        rows = (pixels.float().flatten(2) - self.mean) / self.std
        return torch.unflatten(rows, 2, (-1, 3)).permute(0, 3, 1, 2)


class WideStem(nn.Module):
    """A stride-2 convolution of 3 channels, as an equal one of stride 1 over 2x2 blocks of pixels.

    The fast integer kernels need a multiple of four channels.
    """

    def __init__(self, stem: nn.Conv2d) -> None:
        super().__init__()
        self.stem = stem
        side, padding = stem.kernel_size[0], int(stem.padding[0])
        # Zeros around the kernel, until it starts and ends at the edge of a block.
        before = padding % 2
        after = (before + side) % 2
        weight = _blocks(F.pad(stem.weight, (before, after, before, after)))
        self.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        self.padding = (padding + before) // 2

    def forward(self, images: Tensor) -> Tensor:
        side = images.shape[2]
        if side % 2:
            plain: Tensor = self.stem(images)
            return plain
        outputs = (side + 2 * int(self.stem.padding[0]) - self.stem.kernel_size[0]) // 2 + 1
        after = outputs - 1 + self.weight.shape[2] - side // 2 - self.padding
        # Export folds this padding into the convolution.
        padded = F.pad(_blocks(images), (self.padding, after) * 2)
        return F.conv2d(padded, self.weight, self.stem.bias)


def _blocks(maps: Tensor) -> Tensor:
    """[B,3,H,W] -> [B,12,H/2,W/2], in steps that are one copy when the channels lie last."""
    half = maps.shape[2] // 2
    rows = maps.permute(0, 2, 3, 1).reshape(-1, half, 2, half, 6)
    return rows.transpose(2, 3).reshape(-1, half, half, 12).permute(0, 3, 1, 2)


def widen_stems(backbone: nn.Module) -> None:
    for name, layer in list(backbone.named_modules()):
        if type(layer) is nn.Conv2d and (layer.in_channels, layer.stride) == (3, (2, 2)):
            backbone.set_submodule(name, WideStem(layer))
