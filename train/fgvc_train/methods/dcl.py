"""DCL: Chen et al., "Destruction and Construction Learning for Fine-grained Image Recognition",
CVPR 2019.

Each photo is also shown with its tiles shuffled locally, so the classifier must learn from detail
rather than outline. One head tells shuffled from intact and another says where each tile came
from; neither ships. The shuffle and the location head are the paper's, not the official code's.
"""

from copy import deepcopy
from math import gcd
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc._support.files import Record
from fgvc_train.backbones import Backbone
from fgvc_train.config import RunConfig
from fgvc_train.data.feed import Batch
from fgvc_train.errors import SettingsError
from fgvc_train.methods.base import Tensors
from fgvc_train.methods.baseline import Baseline
from fgvc_train.methods.plain import PlainClassifier


class DclSettings(Record):
    """The defaults are the paper's for CUB."""

    # N, along each side. By default, the number nearest to 7 that divides the image and the map.
    tiles: int | None = Field(default=None, ge=2)
    # k: a tile moves fewer than 2k places. By default 2, or 1 where N is 2.
    reach: int | None = Field(default=None, ge=1)
    adversarial_weight: float = Field(default=1, ge=0)  # beta
    alignment_weight: float = Field(default=1, ge=0)  # gamma
    # The official code's `cls_mul`: one output per class and state, which also votes at test time.
    adversary_per_class: bool = False
    # The official code's first version has one.
    head_bias: bool = False


class RegionConfusion(nn.Module):
    def __init__(self, tiles: int, reach: int) -> None:
        super().__init__()
        self.tiles = tiles
        self.reach = reach

    def identity(self, count: int) -> Tensor:
        """[count,N,N,2]: each position's own (row, column)."""
        steps = torch.arange(self.tiles)
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), dim=-1)
        return grid.expand(count, -1, -1, -1)

    def draw(self, count: int) -> Tensor:
        """[count,N,N,2]: the (row, column) that each position's tile comes from."""
        origin = identity = self.identity(count)
        for axis in 2, 1:  # within each row, then within each column
            jitter = torch.empty(identity.shape[:3]).uniform_(-self.reach, self.reach)
            order = (identity[..., axis - 1] + jitter).argsort(axis)
            origin = origin.take_along_dim(order.unsqueeze(-1), axis)
        # An unshuffled draw would be labelled "shuffled". It is common with 2 x 2 tiles.
        unmoved = (origin == identity).flatten(1).all(1)
        if unmoved.any():
            origin[unmoved] = self.draw(int(unmoved.sum()))
        return origin

    def forward(self, images: Tensor, origin: Tensor) -> Tensor:
        count, channels, size, _ = images.shape
        side = size // self.tiles
        tiles = images.permute(0, 2, 3, 1).reshape(count, self.tiles, side, self.tiles, side, -1)
        image = torch.arange(count, device=images.device).view(-1, 1, 1)
        moved = tiles[image, origin[..., 0], :, origin[..., 1]]  # [B,N,N,side,side,3]
        return moved.transpose(2, 3).reshape(count, size, size, channels).permute(0, 3, 1, 2)


class Dcl(Baseline):
    Settings = DclSettings
    training_only: ClassVar = {
        "confusion": "region confusion",
        "adversary": "adversarial head",
        "aligner": "alignment head",
    }

    def __init__(self, config: RunConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.settings = DclSettings.model_validate(config.settings)
        if self.settings.head_bias:
            self.head = nn.Linear(backbone.width, len(config.labels))
        self.confusion = RegionConfusion(
            *_grid(self.settings, config.size, backbone.last_shape.side)
        )
        states = 2 * len(config.labels) if self.settings.adversary_per_class else 2
        self.adversary = nn.Linear(backbone.width, states, bias=False)
        self.aligner = nn.Conv2d(backbone.width, 2, kernel_size=1)
        # Start in the middle of the targets' range, where the ReLU passes gradients.
        nn.init.normal_(self.aligner.weight, std=0.001)
        nn.init.constant_(self.aligner.get_parameter("bias"), 0.5)

    def losses(self, batch: Batch) -> Tensors:
        count = len(batch.images)
        origin = torch.cat([self.confusion.identity(count), self.confusion.draw(count)])
        origin = origin.to(batch.images.device, non_blocking=True)
        # The intact images, then the shuffled ones.
        images = torch.cat([batch.images, self.confusion(batch.images, origin[count:])])
        labels = batch.labels.repeat(2)
        features = self.backbone(images)
        pooled = self.backbone.pool(features)

        classification = self.cross_entropy(self.head(pooled), labels)
        adversarial = self.adversarial_loss(pooled, labels)
        alignment = self.alignment_loss(self.locate(features.map), origin)
        loss = (
            classification
            + self.settings.adversarial_weight * adversarial
            + self.settings.alignment_weight * alignment
        )
        return {
            "loss": loss,
            "classification": classification,
            "adversarial": adversarial,
            "alignment": alignment,
        }

    def adversarial_loss(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """Despite the name, every weight minimises it: there is no gradient reversal."""
        shuffled = (torch.arange(len(labels), device=labels.device) >= len(labels) // 2).long()
        per_class = self.settings.adversary_per_class
        target = labels + shuffled * len(self.config.labels) if per_class else 1 - shuffled
        return F.cross_entropy(self.adversary(pooled), target)

    def locate(self, map_: Tensor) -> Tensor:
        """[B,N,N,2]: each tile's predicted origin, in 0..1."""
        cells = F.relu(self.aligner(map_))
        return F.avg_pool2d(cells, map_.shape[-1] // self.confusion.tiles).permute(0, 2, 3, 1)

    def alignment_loss(self, predicted: Tensor, origin: Tensor) -> Tensor:
        return F.l1_loss(predicted.float(), (origin + 0.5) / self.confusion.tiles)

    def forward(self, images: Tensor) -> Tensors:
        outputs = super().forward(images)
        if self.settings.adversary_per_class:
            intact, shuffled = self.adversary(outputs["embedding"]).chunk(2, dim=1)
            outputs["logits"] = outputs["logits"] + intact + shuffled
        return outputs

    def deploy(self) -> nn.Module:
        head = deepcopy(self.head)
        if self.settings.adversary_per_class:
            intact, shuffled = self.adversary.weight.data.chunk(2)
            head.weight.data += intact + shuffled
        return PlainClassifier(self.backbone, head)


def _grid(settings: DclSettings, size: int, map_side: int) -> tuple[int, int]:
    """N and k."""
    common = gcd(size, map_side)
    fitting = [tiles for tiles in range(2, common + 1) if common % tiles == 0]
    if not fitting:
        raise SettingsError(
            f"DCL cannot cut both a {size} px image and its {map_side} x {map_side} feature map "
            "into equal tiles. Use a --size that is a multiple of 32, from 64 up."
        )
    tiles = settings.tiles or min(fitting, key=lambda tiles: (abs(tiles - 7), -tiles))
    if tiles not in fitting:
        raise SettingsError(
            f"tiles={tiles} does not divide both {size} px and the feature map's side, "
            f"{map_side}. Use one of {', '.join(map(str, fitting))}."
        )
    reach = settings.reach or min(2, tiles - 1)
    if reach >= tiles:
        raise SettingsError(f"reach={reach} must be less than the number of tiles, {tiles}.")
    return tiles, reach
