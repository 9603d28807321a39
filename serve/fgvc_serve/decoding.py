"""Decoding off the event loop, in bounded memory.

An ordinary photo decodes at once on any of the threads. One that needs much memory waits for a
lane that the whole server shares, so it neither adds up with others like it nor holds up the rest.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

from fgvc.formats import too_many_pixels
from fgvc.images import Guard
from fgvc_serve.settings import MIB

T = TypeVar("T")

ORDINARY_BYTES = 256 * MIB


class _LargeError(Exception):
    pass


class Decoder:
    def __init__(
        self, threads: int, max_pixels: int, lane: AbstractContextManager[object] | None = None
    ) -> None:
        """`lane` is a lock that other workers share, if there are any."""
        self.threads, self._max_pixels, self._lane = threads, max_pixels, lane or nullcontext()
        self._ordinary = ThreadPoolExecutor(threads, "fgvc-decode")
        self._large = ThreadPoolExecutor(1, "fgvc-decode-large")

    async def decode(self, work: Callable[[Guard | None], T]) -> T:
        """`work` tells any guard that it is given what it will need, as `decode` does."""
        result = await _on(self._ordinary, partial(self._if_ordinary, work))
        return await _on(self._large, partial(work, None), self._lane) if result is None else result

    def _if_ordinary(self, work: Callable[[Guard], T]) -> T | None:
        try:
            return work(self._guard)
        except _LargeError:
            return None

    def _guard(self, pixels: int, memory: int) -> None:
        if pixels > self._max_pixels:
            raise too_many_pixels(self._max_pixels)
        if memory > ORDINARY_BYTES:
            raise _LargeError


async def _on(
    threads: ThreadPoolExecutor,
    work: Callable[[], T],
    lock: AbstractContextManager[object] = nullcontext(),  # noqa: B008  (it has no state)
) -> T:
    # An executor keeps a cancelled job until its turn, so the job must not keep the upload.
    wanted = [work]

    def run() -> T:
        with lock:
            return wanted.pop()()

    try:
        return await asyncio.get_running_loop().run_in_executor(threads, run)
    finally:
        wanted.clear()
