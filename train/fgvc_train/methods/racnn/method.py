"""RA-CNN's settings, phases and losses."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc._support.files import Record
from fgvc_train.backbones import Backbone
from fgvc_train.config import RunConfig
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.feed import Batch, Feed
from fgvc_train.methods.base import Method, Phase, Tensors, set_linear
from fgvc_train.methods.branches import copy_weights, half_size_backbone
from fgvc_train.methods.fusion import FusionHead
from fgvc_train.methods.plain import activation_map
from fgvc_train.methods.racnn.network import (
    Scales,
    ZoomingClassifier,
    ZoomStage,
    run_scales,
    squares_of,
)
from fgvc_train.methods.racnn.proposal import MIN_HALF_SIDE, ProposalNet
from fgvc_train.methods.racnn.zoom import Gradient, Zoom

_SCALES = 3
# Of the parent's side. A smaller error in a square is squared, a larger one is not.
_SMOOTH_BELOW = 0.05


class RaCnnSettings(Record):
    # The phases' lengths relative to one another. The defaults are epochs of the paper recipe.
    scale1_share: float = Field(default=30, gt=0)
    proposal_share: float = Field(default=5, gt=0)
    classification_share: float = Field(default=30, gt=0)
    ranking_share: float = Field(default=10, gt=0)
    # How often the last two take turns.
    rounds: int = Field(default=10, ge=1)
    # Adam's rates for the proposal nets: in their pre-training, and on the ranking loss.
    proposal_lr: float = Field(default=1e-4, gt=0)
    ranking_lr: float = Field(default=1e-5, gt=0)
    # By how much each scale should raise the true class's probability.
    margin: float = Field(default=0.05, ge=0, lt=1)
    # Of the parent's side. At 1/2 a square may grow until it no longer zooms.
    max_half_side: float = Field(default=1 / 3, gt=MIN_HALF_SIDE, le=1 / 2)
    gradient: Gradient = "sampler"


class RaCnn(Method):
    Settings = RaCnnSettings
    zooms = "nested"
    paper_recipe = Recipe(epochs=75, lr=0.001, weight_decay=5e-4)
    # A short run has few steps to spare for phases in which no classifier learns.
    auto_changes: ClassVar = {
        "scale1_share": 3,
        "proposal_share": 1,
        "classification_share": 7,
        "ranking_share": 1,
        "rounds": 3,
        "proposal_lr": 3e-4,
    }
    training_only: ClassVar = {"heads": "per-scale heads"}

    # Training fits the fusion head last. Until then, this many scales' own heads give `logits`.
    voting_scales: Tensor

    def __init__(self, config: RunConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.settings = RaCnnSettings.model_validate(config.settings)
        # In INT8 it moves the squares, and twice as many answers change as in a plain classifier.
        backbone.quantisable = False
        self.scale2 = self._stage_after(backbone)
        self.scale3 = self._stage_after(self.scale2.backbone)
        classes = len(config.labels)
        self.heads = nn.ModuleList(nn.Linear(backbone.width, classes) for _ in range(_SCALES))
        self.fusion = FusionHead(backbone.width, _SCALES, classes)
        self.register_buffer("voting_scales", torch.tensor(0))

    def _stage_after(self, parent: Backbone) -> ZoomStage:
        return ZoomStage(
            ProposalNet(parent.last_shape, self.settings.max_half_side),
            Zoom(self.config.size // 2, self.settings.gradient),
            half_size_backbone(self.config),
        )

    @property
    def zoom_stages(self) -> list[ZoomStage]:
        return [self.scale2, self.scale3]

    @property
    def linear_heads(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self.heads))

    @property
    def regions(self) -> tuple[str, ...]:
        return "scale2", "scale3"

    def set_head(self, weight: Tensor) -> None:
        set_linear(self.linear_heads[0], weight)

    def phases(self) -> list[Phase]:
        settings = self.settings
        proposals = [stage.proposal for stage in self.zoom_stages]
        scale1 = Phase(
            "scale 1",
            settings.scale1_share,
            [self.backbone, self.heads[0]],
            self.scale1_losses,
            prepare=lambda _: self._let_vote(1),
        )
        pretraining = Phase(
            "proposals",
            settings.proposal_share,
            proposals,
            self.proposal_losses,
            adam_lr=settings.proposal_lr,
            prepare=lambda _: self._copy_scale1(),
        )
        classification = Phase(
            "classification",
            settings.classification_share / settings.rounds,
            [self.backbone, *(stage.backbone for stage in self.zoom_stages), self.heads],
            self.classification_losses,
            prepare=lambda _: self._let_vote(_SCALES),
        )
        ranking = Phase(
            "ranking",
            settings.ranking_share / settings.rounds,
            proposals,
            self.ranking_losses,
            adam_lr=settings.ranking_lr,
        )
        return [scale1, pretraining, *[classification, ranking] * settings.rounds]

    def _let_vote(self, scales: int) -> None:
        self.voting_scales.fill_(scales)

    def _copy_scale1(self) -> None:
        for stage, head in zip(self.zoom_stages, self.linear_heads[1:], strict=True):
            copy_weights(self.backbone, stage.backbone)
            head.load_state_dict(self.heads[0].state_dict())

    def scale1_losses(self, batch: Batch) -> Tensors:
        logits = self.heads[0](self.pooled(batch.images))
        return {"loss": self.cross_entropy(logits, batch.labels)}

    def proposal_losses(self, batch: Batch) -> Tensors:
        """Each net imitates the true class's activation map. Scale 3's backbone is not needed."""
        with torch.no_grad():
            whole_map = self.backbone(batch.images).map
        first = self.scale2.proposal(whole_map)
        with torch.no_grad():
            zoomed_map = self.scale2.backbone(self.scale2.zoom(batch.images, first.detach())).map
        squares = [first, self.scale3.proposal(zoomed_map)]
        targets = [
            stage.proposal.target(activation_map(map_, head.weight.detach(), batch.labels))
            for stage, map_, head in zip(
                self.zoom_stages, [whole_map, zoomed_map], self.linear_heads[:2], strict=True
            )
        ]
        loss = F.smooth_l1_loss(torch.cat(squares), torch.cat(targets), beta=_SMOOTH_BELOW)
        return {"loss": loss, "proposal": loss} | _statistics(squares)

    def classification_losses(self, batch: Batch) -> Tensors:
        scales = self._look(batch.images)
        terms = [self.cross_entropy(logits, batch.labels) for logits in self._logits(scales)]
        loss = torch.stack(terms).sum()
        return {"loss": loss, "classification": loss} | _statistics(scales.squares)

    def ranking_losses(self, batch: Batch) -> Tensors:
        scales = self._look(batch.images)
        probabilities = torch.stack(self._logits(scales), dim=1).float().softmax(2)  # [B,3,C]
        of_true_class = probabilities.take_along_dim(batch.labels[:, None, None], dim=2)
        loss = ranking_loss(of_true_class.squeeze(2), self.settings.margin)
        return {"loss": loss, "ranking": loss} | _statistics(scales.squares)

    def finish(self, feed: Feed) -> None:
        self.fusion.fit(feed, lambda images: self._look(images).vectors, self.linear_heads)
        self._let_vote(0)

    def forward(self, images: Tensor) -> Tensors:
        return self._outputs(self._look(images))

    def forward_at(self, images: Tensor, given: Tensors) -> Tensors:
        return self._outputs(
            run_scales(images, self.backbone, self.zoom_stages, squares_of(given["boxes"]))
        )

    def _outputs(self, scales: Scales) -> Tensors:
        own, embedding = self._logits(scales), self.fusion.embed(scales.vectors)
        votes = own[: int(self.voting_scales)]
        logits = torch.stack(votes).mean(0) if votes else self.fusion(embedding)
        outputs = {"logits": logits, "embedding": embedding, "boxes": scales.boxes()}
        return outputs | {f"scale{scale}_logits": values for scale, values in enumerate(own, 1)}

    def deploy(self) -> nn.Module:
        return ZoomingClassifier(self.backbone, self.scale2, self.scale3, self.fusion)

    def _look(self, images: Tensor) -> Scales:
        return run_scales(images, self.backbone, self.zoom_stages)

    def _logits(self, scales: Scales) -> list[Tensor]:
        return [head(vector) for head, vector in zip(self.heads, scales.vectors, strict=True)]


def ranking_loss(probabilities: Tensor, margin: float) -> Tensor:
    """Of the true class at each scale, [B,3]. Making the coarser scale worse earns nothing."""
    return F.relu(probabilities[:, :-1].detach() - probabilities[:, 1:] + margin).sum(1).mean()


def _statistics(squares: Sequence[Tensor]) -> Tensors:
    """They show the two known failures: squares that stop zooming, or that ignore the photo."""
    statistics = {}
    for scale, batch in enumerate(squares, 2):
        statistics[f"scale{scale}_half_side"] = batch[:, 2].mean()
        statistics[f"scale{scale}_spread"] = batch[:, :2].std(0, correction=0).mean()
    return statistics
