"""How far a bundle's probabilities, its "unknown" and its heat maps can be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from fgvc.answers import Answer
from fgvc.bundle.calibration import is_unknown
from fgvc_bench.evaluation.outcomes import Outcome
from fgvc_bench.evaluation.scores import Accuracy

BINS = 15


class Bin(NamedTuple):
    probability: float  # the mean, in %
    top1: Accuracy
    photos: int


class Strangers(NamedTuple):
    """A folder of photos that are of none of the classes."""

    folder: str
    photos: int
    caught: Accuracy
    auroc: float


def reliability(outcomes: Sequence[Outcome]) -> list[Bin]:
    """By the top class's probability, in bins of equal width."""
    bins: dict[int, list[Outcome]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.probability):
        bins.setdefault(min(int(outcome.probability * BINS), BINS - 1), []).append(outcome)
    return [
        Bin(
            100 * float(np.mean([outcome.probability for outcome in members])),
            share([outcome.rank == 1 for outcome in members]),
            len(members),
        )
        for members in bins.values()
    ]


def calibration_error(bins: Sequence[Bin]) -> float:
    """The expected calibration error (Guo et al., ICML 2017), from 0 to 1."""
    gaps = [abs(bin_.probability - bin_.top1.percent) / 100 for bin_ in bins]
    return float(np.average(gaps, weights=[bin_.photos for bin_ in bins]))


def coverage(outcomes: Sequence[Outcome]) -> tuple[list[float], list[float], list[float]]:
    """Answering only the surest: the % answered, their top-1, and their least probability."""
    surest = sorted(outcomes, key=lambda outcome: -outcome.probability)
    answered = np.arange(1, len(surest) + 1)
    top1 = 100 * np.cumsum([outcome.rank == 1 for outcome in surest]) / answered
    return (100 * answered / len(surest)).tolist(), top1.tolist(), [o.probability for o in surest]


def strangers(folder: str, answers: Sequence[Answer], known: Sequence[Outcome]) -> Strangers:
    scores = [o.familiarity for o in known] + [answer.familiarity for answer in answers]
    auroc = roc_auc_score([1] * len(known) + [0] * len(answers), scores)
    return Strangers(folder, len(answers), share([bool(a.unknown) for a in answers]), float(auroc))


def flagged(outcomes: Sequence[Outcome]) -> Accuracy | None:
    flags = [is_unknown(outcome.familiarity) for outcome in outcomes]
    return None if None in flags else share([bool(flag) for flag in flags])


def pointing(outcomes: Sequence[Outcome]) -> dict[str, Accuracy]:
    """Where subjects have boxes: how often the map's peak lies inside, and the photo's centre."""
    hits: dict[str, list[bool]] = {}
    for outcome in outcomes:
        if (box := outcome.photo.box) and outcome.peak and (size := outcome.photo.size):
            for name, (x, y) in ("peak", outcome.peak), ("centre", (size[0] / 2, size[1] / 2)):
                hits.setdefault(name, []).append(box[0] <= x <= box[2] and box[1] <= y <= box[3])
    return {name: share(found) for name, found in hits.items()}


def share(flags: Sequence[bool]) -> Accuracy:
    return Accuracy.of(sum(flags) / len(flags), len(flags))
