"""Dynamic batching with no timer.

A request that finds the device free runs at once, alone. Those that arrive while it is busy form
the next batch, so batches grow exactly as fast as the load does.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

from fgvc.answers import Row
from fgvc.errors import FgvcError
from fgvc.images.colour import Pixels
from fgvc.runtimes.base import Runtime, rows

logger = logging.getLogger(__name__)

MODEL_FAILED = "The model failed to run. The server's log has the cause."


class Inference(NamedTuple):
    row: Row
    # Of the batch that it ran in.
    batch_size: int
    seconds: float


class Batcher:
    """Belongs to one event loop. Its caller bounds the number of jobs, and may cancel any."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._waiting: dict[asyncio.Future[Inference], Sequence[Pixels]] = {}  # oldest first
        self._idle = runtime.concurrency
        self._threads = ThreadPoolExecutor(runtime.concurrency, "fgvc-model")

    def __call__(self, images: Sequence[Pixels]) -> asyncio.Future[Inference]:
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Inference] = loop.create_future()
        self._waiting[result] = images
        result.add_done_callback(lambda done: self._waiting.pop(done, None))
        if self._idle and len(self._waiting) == 1:
            # After this turn of the loop, so that jobs which arrived together stay together.
            loop.call_soon(self._dispatch)
        return result

    def close(self) -> None:
        """Waits for the batches that are running."""
        self._threads.shutdown()

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            results = list(islice(self._waiting, self.runtime.max_batch))
            images = [self._waiting.pop(result) for result in results]
            self._idle -= 1
            running = asyncio.get_running_loop().run_in_executor(self._threads, self._run, images)
            running.add_done_callback(partial(self._deliver, results))

    def _run(self, images: list[Sequence[Pixels]]) -> list[Inference]:
        started = time.perf_counter()
        found = list(rows(self.runtime.run(*zip(*images, strict=True))))
        seconds = time.perf_counter() - started
        if len(found) != len(images):
            raise ValueError(f"{len(images)} images gave {len(found)} results.")
        return [Inference(row, len(found), seconds) for row in found]

    def _deliver(
        self, results: list[asyncio.Future[Inference]], running: asyncio.Future[list[Inference]]
    ) -> None:
        self._idle += 1
        self._dispatch()
        if error := running.exception():
            logger.error("A batch failed as %s.", self.runtime, exc_info=error)
        for position, result in enumerate(results):
            if result.cancelled():
                continue
            if error:
                result.set_exception(FgvcError(MODEL_FAILED))
            else:
                result.set_result(running.result()[position])
