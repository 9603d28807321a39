"""Deep LAC's phases and losses."""

import logging
from collections.abc import Sequence
from enum import IntEnum
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from fgvc_train.backbones import Backbone
from fgvc_train.config import RunConfig
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.feed import Batch, Feed
from fgvc_train.methods.base import Method, Phase, Tensors, set_linear
from fgvc_train.methods.branches import copy_weights, half_size_backbone
from fgvc_train.methods.deeplac.geometry import Poses, into_view, upright
from fgvc_train.methods.deeplac.localiser import Localiser, localisation_loss
from fgvc_train.methods.deeplac.network import DeployedLac, PartBackbones, align, region_outputs
from fgvc_train.methods.deeplac.search import PoseSearch
from fgvc_train.methods.deeplac.settings import DeepLacSettings
from fgvc_train.methods.deeplac.table import Table
from fgvc_train.methods.deeplac.targets import ACTIVATION_PARTS, activation_boxes, marked_boxes
from fgvc_train.methods.deeplac.templates import fit_templates
from fgvc_train.methods.deeplac.valve import alignment_energy, valve
from fgvc_train.methods.fusion import FusionHead

logger = logging.getLogger(__name__)


class Scorer(IntEnum):
    """What gives `logits`. During training, it is the best that has learnt anything so far."""

    WHOLE_HEAD = 0
    MEAN_OF_HEADS = 1
    FUSION = 2


