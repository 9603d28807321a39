"""The way to one graph, which knows whether that graph works."""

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

# One image for each input of a graph -> its outputs. A `Batcher`, here or in another process.
Infer = Callable[[Sequence[Pixels]], Awaitable[Inference]]

# A graph that has answered this recently is not tried.
_TRUSTED_SECONDS = 5
# Kubernetes gives a probe one second.
_SECONDS_TO_WAIT = 0.5


class ServedGraph:
    def __init__(self, name: str, graph: Graph, infer: Infer, metrics: ModelMetrics) -> None:
        self._graph, self._infer = graph, infer
        self._sizes, self._seconds = metrics.batch_size[name], metrics.seconds
        self._answered, self._works = -inf, True
        self._trial: asyncio.Task[None] | None = None

    async def __call__(self, *images: Pixels) -> Row:
        started = time.monotonic()
        row, batch_size, seconds = await self._run(images)
        self._sizes.observe(batch_size)
        self._seconds["model"].observe(seconds)
        self._seconds["queue"].observe(max(0, self._answered - started - seconds))
        return row

    async def works(self, timeout: float) -> bool:
        """No traffic may come to show a fault or a recovery, so this tries an image if need be."""
        if not self._works or time.monotonic() - self._answered > _TRUSTED_SECONDS:
            if self._trial is None or self._trial.done():
                self._trial = asyncio.create_task(self._try(timeout))
            await asyncio.wait([self._trial], timeout=_SECONDS_TO_WAIT)
        return self._works

    async def _try(self, timeout: float) -> None:
        size, started = self._graph.size, time.monotonic()
        blank = np.full((size, size, 3), 128, np.uint8)
        with suppress(FgvcError, TimeoutError):
            await asyncio.wait_for(self._run([blank] * len(self._graph.inputs)), timeout)
        if self._answered < started:
            self._works = False

    async def _run(self, images: Sequence[Pixels]) -> Inference:
        try:
            inference = await self._infer(images)
        except FgvcError:
            self._works = False
            raise
        self._answered = time.monotonic()
        self._works = bool(np.isfinite(inference.row["logits"]).all())
        return inference
