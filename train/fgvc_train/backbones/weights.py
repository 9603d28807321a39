"""A timm network with its starting weights."""

from pathlib import Path

import timm
from torch import nn

from fgvc_train.errors import SettingsError

PRETRAINED = "pretrained"
RANDOM = "none"


def weights_file(weights: str) -> Path:
    if not Path(weights).is_file():
        raise SettingsError(f"The weights {weights} do not exist. Name a file, or none.")
    return Path(weights)


def create_network(name: str, weights: str) -> nn.Module:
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
