"""The plain classifier, and the heat map that every deployed graph gives."""

import torch
from torch import Tensor, nn

from fgvc_train.backbone import Backbone
from fgvc_train.methods.base import Tensors


class PlainClassifier(nn.Module):
    """Backbone, pooling and one linear layer."""

    def __init__(self, backbone: Backbone, head: nn.Linear) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensors:
        features = self.backbone(images)
        embedding = self.backbone.pool(features)
        logits = self.head(embedding)
        heatmap = activation_map(features.map, self.head.weight, logits.argmax(1))
        return {"logits": logits, "embedding": embedding, "heatmap": heatmap}


def activation_map(map_: Tensor, weight: Tensor, classes: Tensor) -> Tensor:
    """[B,h,w]: what each cell of `map_` [B,D,h,w] adds to a class, by `weight` [C,D]."""
    rows = torch.index_select(weight, 0, classes).unsqueeze(1)
    return torch.unflatten((rows @ map_.flatten(2)).squeeze(1), 1, map_.shape[2:])
