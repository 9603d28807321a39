"""A photo's route through a bundle's graphs, for Python, HTTP and export alike.

A cheap first stage answers the photos that it is sure of, and sends the rest on to the full model.
In a bundle that zooms, it also says which part of the photo the full model is given.

The route runs no graph itself. It says what to run next, so each caller batches in its own way:

    step = route.start(source)
    while not isinstance(step, StageResult):
        call = step(guard)
        step = call.then([run(call.graph, picture.pixels) for picture in call.pictures])
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from fgvc.answers import Answer, Row, StageName, StageResult, answer, require_finite
from fgvc.bundle.calibration import Calibrator
from fgvc.bundle.manifest import MAIN_GRAPH, PAIR_GRAPH, SMALL_GRAPH, Manifest
from fgvc.images import Guard, Picture, decode, resized
from fgvc.images.colour import Pixels
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Box, Frame
from fgvc.images.overview import MOST_INPUTS_HELD, Overview
from fgvc.subject import MOST_GLANCES, Search, Subject


class Call(NamedTuple):
    """Pictures for one graph, and what to make of its outputs for them."""

    graph: str
    pictures: Sequence[Picture]
    then: "Callable[[Sequence[Row]], StageResult | Step]"


# It decodes and resizes, so it belongs on a thread. It may be repeated if its guard stops it.
Step = Callable[[Guard | None], Call]


@dataclass(frozen=True)
class Route:
    manifest: Manifest
    calibrators: Mapping[str, Calibrator]  # one for each graph that is open
    # The first stage answers where its top logit leads the next by more. With None, it never does.
    threshold: float | None

    @property
    def full_only(self) -> "Route":
        return replace(self, threshold=None)

    @property
    def bytes_held(self) -> int:
        """The most pixels that a photo keeps in memory on its way, besides its upload."""
        graphs = self.manifest.graphs
        full, small = (graphs[g].size ** 2 if g in graphs else 0 for g in (MAIN_GRAPH, SMALL_GRAPH))
        if self.manifest.glances:
            return 3 * ((1 + MOST_INPUTS_HELD) * full + MOST_GLANCES * small)
        return 3 * (full + small)

    def start(self, source: ImageSource, box: Box | None = None) -> Step:
        """With `box`, that part of the upright photo is treated as the whole photo."""
        return partial(self._open, source, box)

    def as_given(self, pixels: Pixels) -> Call:
        """For the main graph's own input, [S,S,3]. It is framed already, so nothing zooms."""
        size = len(pixels)
        picture = Picture(pixels, Frame.whole(size, size), size, size)
        return self._full(picture) if self.manifest.glances else self._in_one_frame(picture)

    def pair_answers(
        self, name: str, alone: Sequence[StageResult], pair: Row, top_k: int, explain: bool
    ) -> list[Answer]:
        """The paired graph gives the classes. Whether each is unknown, and its map, are its own."""
        answers, temperature = [], self.calibrators[PAIR_GRAPH].temperature
        for result, output in zip(alone, ("logits", "partner_logits"), strict=True):
            require_finite(logits := pair[output])
            together = result._replace(
                row={**result.row, "logits": logits}, temperature=temperature
            )
            # The map is that of the class which the image has alone.
            same_class = bool(logits.argmax() == result.row["logits"].argmax())
            answers.append(answer(name, self.manifest, together, top_k, explain and same_class))
        return answers

    def _open(self, source: ImageSource, box: Box | None, guard: Guard | None) -> Call:
        preprocessing = self.manifest.preprocessing
        if not (box or self.manifest.glances):
            return self._in_one_frame(decode(source, preprocessing.frame, guard))
        photo = Overview.of(source, preprocessing.size, box, guard)
        if self.manifest.glances:
            return self._glance(photo, Search.of(photo.bounds), guard)
        return self._in_one_frame(self._framed(photo, None, guard))

    def _in_one_frame(self, picture: Picture) -> Call:
        """Without a zoom, both stages see the same part of the photo."""
        if self.threshold is None:
            return self._full(picture)
        size = self.manifest.graphs[SMALL_GRAPH].size
        small = picture._replace(pixels=shrink(picture.pixels, size))

        def then(rows: Sequence[Row]) -> StageResult | Step:
            first = self._result("small", rows[0], small)
            return first if self._stands(first) else lambda _: self._full(picture, first)

        return Call(SMALL_GRAPH, [small], then)

    def _glance(self, photo: Overview, search: Search, guard: Guard | None) -> Call:
        size = self.manifest.graphs[SMALL_GRAPH].size
        pictures = photo.cut([Frame(box, size, size) for box in search.boxes], guard)

        def then(rows: Sequence[Row]) -> StageResult | Step:
            found = search.after(rows)
            if isinstance(found, Search):
                return partial(self._glance, photo, found)
            best = search.boxes.index(found.tile)
            first = self._result("small", rows[best], pictures[best], zoomed=search.step != "tiles")
            if self._stands(first):
                return first
            return lambda guard: self._full(self._framed(photo, found, guard), first)

        return Call(SMALL_GRAPH, pictures, then)

    def _framed(self, photo: Overview, subject: Subject | None, guard: Guard | None) -> Picture:
        preprocessing = self.manifest.preprocessing
        seen = preprocessing.seen(photo.bounds, subject and subject.focus)
        return photo.cut([Frame(seen, preprocessing.size, preprocessing.size)], guard)[0]

    def _stands(self, first: StageResult) -> bool:
        return self.threshold is not None and lead(first) > self.threshold

    def _full(self, picture: Picture, first: StageResult | None = None) -> Call:
        def then(rows: Sequence[Row]) -> StageResult:
            require_finite(rows[0]["logits"])
            zoomed = self.manifest.glances and first is not None
            return self._result("full", rows[0], picture, zoomed)._replace(first=first)

        return Call(MAIN_GRAPH, [picture], then)

    def _result(
        self, stage: StageName, row: Row, picture: Picture, zoomed: bool = False
    ) -> StageResult:
        calibrator = self.calibrators[SMALL_GRAPH if stage == "small" else MAIN_GRAPH]
        familiarity = calibrator.margin(row) if np.isfinite(row["logits"]).all() else None
        # The main graph's variant is the one that users choose.
        variant = self.calibrators[MAIN_GRAPH].variant
        return StageResult(
            stage, row, picture, zoomed, calibrator.temperature, familiarity, variant
        )


def lead(first: StageResult) -> float:
    """How far the first stage's top logit leads the next, or -inf if it may not answer at all.

    Only the full model calls a photo unknown. And the threshold was chosen on photos like the
    training ones, among which a far subject may be rare, so it does not hold for one.
    """
    logits = first.row["logits"]
    if first.unknown or first.zoomed or not np.isfinite(logits).all():
        return -inf
    runner_up, top = np.partition(logits, -2)[-2:]
    return float(top - runner_up)


def shrink(pixels: Pixels, size: int) -> Pixels:
    """The first stage's input, made from the full model's as it was in training."""
    return resized(pixels, size, size)
