"""The part of RA-CNN that ships."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fgvc_train.backbones import Backbone, Features
from fgvc_train.methods.base import Tensors
from fgvc_train.methods.fusion import FusionHead
from fgvc_train.methods.racnn.proposal import ProposalNet
from fgvc_train.methods.racnn.zoom import Zoom


class Scales(NamedTuple):
    whole: Features
    vectors: list[Tensor]  # three of [B,D]
    squares: list[Tensor]  # two of [B,3], each within the scale before it

    def boxes(self) -> Tensor:
        """[B,2,4]: the squares as x1, y1, x2, y2 over the input."""
        (centre, half_side), (offset, share) = (s.split([2, 1], dim=1) for s in self.squares)
        side = 2 * half_side
        in_input = (centre, half_side), (centre + side * (offset - 0.5), side * share)
        return torch.stack([torch.cat([c - h, c + h], dim=1) for c, h in in_input], dim=1)


class ZoomStage(nn.Module):
    """A further scale: it proposes a square in the scale before it, zooms in and encodes it."""

    def __init__(self, proposal: ProposalNet, zoom: Zoom, backbone: Backbone) -> None:
        super().__init__()
        self.proposal = proposal
        self.zoom = zoom
        self.backbone = backbone


class ZoomingClassifier(nn.Module):
    """Three scales in a chain, and one head over them all."""

    def __init__(
        self, backbone: Backbone, scale2: ZoomStage, scale3: ZoomStage, fusion: FusionHead
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.scale2 = scale2
        self.scale3 = scale3
        self.fusion = fusion

    def forward(self, images: Tensor) -> Tensors:
        scales = run_scales(images, self.backbone, [self.scale2, self.scale3])
        embedding = self.fusion.embed(scales.vectors)
        logits = self.fusion(embedding)
        return {
            "logits": logits,
            "embedding": embedding,
            "heatmap": self.fusion.heat_map(scales.whole, logits),
            "boxes": scales.boxes(),
        }


def squares_of(boxes: Tensor) -> list[Tensor]:
    """The inverse of `Scales.boxes`."""
    corner, side = boxes[..., :2], boxes[..., 2:3] - boxes[..., :1]
    centre = (corner + boxes[..., 2:]) / 2
    first = torch.cat([centre[:, 0], side[:, 0] / 2], dim=1)
    second = torch.cat([centre[:, 1] - corner[:, 0], side[:, 1] / 2], dim=1)
    return [first, second / side[:, 0].clamp_min(1e-6)]


def run_scales(
    images: Tensor, backbone: Backbone, zoom_stages: Sequence[ZoomStage], at: Sequence[Tensor] = ()
) -> Scales:
    """`at` gives squares to zoom in on, in place of those that are proposed."""
    features = backbone(images)
    scales = Scales(features, [backbone.pool(features)], [])
    for number, stage in enumerate(zoom_stages):
        squares = stage.proposal(features.map)
        images = stage.zoom(images, at[number] if at else squares)
        features = stage.backbone(images)
        scales.squares.append(squares)
        scales.vectors.append(stage.backbone.pool(features))
    return scales
