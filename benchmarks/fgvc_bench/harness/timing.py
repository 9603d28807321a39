"""Timing calls in interleaved rounds, so that noise on the machine affects them all alike."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from fgvc._support.files import Record

Key = TypeVar("Key")
_FEWEST_ROUNDS = 3


class Ratio(Record):
    """With its 95 % interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, log_ratios: Sequence[float]) -> "Ratio":
        """From independent estimates of its logarithm, by Student's t."""
        mean, count = np.mean(log_ratios), len(log_ratios)
        margin = stats.t.ppf(0.975, count - 1) * np.std(log_ratios, ddof=1) / np.sqrt(count)
        return cls(value=np.exp(mean), low=np.exp(mean - margin), high=np.exp(mean + margin))

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


def interleave(
    calls: Mapping[Key, Callable[[], object]],
    seconds: float,
    burst: int = 1,
    clock: Callable[[], float] = time.perf_counter,
    most_rounds: float = inf,
) -> dict[Key, NDArray[np.float64]]:
    """Each call's durations. Each round runs them all, `burst` times each, in a new order."""
    for call in calls.values():
        call()
        call()
    durations: dict[Key, list[float]] = {name: [] for name in calls}
    order, rounds, deadline = list(calls), 0, time.monotonic() + seconds
    while rounds < _FEWEST_ROUNDS or (rounds < most_rounds and time.monotonic() < deadline):
        random.shuffle(order)
        for name in order:
            for _ in range(burst):
                started = clock()
                calls[name]()
                durations[name].append(clock() - started)
        rounds += 1
    return {name: np.array(values) for name, values in durations.items()}


def percentiles(seconds: ArrayLike, *ranks: int) -> dict[str, float]:
    return {f"p{rank} ms": 1000 * float(np.percentile(seconds, rank)) for rank in ranks}  # type: ignore[arg-type]
