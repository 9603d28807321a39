"""The cascade: a cheap first stage answers the photos that it is sure of, and sends on the rest."""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fgvc.colour import Pixels


def shrink(pixels: Pixels, size: int) -> Pixels:
    """The first stage's input, made from the full model's as it was in training."""
    return cast(Pixels, cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA))


def margins(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """[...,C] -> [...]: the lead of the top class over the next."""
    top_two = np.partition(logits, -2)[..., -2:]
    return top_two[..., 1] - top_two[..., 0]


def is_sure(logits: NDArray[np.float32], threshold: float) -> NDArray[np.bool_]:
    """Whether the first stage's answer stands. One that overflowed does not."""
    with np.errstate(invalid="ignore"):
        return (margins(logits) > threshold) & np.isfinite(logits).all(-1)
