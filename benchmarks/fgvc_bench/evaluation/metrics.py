"""Accuracy with 95 % intervals, calibration, and how well "unknown" and the heat maps work."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

from fgvc._support.files import Record
from fgvc.answers import Answer
from fgvc.bundle.calibration import is_unknown
from fgvc_bench.evaluation.predictions import Outcome

_Z = 1.96
BINS = 15


class Accuracy(Record):
    percent: float
    low: float
    high: float

    @classmethod
    def of(cls, share: float, photos: float) -> "Accuracy":
        """Wilson's interval, which stays accurate for few photos and near 100 %."""
        pull = _Z**2 / photos
        centre = (share + pull / 2) / (1 + pull)
        margin = sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        return cls(
            percent=100 * share, low=100 * max(0, centre - margin), high=100 * (centre + margin)
        )

    def __str__(self) -> str:
        return f"{self.percent:.1f} % ({self.low:.1f} to {self.high:.1f})"


class ClassScore(NamedTuple):
    label: str
    photos: int
    top1: Accuracy
    taken_for: str  # its commonest wrong answer


class Confusion(NamedTuple):
    labels: tuple[str, str]
    mistakes: list[Outcome]  # in both directions, the most confident first


class Bin(NamedTuple):
    probability: float  # the mean, in %
    top1: Accuracy
    photos: int


class UnknownScore(NamedTuple):
    """The result for one folder of photos that belong to none of the classes."""

    folder: str
    photos: int
    caught: Accuracy
    auroc: float


def overall(outcomes: Sequence[Outcome]) -> dict[str, Accuracy]:
    count, classes = len(outcomes), by_class(outcomes)
    # Kish's effective sample size, for a mean over classes of different sizes.
    effective = len(classes) ** 2 / sum(1 / score.photos for score in classes)
    mean = sum(score.top1.percent for score in classes) / len(classes) / 100
    return {
        "top1": Accuracy.of(sum(o.rank == 1 for o in outcomes) / count, count),
        "top5": Accuracy.of(sum(o.rank is not None for o in outcomes) / count, count),
        "mean_per_class": Accuracy.of(mean, effective),
    }


def by_class(outcomes: Sequence[Outcome]) -> list[ClassScore]:
    """The worst first."""
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        answers[outcome.photo.label][outcome.answer] += 1
    scores = []
    for label, given in answers.items():
        photos = given.total()
        top1 = Accuracy.of(given.pop(label, 0) / photos, photos)
        scores.append(
            ClassScore(label, photos, top1, max(given, key=given.__getitem__, default=""))
        )
    return sorted(scores, key=lambda score: (score.top1.percent, -score.photos, score.label))


def mistakes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The most confident first, because those are the likeliest to be mislabelled photos."""
    return sorted((o for o in outcomes if o.rank != 1), key=lambda outcome: -outcome.probability)


def confusions(outcomes: Sequence[Outcome]) -> list[Confusion]:
    pairs = defaultdict(list)
    for mistake in mistakes(outcomes):
        first, second = sorted((mistake.photo.label, mistake.answer))
        pairs[first, second].append(mistake)
    return sorted(map(Confusion._make, pairs.items()), key=lambda pair: -len(pair.mistakes))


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
    """For each confidence threshold: the % of photos above it, their top-1, and the threshold."""
    ranked = sorted(outcomes, key=lambda outcome: -outcome.probability)
    answered = np.arange(1, len(ranked) + 1)
    top1 = 100 * np.cumsum([outcome.rank == 1 for outcome in ranked]) / answered
    return (100 * answered / len(ranked)).tolist(), top1.tolist(), [o.probability for o in ranked]


def unknown_score(folder: str, answers: Sequence[Answer], known: Sequence[Outcome]) -> UnknownScore:
    # AUROC = U / (m n), where U counts the pairs in which the known photo is the more familiar.
    pairs = mannwhitneyu([o.familiarity for o in known], [a.familiarity for a in answers])
    auroc = pairs.statistic / (len(known) * len(answers))
    return UnknownScore(
        folder, len(answers), share([bool(a.unknown) for a in answers]), float(auroc)
    )


def flagged(outcomes: Sequence[Outcome]) -> Accuracy | None:
    flags = [is_unknown(outcome.familiarity) for outcome in outcomes]
    return None if None in flags else share([bool(flag) for flag in flags])


def pointing(outcomes: Sequence[Outcome]) -> dict[str, Accuracy]:
    """How often the heat map's peak, and centres to compare it with, lie in the bounding box."""
    hits: dict[str, list[bool]] = {}
    for outcome in outcomes:
        if (box := outcome.photo.box) and outcome.peak and (size := outcome.photo.size):
            points = {"peak": outcome.peak, "centre": (size[0] / 2, size[1] / 2)}
            points |= {"map_centre": outcome.map_centre} if outcome.map_centre else {}
            for name, (x, y) in points.items():
                hits.setdefault(name, []).append(box[0] <= x <= box[2] and box[1] <= y <= box[3])
    return {name: share(found) for name, found in hits.items()}


def share(flags: Sequence[bool]) -> Accuracy:
    return Accuracy.of(sum(flags) / len(flags), len(flags))
