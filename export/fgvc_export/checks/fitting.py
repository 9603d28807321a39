"""Fitting each graph's temperature and its threshold of "unknown", on held-out photos."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from scipy.stats import t as student

from fgvc.bundle.agreement import Outputs
from fgvc.bundle.calibration import Vector, energy, familiarity, likeness, unit
from fgvc.bundle.manifest import Familiarity

FLAGGED = 0.05
Labels = NDArray[np.int64]


def fit_temperature(logits: Vector, labels: Labels) -> float:
    """The one that gives the labels the highest likelihood.

    As in Platt's scaling, each label is trusted (n + 1) / (n + 2). Otherwise a few photos that are
    all right would drive every probability to 1.
    """
    rows, doubt = np.arange(len(labels)), 1 / (len(labels) + 2)
    others = logits.astype(np.float64)
    others[rows, labels] = -np.inf
    rivals = others.argmax(1)

    def surprise(log_temperature: float) -> float:
        scaled = log_softmax(logits.astype(np.float64) / np.exp(log_temperature), axis=1)
        return -float(((1 - doubt) * scaled[rows, labels] + doubt * scaled[rows, rivals]).mean())

    return float(np.exp(minimize_scalar(surprise, bounds=(-3, 3), method="bounded").x))


def class_sums(embeddings: Vector, labels: Labels, classes: int) -> Vector:
    sums = np.zeros((classes, embeddings.shape[1]), np.float32)
    np.add.at(sums, labels, [unit(embedding) for embedding in embeddings])
    return sums


def class_means(sums: Vector) -> Vector:
    return np.array([unit(row) for row in sums])


def fit_familiarity(held_out: Outputs, sums: Vector, own: Labels | None) -> Familiarity:
    """With `own`, their labels, the held-out photos are part of `sums`, and each is taken out."""
    means, energies, likenesses = class_means(sums), [], []
    for index, (logits, embedding) in enumerate(
        zip(held_out["logits"], held_out["embedding"], strict=True)
    ):
        energies.append(energy(logits))
        if own is not None and own[index] == logits.argmax():
            others = sums[own[index]] - unit(embedding)
            likenesses.append(float(unit(embedding) @ unit(others)))
        else:
            likenesses.append(likeness(logits, embedding, means))
    scale = Familiarity(
        energy_mean=float(np.mean(energies)),
        energy_spread=max(float(np.std(energies)), 1e-3),
        likeness_mean=float(np.mean(likenesses)),
        likeness_spread=max(float(np.std(likenesses)), 1e-4),
        threshold=0,
    )
    scores = [familiarity(scale, *pair) for pair in zip(energies, likenesses, strict=True)]
    return scale.model_copy(update={"threshold": low_quantile(scores)})


def low_quantile(scores: Sequence[float]) -> float:
    """What a new photo's score falls below with a chance of `FLAGGED`, on average over samples.

    The k-th lowest of n is undercut with a chance of k / (n + 1). Where even the lowest is undercut
    too often, a normal distribution's prediction limit reaches further.
    """
    count = len(scores)
    if (count + 1) * FLAGGED >= 1:
        return float(np.quantile(scores, FLAGGED, method="weibull"))
    reach = student.ppf(FLAGGED, count - 1) * np.sqrt(1 + 1 / count)
    return float(min(np.mean(scores) + reach * np.std(scores, ddof=1), *scores))
