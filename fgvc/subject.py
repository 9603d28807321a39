"""Finding the subject with a few glances, each of which gives a coarse map of where it is.

1. The whole photo, in tiles if it is long. For a close-up, that is all.
2. If no tile shows the subject clearly: the quarters of the likeliest tiles.
3. Then: the surroundings of the few highest peaks in those quarters.
4. Unless the subject was seen large at once: its surroundings, to frame it well.
"""

from collections.abc import Sequence
from math import dist
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fgvc.bundle.agreement import Outputs
from fgvc.images.framing import Box, tiles, zoom_on

Map = NDArray[np.float32]

# Cells that rise this far from the background towards the peak, and touch, form one object.
_EDGE = 0.2
# The background is the map's median, unless that is so high that the subject fills the view.
_HIGHEST_BACKGROUND = 0.15
# The side of the subject's box, in standard deviations of its cells.
_DEVIATIONS = 4.2
# Below this share of its tile, a subject has too few cells to be framed or classified.
_SMALL = 0.5
# The last glance shows the subject as large as it is in a close-up.
_CONTEXT = 1.7
# The peak of a subject that is seen clearly. Nearly all training photos reach it.
_CLEAR = 0.35
# Below this, a closer look has found nothing.
_FAINTEST = 0.2
# They overlap, so that one of them holds all of a subject that is a fifth of the tile wide.
_QUARTERS = [Box(x, y, x + 0.6, y + 0.6) for y in (0, 0.4) for x in (0, 0.4)]
_MOST_QUARTERED = 4
MOST_GLANCES = _MOST_QUARTERED * len(_QUARTERS)  # in one step
# How many peaks get a glance of their own, and its side as a share of a quarter's.
_PEAKS, _PEAK_SIDE = 5, 0.55


class Subject(NamedTuple):
    box: Box
    # Around the cells that the glance attends to most, such as a bird's head. The zoom goes there.
    focus: Box
    tile: Box  # the glance that shows it
    peak: float
    strength: float

    @property
    def is_small(self) -> bool:
        return max(self.box.shares_of(self.tile).size) < _SMALL


def surroundings(subject: Box, bounds: Box) -> Box:
    return zoom_on(subject.scaled(_CONTEXT), bounds)


class Search(NamedTuple):
    """The boxes to glance at next."""

    bounds: Box
    boxes: Sequence[Box]
    step: Literal["tiles", "quarters", "peaks", "surroundings"] = "tiles"
    # What is classified if the closer looks find nothing.
    fallback: Box | None = None

    @classmethod
    def of(cls, bounds: Box) -> "Search":
        return cls(bounds, tiles(bounds))

    def after(self, glances: Sequence[Outputs]) -> "Subject | Search":
        """For each box: the log-odds `subject` [h,w] and, from a ViT, its `attention` [h,w]."""
        maps = [1 / (1 + np.exp(-np.nan_to_num(one["subject"]).clip(-20, 20))) for one in glances]
        attention = (one.get("attention") for one in glances)
        found = sorted(map(_subject_in, maps, attention, self.boxes), key=lambda s: -s.strength)
        best = found[0]
        if self.step == "tiles" and best.peak < _CLEAR:
            boxes = [one.tile.part(q) for one in found[:_MOST_QUARTERED] for q in _QUARTERS]
            return Search(self.bounds, boxes, "quarters", best.tile)
        if self.step == "tiles" and not best.is_small:
            return best
        if self.step == "quarters":
            return self._replace(boxes=self._around_peaks(maps), step="peaks")
        if self.step != "tiles" and best.peak < _FAINTEST and self.fallback:
            return best._replace(focus=self.fallback)
        if self.step == "surroundings":
            return best
        boxes = [surroundings(best.box, self.bounds)]
        return Search(self.bounds, boxes, "surroundings", best.focus)

    def _around_peaks(self, maps: Sequence[Map]) -> list[Box]:
        chances, side = np.stack(maps), _PEAK_SIDE * max(self.boxes[0].size)
        rows, columns = chances.shape[1:]
        centres: list[tuple[float, float]] = []
        for place in np.argsort(-chances, axis=None):
            quarter, row, column = np.unravel_index(place, chances.shape)
            cell = Box(column / columns, row / rows, (column + 1) / columns, (row + 1) / rows)
            centre = self.boxes[quarter].part(cell).centre
            if all(dist(centre, other) > side / 2 for other in centres):
                centres.append(centre)
            if len(centres) == _PEAKS:
                break
        return [zoom_on(Box.around(*centre, side, side), self.bounds) for centre in centres]


def _subject_in(chances: Map, attention: Map | None, tile: Box) -> Subject:
    """The strongest object. Squares favour a few sure cells over many faint ones."""
    peak = float(chances.max())
    heights = chances - min(float(np.median(chances)), _HIGHEST_BACKGROUND, 0.9 * peak)
    _, objects = cv2.connectedComponents((heights >= _EDGE * heights.max()).astype(np.uint8))
    strengths = np.bincount(objects.ravel(), np.square(heights).ravel())[1:]
    cells = heights * (objects == 1 + strengths.argmax())
    box = focus = _box_of(cells, tile)
    if attention is not None:
        focus = _box_of(cells * np.square(np.nan_to_num(attention).clip(1e-6, 1)), tile)
    return Subject(box, focus, tile, peak, float(strengths.max()))


def _box_of(weights: Map, tile: Box) -> Box:
    (x, width), (y, height) = _centre_and_side(weights.sum(0)), _centre_and_side(weights.sum(1))
    return tile.part(Box.around(x, y, width, height))


def _centre_and_side(weights: Map) -> tuple[float, float]:
    """In 0..1, along one axis. A cell's own variance is a twelfth of its squared width."""
    count, shares = len(weights), weights / weights.sum()
    places = (np.arange(count) + 0.5) / count
    centre = float(shares @ places)
    variance = float(shares @ (places - centre) ** 2) + 1 / (12 * count**2)
    return centre, _DEVIATIONS * variance**0.5
