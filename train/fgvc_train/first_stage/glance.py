"""The first stage of a model that zooms. It sees the whole photo, and also finds the subject."""

from collections import defaultdict
from math import ceil

import torch
from torch import Tensor, nn

from fgvc_train.backbones import Backbone, Features
from fgvc_train.data import PhotoSet
from fgvc_train.data.feed import Batch, Feed
from fgvc_train.engine.distributed import ProcessGroup
from fgvc_train.first_stage.student import FirstStage
from fgvc_train.first_stage.subject_head import Examples, SubjectHead, fit_subject_head
from fgvc_train.methods.base import Method, Tensors
from fgvc_train.methods.plain import PlainClassifier

# Below this side, a glance answers too few photos to pay for itself.
_USEFUL_SIDE = 112
# Of each photo's logits, only the highest are kept, so that many classes need little memory.
_MOST_TARGETS, _RULED_OUT = 64, -1e4
_SAMPLE, _SAMPLED_CLASSES = 384, 48


def glance_backbone(backbone: Backbone) -> Backbone:
    return backbone.resized(max(backbone.size // 2, min(_USEFUL_SIDE, 2 * backbone.size // 3)))


def sample_of(photos: PhotoSet) -> list[int]:
    """Indices of some training photos, with several of each class that is among them."""
    members = defaultdict(list)
    for index, photo in enumerate(photos.split("train")):
        members[photo.label].append(index)
    classes = list(members.values())[:: ceil(len(members) / _SAMPLED_CLASSES)]
    each = _SAMPLE // len(classes)
    return sorted(index for own in classes for index in own[:: ceil(len(own) / each)])


class Glance(FirstStage):
    """It learns to say from the whole photo what its teacher says from the zoom."""

    def __init__(self, teacher: Method) -> None:
        super().__init__(teacher, glance_backbone(teacher.backbone))
        self.subject = SubjectHead(self.backbone.last_shape.channels)
        self.glance_size = self.backbone.size
        self._targets: list[Tensor] = []

    @torch.no_grad()
    def note_targets(self, zooms: Feed, group: ProcessGroup) -> None:
        """Once for each photo, which halves the time of training."""
        own = []
        for batch in zooms.plain("train", group.shard(range(len(zooms.labels("train"))))):
            with zooms.device.autocast():
                outputs = self.teacher(batch.images)
            top = outputs["logits"].topk(min(_MOST_TARGETS, len(self.config.labels)))
            own.append([part.cpu() for part in (batch.indices, outputs["embedding"], *top)])
        seen = [batch for share in group.gather(own) for batch in share]
        indices, *targets = (torch.cat(parts) for parts in zip(*seen, strict=True))
        self._targets = [values[indices.argsort()] for values in targets]

    def losses(self, batch: Batch) -> Tensors:
        rows, device = batch.indices.cpu(), batch.images.device
        embedding, top, classes = (values[rows].to(device) for values in self._targets)
        logits = top.new_full((len(rows), len(self.config.labels)), _RULED_OUT)
        taught = {"logits": logits.scatter(1, classes, top), "embedding": embedding}
        return self.distillation_losses(batch.images, taught)

    def forward(self, images: Tensor) -> Tensors:
        features = self.backbone(images)
        embedding = self.backbone.pool(features)
        return {"logits": self.head(embedding), "embedding": embedding, **self.subject(features)}

    def finish(self, feed: Feed) -> None:
        batches = feed.plain("train", sample_of(feed.photos))
        examples = (Examples(batch.images, self.head.weight[batch.labels]) for batch in batches)
        with feed.device.autocast():
            fit_subject_head(self.subject, self.backbone, examples)

    def deploy(self) -> nn.Module:
        return _DeployedGlance(self.backbone, self.head, self.subject)


class _DeployedGlance(PlainClassifier):
    def __init__(self, backbone: Backbone, head: nn.Linear, subject: SubjectHead) -> None:
        super().__init__(backbone, head)
        self.subject = subject

    def outputs(self, features: Features) -> Tensors:
        return {**super().outputs(features), **self.subject(features)}
