"""Classify photos with a bundle that `fgvc-export` wrote.

>>> fgvc.load("models/dcl").classify("bird.jpg").label
'Least Flycatcher'
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fgvc.errors import (
    BundleError,
    FgvcError,
    ImageError,
    RuntimeUnavailableError,
    VerificationError,
)

# ONNX Runtime and Ray read these on starting. Every stage imports this package before them.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from fgvc.answers import Answer
    from fgvc.classifier import Classifier, load

__all__ = [
    "Answer",
    "BundleError",
    "Classifier",
    "FgvcError",
    "ImageError",
    "RuntimeUnavailableError",
    "VerificationError",
    "load",
]


def __getattr__(name: str) -> Any:
    # Deferred, so that a command's `--help` does not wait for NumPy and the decoders.
    if name in __all__:
        return getattr(import_module("fgvc.classifier"), name)
    raise AttributeError(f"module 'fgvc' has no attribute {name!r}")