class DeepLac(Method):
    Settings = DeepLacSettings
    zooms = "posed"
    choices: ClassVar = {"poses": "pose_margin"}
    paper_recipe = Recipe(epochs=80, lr=0.001, weight_decay=5e-4)
    auto_changes: ClassVar = {
        # The localiser goes on learning beside the parts, so its own phase can be the short one.
        "whole_share": 40,
        "localiser_share": 20,
        "parts_share": 40,
        # On CUB photos, the best of the 189 poses leads the box itself by about this much half of
        # the time. With far less, four crops in five are turned, and all angles about as often.
        "stay_bonus": 0.15,
    }
    training_only: ClassVar = {"heads": "branch heads", "targets": "training photos' boxes"}
    scorer: Tensor

    def __init__(self, config: RunConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.settings = DeepLacSettings.model_validate(config.settings)
        self.marked_parts = config.parts if self.settings.parts == "auto" else ()
        parts, classes = len(self.regions), len(config.labels)

        self.localiser = Localiser(half_size_backbone(config), parts)
        self.search = (
            PoseSearch(self.settings, config.size, parts, self.normalise)
            if self.settings.align
            else None
        )
        self.readers = PartBackbones(
            [half_size_backbone(config) for _ in range(parts)], config.size // 2
        )
        self.fusion = FusionHead(backbone.width, 1 + parts, classes)
        # The whole image's, then each part's.
        self.heads = nn.ModuleList(nn.Linear(backbone.width, classes) for _ in range(1 + parts))
        # [N,P,4], in each training photo's pixels.
        self.targets = Table(torch.empty(0, parts, 4))
        self.register_buffer("scorer", torch.tensor(Scorer.FUSION.value))

    @property
    def regions(self) -> tuple[str, ...]:
        return self.marked_parts or ACTIVATION_PARTS

    def set_head(self, weight: Tensor) -> None:
        set_linear(cast(nn.Linear, self.heads[0]), weight)

    def phases(self) -> list[Phase]:
        settings = self.settings
        return [
            Phase(
                "whole",
                settings.whole_share,
                [self.backbone, self.heads[0]],
                self.whole_losses,
                prepare=self._prepare_whole,
            ),
            Phase(
                "localiser",
                settings.localiser_share,
                [self.localiser],
                self.localiser_losses,
                prepare=self._prepare_localiser,
            ),
            Phase(
                "parts",
                settings.parts_share,
                [self.localiser, self.readers, self.heads[1:]],
                self.part_losses,
                prepare=self._prepare_parts,
            ),
        ]

    def whole_losses(self, batch: Batch) -> Tensors:
        logits = self.heads[0](self.pooled(batch.images))
        return {"loss": self.cross_entropy(logits, batch.labels)}

    def localiser_losses(self, batch: Batch) -> Tensors:
        localisation = self._localisation(self.localiser(batch.images), batch)
        return {"loss": localisation, "localisation": localisation}

    def part_losses(self, batch: Batch) -> Tensors:
        """J: the parts' E_c, and E_l."""
        boxes = self.localiser(batch.images)
        vectors = self.readers(self._crops_through_valve(batch.images, boxes))
        pairs = zip(self.heads[1:], vectors, strict=True)
        terms = [self.cross_entropy(head(vector), batch.labels) for head, vector in pairs]
        classification, localisation = torch.stack(terms).sum(), self._localisation(boxes, batch)
        return {
            "loss": classification + self.settings.localisation_weight * localisation,
            "classification": classification,
            "localisation": localisation,
        }

    def finish(self, feed: Feed) -> None:
        def vectors(images: Tensor) -> list[Tensor]:
            poses, _ = align(self.search, images, self.localiser(images))
            return [self.pooled(images), *self._part_vectors(images, poses)]

        self.fusion.fit(feed, vectors, cast(list[nn.Linear], list(self.heads)))
        self.scorer.fill_(Scorer.FUSION)

    def forward(self, images: Tensor) -> Tensors:
        whole = self.pooled(images)
        if self.scorer == Scorer.WHOLE_HEAD:
            logits = self.heads[0](whole)
            return {"logits": logits, "embedding": whole, "whole_logits": logits}

        boxes = self.localiser(images)
        poses, margin = align(self.search, images, boxes)
        vectors = unaligned = [whole, *self._part_vectors(images, poses)]
        if self.search is not None:
            unaligned = [whole, *self._part_vectors(images, upright(boxes))]
        branches = zip(self._branch_names(), self._branch_logits(vectors), strict=True)
        return {
            "logits": self._combined(vectors),
            "embedding": self.fusion.embed(vectors),
            **region_outputs(boxes, poses, margin),
            **{f"{name}_logits": logits for name, logits in branches},
            "unaligned_logits": self._combined(unaligned),
        }

    def forward_at(self, images: Tensor, given: Tensors) -> Tensors:
        boxes, poses = self.localiser(images), Poses(*given["poses"].split([2, 1, 1], dim=-1))
        vectors = [self.pooled(images), *self._part_vectors(images, poses)]
        return {
            "logits": self._combined(vectors),
            "embedding": self.fusion.embed(vectors),
            **region_outputs(boxes, *align(self.search, images, boxes)),
        }

    def deploy(self) -> nn.Module:
        return DeployedLac(self.backbone, self.localiser, self.search, self.readers, self.fusion)

    def _prepare_whole(self, _: Feed) -> None:
        source = "the data set's boxes" if self.marked_parts else "activation maps"
        logger.info("Learning the regions %s from %s.", ", ".join(self.regions), source)
        self.scorer.fill_(Scorer.WHOLE_HEAD)

    def _prepare_localiser(self, feed: Feed) -> None:
        if self.marked_parts:
            boxes = marked_boxes(feed.photos.split("train"), self.marked_parts)
        else:
            head = cast(nn.Linear, self.heads[0])
            boxes = activation_boxes(feed.plain("train"), self.backbone, head)
        self.targets.rows = boxes.to(feed.device.place)
        copy_weights(self.backbone, self.localiser.backbone)

    def _prepare_parts(self, feed: Feed) -> None:
        if self.search is not None:
            boxes, clusters = self.targets.rows, self.settings.clusters
            fit_templates(self.search, feed.plain("train"), boxes, clusters, self.config.seed)
        for backbone, head in zip(self.readers.backbones, self.heads[1:], strict=True):
            copy_weights(self.backbone, backbone)
            head.load_state_dict(self.heads[0].state_dict())
        self.scorer.fill_(Scorer.MEAN_OF_HEADS)

    def _localisation(self, boxes: Tensor, batch: Batch) -> Tensor:
        targets = into_view(self.targets.rows[batch.indices], batch.transforms)
        return localisation_loss(boxes, targets)

    def _crops_through_valve(self, images: Tensor, boxes: Tensor) -> list[Tensor]:
        if self.search is None:
            # The valve passes no gradient where a pose sits on its box.
            return self.readers.crops(images, upright(boxes.detach()))
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            poses, information, _ = self.search(images, boxes)
            crops = self.readers.crops(images, poses)
        energy = alignment_energy(boxes, poses.centre, information, self.settings.closeness_weight)
        return [valve(*pair) for pair in zip(crops, energy.unbind(1), strict=True)]

    def _part_vectors(self, images: Tensor, poses: Poses) -> list[Tensor]:
        vectors: list[Tensor] = self.readers(self.readers.crops(images, poses))
        return vectors

    def _branch_names(self) -> list[str]:
        """A user's part may have a name that we use ourselves."""
        taken = ("whole", "unaligned")
        return ["whole", *(f"{name}_part" if name in taken else name for name in self.regions)]

    def _branch_logits(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        return [head(vector) for head, vector in zip(self.heads, vectors, strict=True)]

    def _combined(self, vectors: Sequence[Tensor]) -> Tensor:
        if self.scorer == Scorer.MEAN_OF_HEADS:
            return torch.stack(self._branch_logits(vectors)).mean(0)
        logits: Tensor = self.fusion(self.fusion.embed(vectors))
        return logits
