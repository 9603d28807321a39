"""Rounding weights so that their errors cancel.

Neighbouring inputs of a kernel are alike, and after a ReLU all inputs share a positive mean. So
what shifts an output is less each weight's error than their sum over a kernel, and over a whole
filter. Both sums are kept below one step here, as in SQuant (Guo et al., ICLR 2022).
"""

import numpy as np
from numpy.typing import NDArray


def round_filters(filters: NDArray[np.float32], steps: int) -> NDArray[np.float32]:
    """[out, in, ...] on the grid of `steps` steps between 0 and each filter's largest weight."""
    kernels = filters.astype(np.float64).reshape(*filters.shape[:2], -1)
    step = np.abs(kernels).max((1, 2), keepdims=True).clip(1e-12) / steps
    # Rounded, so that the largest weight is exactly whole and is never moved.
    exact = (kernels / step).round(9)
    kernel_sums = _apportion(exact.sum(2), exact.sum((1, 2)).round())
    return np.asarray(_apportion(exact, kernel_sums) * step, np.float32).reshape(filters.shape)


def _apportion(values: NDArray[np.float64], totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Whole numbers whose last axis adds up to `totals`: the largest remainders round up."""
    floors = np.floor(values)
    ranks = (floors - values).argsort(-1).argsort(-1)
    return np.where(ranks < (totals - floors.sum(-1))[..., None], floors + 1, floors)
