"""timm's convolutional networks and ViTs behind one interface."""

from fgvc_train.backbones.base import (
    EARLY,
    LAST,
    MIDDLE,
    Backbone,
    Features,
    MapShape,
    Normalise,
    StageEnd,
)
from fgvc_train.backbones.factory import PRETRAINED, RANDOM, create_backbone, weights_file
from fgvc_train.backbones.transformer import TransformerBackbone

__all__ = [
    "EARLY",
    "LAST",
    "MIDDLE",
    "PRETRAINED",
    "RANDOM",
    "Backbone",
    "Features",
    "MapShape",
    "Normalise",
    "StageEnd",
    "TransformerBackbone",
    "create_backbone",
    "weights_file",
]
