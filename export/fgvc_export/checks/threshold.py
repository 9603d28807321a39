"""The lead from which a first stage may answer, such that the accuracy budget holds on new photos.

Arrays are [photos, views] or [photos, views, classes]. A photo's views are one observation.
"""

from math import inf

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fgvc_export.checks.fitting import Labels, fit_temperature

Logits = NDArray[np.float32]
Values = NDArray[np.float64]

# Standard errors that are added to the expected loss: a one-sided interval of 90 %.
_STANDARD_ERRORS = 1.28
# Few photos may all lose nothing by luck. So their spread is taken as if one more had lost this.
_UNSEEN_LOSS = 0.25
_MOST_CANDIDATES = 256


def losses(reference: Logits, labels: Labels, candidate: Logits) -> tuple[Values, Values]:
    """Two estimates, for each view, of the correct answers that `candidate` loses.

    The first is measured with the labels [photos, 1], and luck can hide a loss from it. The second
    is what the reference's calibrated probabilities expect. It varies far less, and is never
    negative, since it assumes that the reference's answer is the better one.
    """
    classes, labels = reference.shape[2], np.broadcast_to(labels, reference.shape[:2])
    temperature = fit_temperature(reference.reshape(-1, classes), labels.ravel())
    chances = softmax(reference / temperature, axis=2)
    before, after = reference.argmax(2), candidate.argmax(2)
    measured = (before == labels).astype(np.float64) - (after == labels)
    return measured, chances.max(2) - np.take_along_axis(chances, after[..., None], 2)[..., 0]


def upper_bound(expected: Values) -> float:
    """In points: the most that new photos will probably lose, from each photo's expected loss."""
    error = np.sqrt(len(expected) * expected.var() + _UNSEEN_LOSS**2) / len(expected)
    return 100 * float(expected.mean() + _STANDARD_ERRORS * error)


def choose_threshold(
    leads: Values, small: Logits, full: Logits, reference: Logits, labels: Labels, max_drop: float
) -> float:
    """The lowest lead such that it, and every higher one, is within budget. It is inf if none is.

    Photos that are less sure than all of these stay unanswered, since nothing is known of them.
    """
    early, late = (losses(reference, labels, logits) for logits in (small, full))
    candidates = np.sort(leads[np.isfinite(leads)])
    chosen = inf
    for threshold in candidates[:: len(candidates) // _MOST_CANDIDATES + 1][::-1]:
        measured, expected = (
            np.where(leads > threshold, *pair).mean(1) for pair in zip(early, late, strict=True)
        )
        if max(100 * measured.mean(), upper_bound(expected)) > max_drop:
            break
        chosen = float(threshold)
    return chosen
