"""What export learnt from labelled photos, applied: honest probabilities, and "unknown"."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fgvc.bundle import Bundle
from fgvc.bundle.manifest import MAIN_GRAPH, Familiarity, Precision

_MOST_CREDIT, _TOO_STRONG = 1, 6

Vector = NDArray[np.float32]


def probabilities(logits: Vector, temperature: float) -> NDArray[np.float64]:
    odds = np.exp((logits - logits.max()) / temperature, dtype=np.float64)
    return np.asarray(odds / odds.sum())


def unit(vector: Vector) -> Vector:
    return vector / max(float(vector @ vector) ** 0.5, 1e-12)


def energy(logits: Vector) -> float:
    """How strongly any class responds. It falls for a look-alike of none of them."""
    top = logits.max()
    return float(top + np.log(np.exp(logits - top).sum()))


def likeness(logits: Vector, embedding: Vector, class_means: Vector) -> float:
    """The cosine to the top class's mean. It falls for other kinds of image."""
    return float(unit(embedding) @ class_means[logits.argmax()])


def familiarity(scale: Familiarity, energy: float, likeness: float) -> float:
    """Both in standard deviations of the held-out photos, added.

    A high one makes up for only so much of the other. An energy far above any photo's, as blank
    images can give, counts against the image too.
    """
    strength = (energy - scale.energy_mean) / scale.energy_spread
    alike = (likeness - scale.likeness_mean) / scale.likeness_spread
    return min(strength, _MOST_CREDIT, _TOO_STRONG - strength) + min(alike, _MOST_CREDIT)


def class_means_file(graph: str) -> str:
    return "class_means.npz" if graph == MAIN_GRAPH else f"{graph}.class_means.npz"


def is_unknown(margin: float | None) -> bool | None:
    return None if margin is None else margin < 0


class Calibrator(NamedTuple):
    """For one graph in one precision. That of an uncalibrated bundle changes and says nothing."""

    temperature: float = 1.0
    scale: Familiarity | None = None
    class_means: Vector | None = None  # [C,D], of unit length
    variant: Precision = "fp32"

    @classmethod
    def of(cls, bundle: Bundle, graph: str, precision: Precision) -> "Calibrator":
        found = bundle.manifest.calibration(graph, precision)
        if found is None or found.familiarity is None:
            return cls(found.temperature if found else 1.0, variant=precision)
        if (name := class_means_file(graph)) not in bundle.manifest.files:
            name = class_means_file(MAIN_GRAPH)  # In format 3 it held every graph's.
        with np.load(bundle.confirmed(name), allow_pickle=False) as means:
            return cls(found.temperature, found.familiarity, means[graph], precision)

    def margin(self, row: Mapping[str, Vector]) -> float | None:
        """How far above the threshold of "unknown" an image's outputs lie."""
        if self.scale is None or self.class_means is None:
            return None
        alike = likeness(row["logits"], row["embedding"], self.class_means)
        return familiarity(self.scale, energy(row["logits"]), alike) - self.scale.threshold
