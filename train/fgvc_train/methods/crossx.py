"""Cross-X: Luo et al., "Cross-X Learning for Fine-Grained Visual Categorization", ICCV 2019.

Channel gates (OSME) make several "parts" of the middle map and of the last. One head reads each
stage's parts, a third reads a merge of the two, and the prediction is their sum. One loss (C3S)
gives each gate a role of its own, and another has the last stage's head teach the other two.

C3S has the official code's linear form, not the paper's quadratic one: the published weights
belong to it. The folded merge, and gating on backbones other than ResNets, are ours.
"""

from copy import deepcopy
from typing import ClassVar, Literal, NamedTuple, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc._support.files import Record
from fgvc_train.backbones import Backbone, Features, MapShape, StageEnd
from fgvc_train.config import RunConfig
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.feed import Batch
from fgvc_train.methods.base import Method, Tensors, set_linear
from fgvc_train.methods.plain import heat_map


class CrossXSettings(Record):
    """The defaults are the paper's for CUB and NABirds."""

    parts: int = Field(default=2, ge=2)  # P
    # "mean" for Cars, Aircraft and Dogs.
    middle_pool: Literal["max", "mean"] = "max"
    # The merge branch and its head. Off for Dogs.
    merge: bool = True
    # The gammas. Cars: 1, 0.25, 1. Aircraft: 0.5, 0.1, 0.5. Dogs: 0.01, 0.01.
    last_c3s_weight: float = Field(default=0.5, ge=0)
    middle_c3s_weight: float = Field(default=0.25, ge=0)
    merged_c3s_weight: float = Field(default=0.5, ge=0)
    cross_layer_weight: float = Field(default=1, ge=0)


