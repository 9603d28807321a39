"""Decoding off the event loop, in bounded memory.

Ordinary photos are decoded in parallel, within the worker's memory budget. Images that need much
memory are decoded one at a time across the whole server, on a thread of their own, so they do not
delay the ordinary ones.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TypeVar

from fgvc._support.memory import Budget
from fgvc.images import Guard
from fgvc.images.formats import too_many_pixels
from fgvc_serve.errors import RequestError
from fgvc_serve.settings import MIB, ORDINARY_BYTES, Limits

T = TypeVar("T")

Lock = Callable[[], AbstractContextManager[object]]


class _LargeImageError(Exception):
    pass


class Decoder:
    def __init__(self, threads: int, limits: Limits, large_image_lock: Lock) -> None:
        self.threads, self._limits, self._lock = threads, limits, large_image_lock
        self._budget = Budget(limits.max_decoding)
        self._ordinary = ThreadPoolExecutor(threads, "fgvc-decode")
        self._large = ThreadPoolExecutor(1, "fgvc-decode-large")

    async def decode(self, work: Callable[[Guard | None], T]) -> T:
        """If `work` is given a guard, it must tell it the pixels and memory of each decoding."""
        result = await _run_in(self._ordinary, partial(self._if_ordinary, work))
        if result is None:
            return await _run_in(self._large, partial(work, None), self._lock)
        return result

    def _if_ordinary(self, work: Callable[[Guard], T]) -> T | None:
        limits, held = self._limits, ExitStack()

        def guard(pixels: int, memory: int) -> None:
            if pixels > limits.max_pixels:
                raise too_many_pixels(limits.max_pixels)
            if memory > limits.max_image_memory:
                raise _too_large_to_decode(memory, limits.max_image_memory)
            if memory > min(ORDINARY_BYTES, limits.max_decoding):
                raise _LargeImageError
            held.close()  # Any earlier decoding of this work has ended.
            held.enter_context(self._budget.holding(memory))

        try:
            with held:
                return work(guard)
        except _LargeImageError:
            return None


def _too_large_to_decode(memory: int, limit: int) -> RequestError:
    return RequestError(
        413,
        "too_large_to_decode",
        f"Decoding this image may take {memory // MIB:,} MiB of memory, and the server has "
        f"{limit // MIB:,} MiB for it. Send a smaller image, or give the server more memory.",
    )


async def _run_in(
    threads: ThreadPoolExecutor, work: Callable[[], T], lock: Lock = nullcontext
) -> T:
    # An executor keeps a cancelled job until its turn, so the job must not keep the upload.
    wanted = [work]

    def run() -> T:
        with lock():
            return wanted.pop()()

    try:
        return await asyncio.get_running_loop().run_in_executor(threads, run)
    finally:
        wanted.clear()
