from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from fgvc_bench.evaluation.metrics import Accuracy, confusions, overall, unknown_score
from fgvc_bench.evaluation.predictions import Outcome
from fgvc_train.data import Photo


def outcome(label, answer, rank=2):
    return Outcome(Photo(path="", label=label), answer, 0.5, 1 if label == answer else rank, "full")


@pytest.mark.parametrize(("right", "photos"), [(0, 3), (7, 10), (819, 819)])
def test_the_interval_is_wilsons(right, photos):
    low, high = binomtest(right, photos).proportion_ci(method="wilson")
    found = Accuracy.of(right / photos, photos)
    assert (found.low, found.high) == pytest.approx((100 * low, 100 * high), abs=0.01)


def test_scores_and_confusions():
    outcomes = [outcome("a", "a")] * 6 + [outcome("a", "b"), outcome("a", "c", None)]
    outcomes += [outcome("b", "a"), outcome("b", "b")]
    percents = {name: score.percent for name, score in overall(outcomes).items()}
    assert percents == pytest.approx({"top1": 70, "top5": 90, "mean_per_class": 62.5})
    assert [(pair.labels, len(pair.mistakes)) for pair in confusions(outcomes)] == [
        (("a", "b"), 2),
        (("a", "c"), 1),
    ]


def test_the_mean_per_class_interval_covers_the_truth_for_uneven_classes():
    random, truths = np.random.default_rng(0), {2: 0.4, 3: 0.6, 5: 0.7, 60: 0.95}
    covered = 0
    for _ in range(200):
        outcomes = [
            outcome(str(size), str(size) if right else "other")
            for size, truth in truths.items()
            for right in random.random(size) < truth
        ]
        found = overall(outcomes)["mean_per_class"]
        covered += found.low <= 100 * np.mean([*truths.values()]) <= found.high
    assert covered >= 186


def test_the_auroc_is_scikit_learns():
    known, others = [3, 1, 1, 0.5, -1], [1, 0, -2]
    outcomes = [outcome("a", "a")._replace(familiarity=score) for score in known]
    answers = [SimpleNamespace(familiarity=score, unknown=score < 0) for score in others]
    expected = roc_auc_score([1] * len(known) + [0] * len(others), known + others)
    assert unknown_score("others", answers, outcomes).auroc == pytest.approx(expected)
