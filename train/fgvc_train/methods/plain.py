"""The plain classifier, and the heat map that every deployed graph gives."""

import torch
from torch import Tensor, nn

from fgvc_train.backbones import Backbone, Features
from fgvc_train.methods.base import Tensors


class PlainClassifier(nn.Module):
    """Backbone, pooling and one linear layer."""

    def __init__(self, backbone: Backbone, head: nn.Linear) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensors:
        return self.outputs(self.backbone(images))

    def outputs(self, features: Features) -> Tensors:
        embedding = self.backbone.pool(features)
        logits = self.head(embedding)
        heatmap = heat_map(features, self.head.weight, logits.argmax(1))
        return {"logits": logits, "embedding": embedding, "heatmap": heatmap}


def activation_map(map_: Tensor, weight: Tensor, classes: Tensor) -> Tensor:
    """[B,h,w]: what each cell of `map_` [B,D,h,w] adds to a class, by `weight` [C,D]."""
    rows = torch.index_select(weight, 0, classes).unsqueeze(1)
    return torch.unflatten((rows @ map_.flatten(2)).squeeze(1), 1, map_.shape[2:])


def heat_map(features: Features, weight: Tensor, classes: Tensor) -> Tensor:
    """The activation map as it ships, in FP32.

    A ViT's head reads the class token and not the cells, whose own scores are nearly as high on
    the background. So they are weighted by the attention that the token paid them.
    """
    cells = activation_map(features.map, weight.to(features.map.dtype), classes).float()
    if features.attention is None:
        return cells
    return (cells - cells.amin((1, 2), keepdim=True)) * features.attention.sqrt()
