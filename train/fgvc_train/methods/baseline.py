"""The plain fine-tuned backbone with DCL's bias-free head: the yardstick for the methods."""

from torch import Tensor, nn

from fgvc_train.backbones import Backbone
from fgvc_train.config import RunConfig
from fgvc_train.config.recipe import Recipe
from fgvc_train.data.feed import Batch
from fgvc_train.methods.base import Method, Tensors, set_linear
from fgvc_train.methods.plain import PlainClassifier


class Baseline(Method):
    # DCL's schedule, so that the two differ by the method alone.
    paper_recipe = Recipe(epochs=180, lr=0.0008, lr_steps=(1 / 3, 2 / 3), rotation=15)

    def __init__(self, config: RunConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.head = nn.Linear(backbone.width, len(config.labels), bias=False)

    def set_head(self, weight: Tensor) -> None:
        set_linear(self.head, weight)

    def losses(self, batch: Batch) -> Tensors:
        return {"loss": self.cross_entropy(self(batch.images)["logits"], batch.labels)}

    def forward(self, images: Tensor) -> Tensors:
        embedding = self.pooled(images)
        return {"logits": self.head(embedding), "embedding": embedding}

    def deploy(self) -> nn.Module:
        return PlainClassifier(self.backbone, self.head)
