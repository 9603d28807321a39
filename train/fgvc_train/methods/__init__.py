"""The registry of methods. Nothing outside this folder branches on a method's name."""

import re
from importlib import import_module
from typing import TYPE_CHECKING

from fgvc_train.errors import SettingsError

if TYPE_CHECKING:
    from fgvc_train.methods.base import Method

# What `--recipe paper` trains, and what can be imported.
PAPER_BACKBONE, PAPER_SIZE = "resnet50.tv_in1k", 448

# The module `fgvc_train.methods.<name>` -> its class. Imported on use, since each needs torch.
METHODS = {
    "baseline": "Baseline",
    "dcl": "Dcl",
    "crossx": "CrossX",
    "pci": "Pci",
    "racnn": "RaCnn",
    "deeplac": "DeepLac",
}


def method_name(spelling: str) -> str:
    """`Cross-X`, `RA-CNN` and `deep_lac` as the registry spells them."""
    name = re.sub(r"[-_ ]", "", spelling.lower())
    if name not in METHODS:
        raise SettingsError(f"There is no method '{spelling}'. Use {', '.join(METHODS)}.")
    return name


def method_class(spelling: str) -> "type[Method]":
    name = method_name(spelling)
    method: type[Method] = getattr(import_module(f"{__name__}.{name}"), METHODS[name])
    return method
