"""The layer that says which cells of a map show the subject, and its fit without any boxes.

A pretrained backbone already singles out the salient cells of a close-up. The head is their mean
direction. Unlike a classifier of salient against other cells, it does not also fire on salient
things of other kinds, such as the waterfall behind a far bird.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.backbones import Backbone, Features
from fgvc_train.engine.linear import fit_linear
from fgvc_train.methods.plain import activation_map

# The share of training photos whose subject may count as not clearly seen.
_UNCLEAR = 0.03
# A shrunk photo's side, as a share of the view that it is put into.
_LEAST_SHRUNK, _MOST_SHRUNK = 0.2, 0.6
_CORNER = 0.35
_PENALTY = 1e-6


class SubjectHead(nn.Module):
    """Gives the outputs that `fgvc.subject.Search` reads."""

    direction: Tensor
    bias: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("direction", torch.zeros(width))
        self.register_buffer("bias", torch.zeros(()))

    def forward(self, features: Features) -> dict[str, Tensor]:
        outputs = {"subject": self.log_odds(features.map)}
        return (
            outputs if features.attention is None else outputs | {"attention": features.attention}
        )

    def log_odds(self, map_: Tensor) -> Tensor:
        """[B,D,h,w] -> [B,h,w], that each cell shows the subject."""
        cells = map_.permute(0, 2, 3, 1)
        lengths = (cells.square().sum(3) + 1e-6).sqrt()
        return (cells * self.direction).sum(3) / lengths + self.bias


class Examples(NamedTuple):
    """A batch of close-ups, with the head [B,D] of each one's own class."""

    images: Tensor
    heads: Tensor


@torch.no_grad()
def fit_subject_head(head: SubjectHead, backbone: Backbone, examples: Iterable[Examples]) -> None:
    """On each close-up, and on a copy in which it is small and off-centre."""
    random = torch.Generator().manual_seed(0)
    close_ups, maps, targets = [], [], []
    for images, heads in examples:
        features = backbone(images)
        salient = _salient_cells(features, heads)
        far_images, far_salient = _far_versions(images, salient, random)
        close_ups.append(F.normalize(features.map, dim=1).half())
        maps += [close_ups[-1], F.normalize(backbone(far_images).map, dim=1).half()]
        targets += [salient, far_salient]
    with torch.autocast(head.bias.device.type, enabled=False):
        pairs = zip(maps, targets, strict=True)
        total = torch.stack([(map_ * weights[:, None]).sum((0, 2, 3)) for map_, weights in pairs])
        direction = F.normalize(total.sum(0), dim=0)
        cosines = torch.cat([torch.einsum("bdhw,d->bhw", m.float(), direction) for m in maps])
        slope, bias = _logistic(cosines.flatten(), torch.cat(targets).flatten())
        head.direction.copy_(slope * direction)
        head.bias.copy_(bias)
        # Where no cell stands out, as in a texture, the map is flat. That must count as seen.
        peaks = torch.cat([head.log_odds(map_.float()).amax((1, 2)) for map_ in close_ups])
        head.bias -= peaks.quantile(_UNCLEAR).clamp_max(0)


def _salient_cells(features: Features, heads: Tensor) -> Tensor:
    """[B,h,w], 0 or 1: those that get more than their share of attention or of class activation."""
    scores = features.attention
    if scores is None:
        scores = activation_map(features.map, heads, torch.arange(len(heads), device=heads.device))
    return (scores > scores.mean((1, 2), keepdim=True)).float()


def _far_versions(images: Tensor, cells: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each image, shrunk and blended into an enlarged corner of another, and its cells likewise."""
    size = images.shape[-1]
    layers = torch.cat([images, F.interpolate(cells[:, None], size, mode="bilinear")], 1).float()
    corner = max(1, round(_CORNER * size))
    views = F.interpolate(layers.roll(1, 0)[..., :corner, :corner], size, mode="bilinear")
    for view, layer in zip(views, layers, strict=True):
        share, across, down = torch.rand(3, generator=random).tolist()
        side = max(2, round(size * (_LEAST_SHRUNK + share * (_MOST_SHRUNK - _LEAST_SHRUNK))))
        left, top = round(across * (size - side)), round(down * (size - side))
        shrunk = F.interpolate(layer[None], side, mode="bilinear", antialias=True)[0]
        # It fades towards its edges, so that there is no rectangle to find.
        ramp = (6 - 6 * torch.linspace(-1, 1, side, device=images.device).abs()).div(2).clamp_max(1)
        view[:, top : top + side, left : left + side].lerp_(shrunk, ramp[:, None] * ramp)
    return views[:, :3], F.adaptive_avg_pool2d(views[:, 3], cells.shape[-1])


def _logistic(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The slope, which is never negative, and the bias of the log-odds of `targets`."""
    mean, spread = scores.mean(), scores.std().clamp_min(1e-3)
    inputs = torch.stack([(scores - mean) / spread, torch.ones_like(scores)], 1)
    chances = torch.stack([1 - targets, targets], 1)
    absent, present = fit_linear(inputs, chances, scores.new_zeros(2), _PENALTY)
    slope = (present - absent)[0].clamp_min(0) / spread
    return slope, (present - absent)[1] - slope * mean
