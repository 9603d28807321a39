"""Dynamic batching with no timer.

A request that finds the device free runs at once, alone. Those that arrive while it is busy form
the next batch, so batches grow exactly as fast as the load does.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from fgvc.answers import Row
from fgvc.colour import Pixels
from fgvc.errors import FgvcError
from fgvc.runtimes import Runtime
from fgvc.runtimes.base import rows

logger = logging.getLogger(__name__)

MODEL_FAILED = "The model failed to run. The server's log has the cause."


class _Job(NamedTuple):
    images: Sequence[Pixels]  # one for each input of the graph
    result: asyncio.Future[Row]


class Batcher:
    """Belongs to one event loop. Its caller bounds the number of jobs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiting: deque[_Job] = deque()
        self._idle = runtime.concurrency
        self._threads = ThreadPoolExecutor(runtime.concurrency, "fgvc-model")

    def __call__(self, images: Sequence[Pixels]) -> asyncio.Future[Row]:
        loop = asyncio.get_running_loop()
        job = _Job(images, loop.create_future())
        self._waiting.append(job)
        if self._idle and len(self._waiting) == 1:
            # After this turn of the loop, so that jobs which arrived together stay together.
            loop.call_soon(self._dispatch)
        return job.result

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            count = min(len(self._waiting), self._runtime.max_batch)
            jobs = [self._waiting.popleft() for _ in range(count)]
            self._idle -= 1
            running = asyncio.get_running_loop().run_in_executor(self._threads, self._run, jobs)
            running.add_done_callback(partial(self._deliver, jobs))

    def _run(self, jobs: list[_Job]) -> list[Row]:
        results = list(rows(self._runtime.run(*zip(*(job.images for job in jobs), strict=True))))
        if len(results) != len(jobs):
            raise ValueError(f"{len(jobs)} images gave {len(results)} results.")
        return results

    def _deliver(self, jobs: list[_Job], running: asyncio.Future[list[Row]]) -> None:
        self._idle += 1
        self._dispatch()
        if error := running.exception():
            logger.error("A batch failed as %s.", self._runtime, exc_info=error)
        for position, job in enumerate(jobs):
            if job.result.cancelled():
                continue
            if error:
                job.result.set_exception(FgvcError(MODEL_FAILED))
            else:
                job.result.set_result(running.result()[position])
