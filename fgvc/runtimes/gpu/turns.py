"""Batches run side by side, but never while a CUDA graph is captured.

ONNX Runtime captures in CUDA's global mode, in which other threads' calls spoil the capture. So
when a model is reloaded beside one that serves, the two take turns.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fgvc.errors import FgvcError

_MOST_SECONDS = 10


class Turns:
    def __init__(self) -> None:
        self._door = threading.Lock()
        self._inside = 0
        self._left = threading.Condition()

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._door, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._left:
                if not self._left.wait_for(lambda: not self._inside, _MOST_SECONDS):
                    raise FgvcError("A batch hangs on the GPU. Restart the process.")
            yield
