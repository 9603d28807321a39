"""The cascade: a cheap first stage answers the photos that it is sure of, and sends on the rest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fgvc.answers import Answer, Reading, Row, StageName, answer, require_finite
from fgvc.bundle.calibration import Judge
from fgvc.bundle.manifest import MAIN_GRAPH, PAIR_GRAPH, SMALL_GRAPH, Manifest, Precision
from fgvc.images import Guard, Picture, decode
from fgvc.images.colour import Pixels
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Frame


class Stage(NamedTuple):
    name: StageName
    graph: str
    judge: Judge
    variant: Precision  # the main graph's, which is the one that users choose
    threshold: float | None = None

    def read(self, row: Row, picture: Picture) -> Reading | None:
        """None where the photo must go on. Only the last stage calls a photo unknown."""
        if self.threshold is None:
            require_finite(row["logits"])
        elif not is_sure(row["logits"], self.threshold):
            return None
        temperature, margin = self.judge.temperature, self.judge.margin(row)
        reading = Reading(self.name, row, picture, temperature, margin, self.variant)
        return None if self.threshold is not None and reading.unknown else reading


class Prepared(NamedTuple):
    picture: Picture
    inputs: dict[str, Pixels]  # by graph


class Route:
    """The graphs that a photo meets in turn, until one accepts it. The last accepts all."""

    def __init__(self, manifest: Manifest, judges: Mapping[str, Judge]) -> None:
        """`judges` has one for each graph that is open."""
        self.manifest = manifest
        self._pair_judge = judges.get(PAIR_GRAPH, Judge())
        variant, threshold = judges[MAIN_GRAPH].variant, manifest.cascade_threshold
        self.stages = self.full_only = [Stage("full", MAIN_GRAPH, judges[MAIN_GRAPH], variant)]
        if SMALL_GRAPH in judges:
            first = Stage("small", SMALL_GRAPH, judges[SMALL_GRAPH], variant, threshold)
            self.stages = [first, *self.full_only]

    def prepare(self, source: ImageSource, guard: Guard | None = None) -> Prepared:
        return self._inputs(decode(source, self.manifest.preprocessing.frame, guard))

    def pair_answers(
        self, name: str, alone: Sequence[Reading], pair: Row, top_k: int, explain: bool
    ) -> list[Answer]:
        """The paired graph gives the classes. Whether each is unknown, and its map, are its own."""
        answers = []
        for reading, output in zip(alone, ("logits", "partner_logits"), strict=True):
            require_finite(logits := pair[output])
            together = reading._replace(
                row={**reading.row, "logits": logits}, temperature=self._pair_judge.temperature
            )
            # The map is that of the class which the image has alone.
            same_class = bool(logits.argmax() == reading.row["logits"].argmax())
            answers.append(answer(name, self.manifest, together, top_k, explain and same_class))
        return answers

    def as_given(self, pixels: Pixels) -> Prepared:
        """For the main graph's own input, [S,S,3]."""
        size = len(pixels)
        return self._inputs(Picture(pixels, Frame.whole(size, size), size, size))

    def _inputs(self, picture: Picture) -> Prepared:
        graphs = {stage.graph: self.manifest.graphs[stage.graph] for stage in self.stages}
        return Prepared(picture, {n: shrink(picture.pixels, g.size) for n, g in graphs.items()})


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
