"""Deferring Ctrl-C and SIGTERM, so that training can save a checkpoint before it stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

# A launcher forwards the signal that the terminal has already sent, so one Ctrl-C arrives twice.
_DUPLICATE_SECONDS = 1


class InterruptFlag:
    """True once a signal has arrived."""

    def __init__(self) -> None:
        self._set_at: float | None = None

    def __bool__(self) -> bool:
        return self._set_at is not None

    def raise_if_set(self) -> None:
        if self:
            raise KeyboardInterrupt

    def handle_signal(self, *_: object) -> None:
        """The first signal sets the flag. A second one interrupts at once."""
        if self._set_at is None:
            self._set_at = monotonic()
        elif monotonic() - self._set_at > _DUPLICATE_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def deferred_interrupts() -> Iterator[InterruptFlag]:
    flag = InterruptFlag()
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                handlers.callback(signal.signal, number, signal.signal(number, flag.handle_signal))
        yield flag
