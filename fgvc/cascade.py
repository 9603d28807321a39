"""The cascade: a cheap first stage answers the photos that it is sure of, and sends on the rest."""

from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fgvc.answers import Row, StageName
from fgvc.colour import Pixels
from fgvc.images import ImageSource, Picture, decode
from fgvc.manifest import MAIN_GRAPH, SMALL_GRAPH, Manifest


class Stage(NamedTuple):
    name: StageName
    graph: str
    threshold: float | None = None

    def accepts(self, row: Row) -> bool:
        return self.threshold is None or bool(is_sure(row["logits"], self.threshold))


class Prepared(NamedTuple):
    picture: Picture
    inputs: dict[str, Pixels]  # by graph


class Route:
    """The graphs that a photo meets in turn, until one accepts it. The last accepts all."""

    def __init__(self, manifest: Manifest, threshold: float | None) -> None:
        self._manifest = manifest
        first = [] if threshold is None else [Stage("small", SMALL_GRAPH, threshold)]
        self.stages = [*first, Stage("full", MAIN_GRAPH)]

    def prepare(self, source: ImageSource) -> Prepared:
        picture, graphs = decode(source, self._manifest.preprocessing.frame), self._manifest.graphs
        inputs = {graph: shrink(picture.pixels, graphs[graph].size) for _, graph, _ in self.stages}
        return Prepared(picture, inputs)


def shrink(pixels: Pixels, size: int) -> Pixels:
    """The first stage's input, made from the full model's as it was in training."""
    if len(pixels) == size:
        return pixels
    return cast(Pixels, cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA))


def margins(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """[...,C] -> [...]: the lead of the top class over the next."""
    top_two = np.partition(logits, -2)[..., -2:]
    return top_two[..., 1] - top_two[..., 0]


def is_sure(logits: NDArray[np.float32], threshold: float) -> NDArray[np.bool_]:
    """Whether the first stage's answer stands. One that overflowed does not."""
    with np.errstate(invalid="ignore"):
        return (margins(logits) > threshold) & np.isfinite(logits).all(-1)
