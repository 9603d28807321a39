"""Calls one of a model's graphs, records its metrics and tracks whether it is ready."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from math import inf

import numpy as np

from fgvc.answers import Row
from fgvc.bundle.manifest import Graph
from fgvc.errors import FgvcError
from fgvc.images.colour import Pixels
from fgvc_serve.inference.batching import Inference
from fgvc_serve.metrics import ModelMetrics

# Takes one image for each input of a graph. It is a `Batcher` or a `GraphClient`.
Infer = Callable[[Sequence[Pixels]], Awaitable[Inference]]

# A graph that has answered this recently needs no test image.
_TRUSTED_SECONDS = 5
# Kubernetes gives a probe one second.
_SECONDS_TO_WAIT = 0.5


class ServedGraph:
    def __init__(self, name: str, graph: Graph, infer: Infer, metrics: ModelMetrics) -> None:
        self._graph, self._infer = graph, infer
        self._sizes, self._seconds = metrics.batch_size[name], metrics.seconds
        self._last_answer, self._ready = -inf, True
        self._check: asyncio.Task[None] | None = None

    async def __call__(self, *images: Pixels) -> Row:
        started = time.monotonic()
        row, batch_size, seconds = await self._run(images)
        self._sizes.observe(batch_size)
        self._seconds["model"].observe(seconds)
        self._seconds["queue"].observe(max(0, self._last_answer - started - seconds))
        return row

    async def is_ready(self, timeout: float) -> bool:
        """Runs a test image if needed, to notice a fault or a recovery without any traffic."""
        if not self._ready or time.monotonic() - self._last_answer > _TRUSTED_SECONDS:
            if self._check is None or self._check.done():
                self._check = asyncio.create_task(self._run_test_image(timeout))
            await asyncio.wait([self._check], timeout=_SECONDS_TO_WAIT)
        return self._ready

    async def _run_test_image(self, timeout: float) -> None:
        size, started = self._graph.size, time.monotonic()
        blank = np.full((size, size, 3), 128, np.uint8)
        with suppress(FgvcError, TimeoutError):
            await asyncio.wait_for(self._run([blank] * len(self._graph.inputs)), timeout)
        if self._last_answer < started:
            self._ready = False

    async def _run(self, images: Sequence[Pixels]) -> Inference:
        try:
            inference = await self._infer(images)
        except FgvcError:
            self._ready = False
            raise
        self._last_answer = time.monotonic()
        self._ready = bool(np.isfinite(inference.row["logits"]).all())
        return inference
