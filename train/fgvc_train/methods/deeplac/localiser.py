"""The network that finds every part's box, and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.backbones import Backbone
from fgvc_train.methods.deeplac.geometry import corners, is_known

_SMALLEST_SIDE = 0.05


class Localiser(nn.Module):
    def __init__(self, half_size: Backbone, parts: int) -> None:
        super().__init__()
        self.backbone = half_size
        # Moving a box by one pixel often changes the winning pose.
        self.backbone.keep_fp32 = True
        self.regressor = nn.Sequential(
            nn.Conv2d(half_size.width, 64, kernel_size=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * half_size.last_shape.side**2, 256),
            nn.ReLU(),
            nn.Linear(256, 4 * parts),
            nn.Unflatten(1, (parts, 4)),
        )

    def forward(self, images: Tensor) -> Tensor:
        """L, [B,P,4]. A centre is inside the image, but an edge may not be."""
        shares = self.regressor(self.backbone(F.avg_pool2d(images, 2)).map).float().sigmoid()
        return corners(shares[..., :2], _SMALLEST_SIDE + (1 - _SMALLEST_SIDE) * shares[..., 2:])


def localisation_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """E_l = |L - L_true|^2 / 2, averaged over the targets that are known."""
    known = is_known(targets)
    errors = torch.where(known.unsqueeze(-1), boxes - targets, 0)
    return errors.square().sum() / 2 / known.sum().clamp_min(1)
