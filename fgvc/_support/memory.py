"""The memory that this process may use, and how its decoding threads share it."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psutil

from fgvc._support.machine import memory_quota

# Of all the process's memory. The rest is for the model, and for what the allocator keeps.
_FOR_DECODING = 1 / 4
# An image that needs less neither waits nor counts.
_SMALL_BYTES = 2**23
_M_ARENA_MAX = -8


class Budget:
    """Bytes that threads hold in the order in which they ask. One that needs more goes alone."""

    def __init__(self, size: float) -> None:
        self._size = size
        self.reset()

    def reset(self) -> None:
        self._taken, self._line, self._freed = 0, threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        with self._line, self._freed:  # The line keeps small images from passing a large one.
            self._freed.wait_for(lambda: not self._taken or self._taken + size <= self._size)
            self._taken += size
        try:
            yield
        finally:
            with self._freed:
                self._taken -= size
                self._freed.notify()


def spare_memory(share: float = 1) -> float:
    """The bytes that this process may still take, if `share` of the machine's are its own."""
    used = psutil.Process().memory_info()
    below_ulimits = (limit - getattr(used, name) for name, limit in _ulimits().items())
    return float(min([share * _total() - used.rss, *below_ulimits]))


def reserved(size: int) -> AbstractContextManager[None]:
    """Waits until there is room for so many bytes. Raises `MemoryError` if there never will be."""
    return nullcontext() if size < _SMALL_BYTES or sys.platform != "linux" else _reserved(size)


def can_allocate(size: int) -> bool:
    """Under `ulimit`, or on a system that does not overcommit. No page is touched."""
    try:
        mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


@contextmanager
def _reserved(size: int) -> Iterator[None]:
    with _budget.holding(size):
        if _resident() + size > _memory / 2:
            _call_glibc("malloc_trim", 0)  # Each thread keeps some of what it has freed.
            # Beyond a container's memory no allocation fails: the system ends the process.
            if size > (free := max(0, _memory - _resident())):
                raise MemoryError(f"it may take {size >> 20:,} MiB, of {free >> 20:,} free")
        yield


def _total() -> int:
    return int(min(psutil.virtual_memory().total, memory_quota()))


def _ulimits() -> dict[str, int]:
    """Those that are set, by psutil's name for what each counts."""
    if sys.platform != "linux":
        return {}
    kinds = {"data": psutil.RLIMIT_DATA, "vms": psutil.RLIMIT_AS}
    limits = {name: psutil.Process().rlimit(kind)[0] for name, kind in kinds.items()}
    return {name: limit for name, limit in limits.items() if limit != psutil.RLIM_INFINITY}


def _resident() -> int:
    """Without the pages of files, which the system can take back."""
    used = psutil.Process().memory_info()
    return int(used.rss - used.shared)


def _call_glibc(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)


if sys.platform == "linux":
    _memory = _total()
    _budget = Budget(_FOR_DECODING * min([_memory, *_ulimits().values()]))
    # The threads that hold it are not in a forked process.
    os.register_at_fork(after_in_child=_budget.reset)
    if _ulimits():
        # Otherwise each thread reserves 64 MiB or more, which counts as if it were in use.
        _call_glibc("mallopt", _M_ARENA_MAX, 1)
