"""The memory for decoding: threads share a part of the process's, and a large image goes alone."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import inf
from pathlib import Path

from fgvc.machine import memory_quota

# Of all the process's memory. The rest is for the model, and for what the allocator keeps.
_SHARE = 1 / 4
# An image that needs less neither waits nor counts.
_SMALL_BYTES = 2**23
_M_ARENA_MAX = -8


class _Budget:
    def __init__(self) -> None:
        self._total = int(min(memory_quota(), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE))
        self._shared = _SHARE * min(self._total, _ulimit())
        self._taken, self._line, self._freed = 0, threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        with self._line, self._freed:  # The line keeps small images from passing a large one.
            self._freed.wait_for(lambda: not self._taken or self._taken + size <= self._shared)
            if _resident() + size > self._total / 2:
                _call_glibc("malloc_trim", 0)  # Each thread keeps some of what it has freed.
                # Beyond a container's memory no allocation fails: the system ends the process.
                if size > (free := max(0, self._total - _resident())):
                    raise MemoryError(f"it may take {size >> 20:,} MiB, of {free >> 20:,} free")
            self._taken += size
        try:
            yield
        finally:
            with self._freed:
                self._taken -= size
                self._freed.notify()


def reserved(size: int) -> AbstractContextManager[None]:
    """Waits until there is room for so many bytes. Raises `MemoryError` if there never will be."""
    if size < _SMALL_BYTES or sys.platform != "linux":
        return nullcontext()
    return _budget.holding(size)


def can_allocate(size: int) -> bool:
    """Under `ulimit`, or on a system that does not overcommit. No page is touched."""
    try:
        mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


def _ulimit() -> float:
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=inf)


def _resident() -> int:
    """Without the pages of files, which the system can take back."""
    _, resident, of_files = Path("/proc/self/statm").read_text().split()[:3]
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


def _call_glibc(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)


if sys.platform == "linux":
    _budget = _Budget()
    # The threads that hold it are not in a forked process.
    os.register_at_fork(after_in_child=_budget.__init__)  # type: ignore[misc]
    if _ulimit() < inf:
        # Otherwise each thread reserves 64 MiB or more, which counts as if it were in use.
        _call_glibc("mallopt", _M_ARENA_MAX, 1)
