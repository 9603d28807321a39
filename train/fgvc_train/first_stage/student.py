"""A plain classifier on a smaller input, distilled from the finished model.

It needs only a method's logits and embedding, so it serves every method alike.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.backbones import Backbone
from fgvc_train.data.feed import Batch
from fgvc_train.engine.linear import spread_of
from fgvc_train.methods.base import Method, Tensors
from fgvc_train.methods.baseline import Baseline

_TEMPERATURE = 2
# The most of a second photo that is blended into each one.
_BLEND = 0.5


class FirstStage(Baseline):
    """It shrinks larger images itself, so that it and its teacher see the same view."""

    def __init__(self, teacher: Method, backbone: Backbone | None = None) -> None:
        size = teacher.config.size
        super().__init__(teacher.config, backbone or teacher.backbone.resized(size // 2))
        self._teacher = (teacher,)  # In a tuple, so that it is neither trained nor saved.
        blank = torch.zeros(1, 3, size, size, device=teacher.normalise.mean.device)
        self.to_teacher = nn.Linear(self.backbone.width, teacher(blank)["embedding"].shape[1])
        nn.init.eye_(self.to_teacher.weight)

    @property
    def teacher(self) -> Method:
        return self._teacher[0]

    def pooled(self, images: Tensor) -> Tensor:
        return super().pooled(F.adaptive_avg_pool2d(images, self.backbone.size))

    def losses(self, batch: Batch) -> Tensors:
        # The teacher is sure of all its training photos. Blends show where its class borders lie.
        images = batch.images
        share = _BLEND * torch.rand(len(images), 1, 1, 1, device=images.device)
        images = images.lerp(images.roll(1, 0), share)
        with torch.no_grad():
            taught = self.teacher(images)
        return self.distillation_losses(images, taught)

    def distillation_losses(self, images: Tensor, taught: Tensors) -> Tensors:
        own = self(images)
        student, target = (
            (x["logits"].float() / _TEMPERATURE).log_softmax(1) for x in (own, taught)
        )
        logits = _TEMPERATURE**2 * F.kl_div(student, target, reduction="batchmean", log_target=True)
        wanted = taught["embedding"].float()
        error = self.to_teacher(own["embedding"]).float() - wanted
        embedding = error.square().sum(1).mean() / spread_of(wanted).square()
        return {"loss": logits + embedding, "logits": logits, "embedding": embedding}
