"""Comparing two classifiers on the same photos."""

import numpy as np
from numpy.typing import NDArray

from fgvc.bundle.manifest import Difference


def paired_difference(candidate: NDArray[np.bool_], reference: NDArray[np.bool_]) -> Difference:
    """The change in accuracy, from which photos each classifier got right.

    The interval is Bonett and Price's adjusted Wald interval for paired proportions. Unlike the
    plain one, it does not shrink to nothing when the two happen to agree on a few photos. A
    second axis holds views of one photo, which count as one observation.
    """
    changes = (candidate.astype(int) - reference).reshape(len(reference), -1).mean(1)
    count = len(changes) + 2
    centre = changes.sum() / count
    margin = 1.96 * np.sqrt((((changes**2).sum() + 2) / count - centre**2) / count)
    return Difference(
        points=100 * changes.mean(),
        low=100 * max(centre - margin, -1),
        high=100 * min(centre + margin, 1),
    )
