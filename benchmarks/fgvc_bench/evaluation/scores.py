"""Accuracies with their 95 % intervals, overall and by class."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from fgvc._support.files import Record
from fgvc_bench.evaluation.outcomes import Outcome

_Z = 1.96


class Accuracy(Record):
    percent: float
    low: float
    high: float

    @classmethod
    def of(cls, share: float, photos: float) -> "Accuracy":
        """Wilson's interval, which stays honest for few photos and near 100 %."""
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
    mistakes: list[Outcome]  # either way, the surest first


def overall(outcomes: Sequence[Outcome]) -> dict[str, Accuracy]:
    count, classes = len(outcomes), by_class(outcomes)
    # A mean over classes of different sizes is as sure as one over this many photos (Kish).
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
    """The surest first: those are the likeliest to be wrong labels."""
    return sorted((o for o in outcomes if o.rank != 1), key=lambda outcome: -outcome.probability)


def confusions(outcomes: Sequence[Outcome]) -> list[Confusion]:
    pairs = defaultdict(list)
    for mistake in mistakes(outcomes):
        first, second = sorted((mistake.photo.label, mistake.answer))
        pairs[first, second].append(mistake)
    return sorted(map(Confusion._make, pairs.items()), key=lambda pair: -len(pair.mistakes))
