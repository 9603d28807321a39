"""Decoding off the event loop, in bounded memory.

Ordinary photos decode side by side, as many as the worker has room for. One that needs much memory
waits for a lane that the whole server shares, so it neither adds up with others like it nor holds
up the rest.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from fgvc._support.memory import Budget
from fgvc.images import Guard
from fgvc.images.formats import too_many_pixels
from fgvc_serve.errors import RequestError
from fgvc_serve.settings import MIB, ORDINARY_BYTES, Limits

T = TypeVar("T")

Lock = Callable[[], AbstractContextManager[object]]


class _LargeError(Exception):
    pass


@contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """A lock among the processes that have this file open. The system frees a dead holder's."""
    os.lockf(descriptor, os.F_LOCK, 0)
    try:
        yield
    finally:
        os.lockf(descriptor, os.F_ULOCK, 0)


class Decoder:
    def __init__(self, threads: int, limits: Limits, lane: Lock = nullcontext) -> None:
        """`lane` is a lock that other workers share, if there are any."""
        self.threads, self._limits, self._lane = threads, limits, lane
        self._budget = Budget(limits.max_decoding)
        self._ordinary = ThreadPoolExecutor(threads, "fgvc-decode")
        self._large = ThreadPoolExecutor(1, "fgvc-decode-large")

    async def decode(self, work: Callable[[Guard | None], T]) -> T:
        """`work` tells any guard that it is given what it will need, once, as `decode` does."""
        result = await _on(self._ordinary, partial(self._if_ordinary, work))
        return await _on(self._large, partial(work, None), self._lane) if result is None else result

    def _if_ordinary(self, work: Callable[[Guard], T]) -> T | None:
        limits, held = self._limits, ExitStack()

        def guard(pixels: int, memory: int) -> None:
            if pixels > limits.max_pixels:
                raise too_many_pixels(limits.max_pixels)
            if memory > limits.max_image_memory:
                raise _too_large_to_decode(memory, limits.max_image_memory)
            if memory > min(ORDINARY_BYTES, limits.max_decoding):
                raise _LargeError
            held.enter_context(self._budget.holding(memory))

        try:
            with held:
                return work(guard)
        except _LargeError:
            return None


def _too_large_to_decode(memory: int, limit: int) -> RequestError:
    return RequestError(
        413,
        "too_large_to_decode",
        f"Decoding this may take {memory // MIB:,} MiB of memory, and the server has "
        f"{limit // MIB:,} MiB for it. Send it smaller, or give the server more memory.",
    )


async def _on(threads: ThreadPoolExecutor, work: Callable[[], T], lock: Lock = nullcontext) -> T:
    # An executor keeps a cancelled job until its turn, so the job must not keep the upload.
    wanted = [work]

    def run() -> T:
        with lock():
            return wanted.pop()()

    try:
        return await asyncio.get_running_loop().run_in_executor(threads, run)
    finally:
        wanted.clear()
