"""Ctrl-C and SIGTERM as requests, so that training can save before it stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

# A launcher passes on the signal that the terminal has already sent.
_ECHO_SECONDS = 1


class StopRequest:
    def __init__(self) -> None:
        self._made_at: float | None = None

    def __bool__(self) -> bool:
        return self._made_at is not None

    def obey(self) -> None:
        if self:
            raise KeyboardInterrupt

    def make(self, *_: object) -> None:
        """A second request is obeyed at once."""
        if self._made_at is None:
            self._made_at = monotonic()
        elif monotonic() - self._made_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                handlers.callback(signal.signal, number, signal.signal(number, request.make))
        yield request
