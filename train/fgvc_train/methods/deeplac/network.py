"""The part of Deep LAC that ships."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fgvc_train.backbones import Backbone
from fgvc_train.methods.base import Tensors
from fgvc_train.methods.deeplac.geometry import Poses, cut, upright
from fgvc_train.methods.deeplac.localiser import Localiser
from fgvc_train.methods.deeplac.search import PoseSearch
from fgvc_train.methods.fusion import FusionHead
from fgvc_train.methods.sampling import centred_grid


class PartBackbones(nn.Module):
    """A backbone for each part."""

    grid: Tensor

    def __init__(self, backbones: Sequence[Backbone], side: int) -> None:
        super().__init__()
        self.backbones: Sequence[Backbone] = nn.ModuleList(backbones)  # type: ignore[assignment]
        self.side = side
        grid = centred_grid(side).flatten(0, 1).T.contiguous()
        self.register_buffer("grid", grid, persistent=False)

    def crops(self, images: Tensor, poses: Poses) -> list[Tensor]:
        """[B,3,side,side] for each part."""
        pixels = cut(images, poses, self.grid)
        return [
            pixels[:, :, part].unflatten(2, (self.side, self.side))
            for part in range(len(self.backbones))
        ]

    def forward(self, crops: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.backbones, crops, strict=True)
        return [backbone.pool(backbone(crop)) for backbone, crop in pairs]


class DeployedLac(nn.Module):
    def __init__(
        self,
        backbone: Backbone,
        localiser: Localiser,
        search: PoseSearch | None,
        readers: PartBackbones,
        fusion: FusionHead,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.localiser = localiser
        self.search = search
        self.readers = readers
        self.fusion = fusion

    def forward(self, images: Tensor) -> Tensors:
        features, boxes = self.backbone(images), self.localiser(images)
        poses, margin = align(self.search, images, boxes)
        parts = self.readers(self.readers.crops(images, poses))
        embedding = self.fusion.embed([self.backbone.pool(features), *parts])
        logits = self.fusion(embedding)
        return {
            "logits": logits,
            "embedding": embedding,
            "heatmap": self.fusion.heat_map(features, logits),
            **region_outputs(boxes, poses, margin),
        }


def align(search: PoseSearch | None, images: Tensor, boxes: Tensor) -> tuple[Poses, Tensor]:
    """The poses and their margins. With no search a pose has no rival, and its margin is 1."""
    if search is None:
        return upright(boxes), 1 + 0 * boxes[..., 0]  # not `ones_like`: see `upright`
    poses, _, margin = search(images, boxes)
    return poses, margin


def region_outputs(boxes: Tensor, poses: Poses, margin: Tensor) -> Tensors:
    """`poses` [B,P,4] holds the centre's x and y, the side, and the angle in radians."""
    return {"boxes": boxes.clamp(0, 1), "poses": torch.cat(poses, dim=-1), "pose_margin": margin}