class Gates(nn.ModuleList):
    """OSME: one squeeze, and an excitation for each part."""

    def __init__(self, width: int, parts: int) -> None:
        hidden = max(4, width // 256)
        super().__init__(
            nn.Sequential(
                nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.Sigmoid()
            )
            for _ in range(parts)
        )

    def forward(self, stage: StageEnd) -> list[Features]:
        """The parts, in the precision of the stage's maps."""
        if stage.residual is None:
            squeezed = _mean(stage.output.map)
            # A new gate is about 1/2, and so leaves the pretrained features about as they are.
            return [stage.output.scaled(2 * gate(squeezed)) for gate in self]
        branch, shortcut, activation = stage.residual
        squeezed = _mean(branch)
        gated = [Features(branch).scaled(gate(squeezed)).map for gate in self]
        return [Features(activation(part + shortcut)) for part in gated]


class Merge(nn.Module):
    """One part's middle and last map -> the mean of their blend, [B,middle channels]."""

    def __init__(self, middle: MapShape, last: MapShape) -> None:
        super().__init__()
        self.sides = middle.side, last.side
        self.narrow = nn.Conv2d(last.channels, middle.channels, 1, bias=False)
        self.blend = nn.Conv2d(middle.channels, middle.channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(middle.channels)

    def forward(self, middle: Tensor, last: Tensor) -> Tensor:
        enlarged = F.interpolate(self.narrow(last), size=middle.shape[2:], mode="nearest")
        return _mean(self.norm(self.blend(middle + enlarged)))


class FoldedMerge(nn.Module):
    """`Merge` in eval mode, where it is linear, so that the mean can be taken first.

    Each of the 3 x 3 convolution's taps then needs just the mean of the cells that it slides over.
    Both convolutions run on these nine means instead of on a map.
    """

    middle_windows: Tensor
    last_windows: Tensor

    def __init__(self, merge: Merge) -> None:
        super().__init__()
        self.narrow = nn.Parameter(merge.narrow.weight.detach().flatten(1))
        # [out, tap x in], which is how `forward` lays out the means.
        self.blend = nn.Parameter(merge.blend.weight.detach().permute(0, 2, 3, 1).flatten(1))
        self.norm = merge.norm
        middle_side, last_side = merge.sides
        for name, side in ("middle_windows", middle_side), ("last_windows", last_side):
            self.register_buffer(name, _tap_windows(side, middle_side).to(self.blend.device))

    def forward(self, middle: Tensor, last: Tensor) -> Tensor:
        narrowed = F.linear(_window_means(last, self.last_windows), self.narrow)
        means = _window_means(middle, self.middle_windows) + narrowed
        blended = F.linear(means.flatten(1), self.blend)
        merged: Tensor = self.norm(blended[:, :, None, None])
        return merged.flatten(1)


class BranchOutputs(NamedTuple):
    """By branch: the parts' pooled vectors, [B,P,D], and the logits."""

    parts: Tensors
    logits: Tensors
    last: list[Features]

    def prediction(self) -> Tensors:
        first, *others = self.logits.values()
        embedding = torch.cat([parts.flatten(1) for parts in self.parts.values()], dim=1)
        return {"logits": sum(others, first), "embedding": embedding}


class Branches(nn.Module):
    """All that Cross-X adds to a backbone."""

    def __init__(self, backbone: Backbone, settings: CrossXSettings, classes: int) -> None:
        super().__init__()
        middle, last, parts = backbone.middle_shape, backbone.last_shape, settings.parts
        self.middle_pool = _max if settings.middle_pool == "max" else _mean
        self.middle_gates = Gates(middle.channels, parts)
        self.last_gates = Gates(last.channels, parts)
        self.merges = nn.ModuleList()
        widths = {"last": last.channels, "middle": middle.channels}
        if settings.merge:
            self.merges.extend(Merge(middle, last) for _ in range(parts))
            widths["merged"] = middle.channels
        self.heads = nn.ModuleDict(
            {branch: nn.Linear(parts * width, classes) for branch, width in widths.items()}
        )

    def forward(self, backbone: Backbone, images: Tensor) -> BranchOutputs:
        middle_end, last_end = backbone.stage_ends(images)
        if middle_end.residual is None:
            middle_end = StageEnd(Features(_standardised(middle_end.output.map)))
        middle_maps = [part.map for part in self.middle_gates(middle_end)]
        last_parts = self.last_gates(last_end)
        last_maps = [part.map for part in last_parts]
        pooled = {
            "last": [backbone.pool(part).float() for part in last_parts],
            "middle": [self.middle_pool(map_) for map_ in middle_maps],
        }
        if self.merges:
            pooled["merged"] = [
                merge(middle, last)
                for merge, middle, last in zip(self.merges, middle_maps, last_maps, strict=True)
            ]
        parts = {branch: torch.stack(vectors, dim=1) for branch, vectors in pooled.items()}
        logits = {branch: head(parts[branch].flatten(1)) for branch, head in self.heads.items()}
        return BranchOutputs(parts, logits, last_parts)


class FoldedCrossX(nn.Module):
    """What ships. The heat map is that of the last stage's head, which the other two imitate."""

    def __init__(self, backbone: Backbone, branches: Branches) -> None:
        super().__init__()
        self.backbone = backbone
        self.branches = deepcopy(branches)
        self.branches.merges = nn.ModuleList(map(FoldedMerge, self.branches.merges))  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Tensors:
        branches: BranchOutputs = self.branches(self.backbone, images)
        outputs = branches.prediction()
        classes = outputs["logits"].argmax(1)
        head = self.branches.get_parameter("heads.last.weight")
        weights = head.unflatten(1, (len(branches.last), -1))  # [C,P,D]
        first, *others = (
            heat_map(features, weights[:, part], classes)
            for part, features in enumerate(branches.last)
        )
        return outputs | {"heatmap": sum(others, first)}


class CrossX(Method):
    Settings = CrossXSettings
    paper_recipe = Recipe(
        epochs=30,
        batch_size=32,
        lr=0.01,
        head_lr_factor=1,
        lr_steps=(15 / 30, 25 / 30),
        crop_fraction=448 / 600,
    )
    # At the paper's weights, the two weaker heads pull the last stage below its frozen accuracy.
    light_tuning_changes: ClassVar = {
        "cross_layer_weight": 0,
        "last_c3s_weight": 0.05,
        "middle_c3s_weight": 0.025,
        "merged_c3s_weight": 0.05,
    }

    def __init__(self, config: RunConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.settings = CrossXSettings.model_validate(config.settings)
        self.branches = Branches(backbone, self.settings, len(config.labels))

    def set_head(self, weight: Tensor) -> None:
        # New gates leave each part about as the whole map is. The other two heads start silent.
        for branch, head in self.branches.heads.items():
            shares = weight.repeat(1, self.settings.parts) / self.settings.parts
            set_linear(cast(nn.Linear, head), shares if branch == "last" else weight.new_zeros(()))

    def losses(self, batch: Batch) -> Tensors:
        settings = self.settings
        branches: BranchOutputs = self.branches(self.backbone, batch.images)
        classification = self.cross_entropy(branches.prediction()["logits"], batch.labels)
        students = [logits for branch, logits in branches.logits.items() if branch != "last"]
        cross_layer = cross_layer_loss(branches.logits["last"], students)
        terms = {"classification": classification, "cross_layer": cross_layer}
        loss = classification + settings.cross_layer_weight * cross_layer
        gammas = {
            "last": settings.last_c3s_weight,
            "middle": settings.middle_c3s_weight,
            "merged": settings.merged_c3s_weight,
        }
        for branch, parts in branches.parts.items():
            terms[f"{branch}_c3s"] = c3s = c3s_loss(parts)
            loss = loss + gammas[branch] * c3s
        return {"loss": loss} | terms

    def forward(self, images: Tensor) -> Tensors:
        branches: BranchOutputs = self.branches(self.backbone, images)
        own = {f"{branch}_logits": logits for branch, logits in branches.logits.items()}
        return branches.prediction() | own

    def deploy(self) -> nn.Module:
        return FoldedCrossX(self.backbone, self.branches)


def c3s_loss(parts: Tensor) -> Tensor:
    """Low when each part of [B,P,D] points one way in all images, and away from the others."""
    centres = F.normalize(parts.float(), dim=2, eps=1e-6).mean(0)
    # [P,P]: the mean cosine over all pairs of images. Autocast would round a matrix product.
    cosines = (centres[:, None] * centres).sum(2)
    return (1 - cosines.diagonal()).sum() + cosines.triu(1).sum()


def cross_layer_loss(teacher: Tensor, students: list[Tensor]) -> Tensor:
    """The sum of KL(teacher || student), from logits. The teacher learns from it too."""
    target = teacher.float().log_softmax(1)
    divergences = [
        F.kl_div(student.float().log_softmax(1), target, reduction="batchmean", log_target=True)
        for student in students
    ]
    return torch.stack(divergences).sum()


def _mean(map_: Tensor) -> Tensor:
    return map_.mean((2, 3)).float()


def _max(map_: Tensor) -> Tensor:
    return map_.amax((2, 3)).float()


def _standardised(map_: Tensor) -> Tensor:
    """Each cell over its channels.

    Midway through a ConvNeXt or ViT no norm has bounded the values. Some are in the hundreds, and
    would saturate the gates and swamp the sum of the logits.
    """
    return F.layer_norm(map_.permute(0, 2, 3, 1), map_.shape[1:2]).permute(0, 3, 1, 2)


def _tap_windows(side: int, enlarged_side: int) -> Tensor:
    """[side x side, 9]: each cell's share in the mean that a tap sees of the enlarged map."""
    along_axis = torch.full((enlarged_side, 3), 1 / enlarged_side)
    # An outer tap reads the zero padding once, and never reaches the far edge.
    along_axis[-1, 0] = along_axis[0, 2] = 0
    copies = F.interpolate(torch.eye(side)[None], size=enlarged_side, mode="nearest")[0]
    shares = copies @ along_axis
    return torch.kron(shares, shares)


def _window_means(map_: Tensor, windows: Tensor) -> Tensor:
    """[B,9,C]"""
    return (map_.flatten(2) @ windows.to(map_.dtype)).float().transpose(1, 2)
