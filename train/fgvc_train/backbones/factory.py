"""Creating a backbone from a timm model's name and its initial weights."""

from difflib import get_close_matches
from pathlib import Path

import timm
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from fgvc_train.backbones.base import Backbone
from fgvc_train.backbones.convolutional import ConvolutionalBackbone
from fgvc_train.backbones.transformer import TransformerBackbone
from fgvc_train.errors import SettingsError

PRETRAINED = "pretrained"
RANDOM = "none"


def create_backbone(name: str, size: int, weights: str = RANDOM) -> Backbone:
    """`weights` is `PRETRAINED` (from the Hugging Face Hub), `RANDOM`, or a file of timm's."""
    if not timm.is_model(name):
        near = get_close_matches(name, timm.list_models(), n=3) or ["resnet50.tv_in1k"]
        raise SettingsError(f"timm has no backbone '{name}'. Did you mean {' or '.join(near)}?")
    network = _create_network(name, weights).eval()
    if isinstance(network, VisionTransformer):
        return TransformerBackbone(network, size)
    try:
        return ConvolutionalBackbone(network, size)
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise SettingsError(
            f"'{name}' cannot be a backbone at {size} px: {error}. Use a convolutional network, "
            "such as a ResNet, ConvNeXt or EfficientNet, or a plain ViT."
        ) from error


def weights_file(weights: str) -> Path:
    if not Path(weights).is_file():
        raise SettingsError(
            f"The weights file {weights} does not exist. --weights takes pretrained, none, or the "
            "path of a file."
        )
    return Path(weights)


def _create_network(name: str, weights: str) -> nn.Module:
    file = None if weights in (PRETRAINED, RANDOM) else weights_file(weights)
    # Some ViTs' own weights are NumPy archives, and timm would read any file as one.
    overlay = {"file": str(file), "custom_load": file.suffix == ".npz"} if file else None
    try:
        return timm.create_model(
            name,
            pretrained=weights != RANDOM,
            pretrained_cfg_overlay=overlay,
            num_classes=0,
        )
    except Exception as error:  # The hub's client and the unpickler raise many unrelated types.
        raise SettingsError(
            f"The backbone '{name}' cannot be loaded with the weights '{weights}': {error}\n"
            "Check the name and the connection to huggingface.co, or pass --weights FILE with "
            "timm's weights for this backbone."
        ) from error
