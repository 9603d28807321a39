"""A function in a process of its own, which can be ended at a deadline with all that it started."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Generic, TypeVar, cast

from fgvc._support.command import log_to_terminal
from fgvc.errors import FgvcError

T = TypeVar("T")
_SECONDS_TO_EXIT = 5


class Job(Generic[T]):
    """A CUDA error breaks its whole process, so this also isolates the steps from each other."""

    def __init__(self, function: Callable[[], T]) -> None:
        context = multiprocessing.get_context("spawn")
        self._answer, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(function, theirs))
        self._process.start()
        theirs.close()
        self._group = cast(int, self._process.pid)

    def result(self, deadline: float) -> T:
        """Raises `TimeoutError` at `deadline` on the monotonic clock, or `FgvcError` on failure."""
        try:
            if not self._answer.poll(max(0, deadline - time.monotonic())):
                raise TimeoutError
            outcome: T | FgvcError = self._answer.recv()
            self._process.join(_SECONDS_TO_EXIT)
        except EOFError:
            self._process.join()
            raise FgvcError(f"Its process died with code {self._process.exitcode}.") from None
        finally:
            self.stop()
        if isinstance(outcome, FgvcError):
            raise outcome
        return outcome

    def stop(self) -> None:
        if not self._answer.closed:
            self._answer.close()
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)
            self._process.kill()
            self._process.join()


def _work(function: Callable[[], object], answer: Connection) -> None:
    os.setpgid(0, 0)
    log_to_terminal()
    try:
        answer.send(function())
    except FgvcError as error:
        answer.send(FgvcError(str(error)))
    except Exception as error:
        traceback.print_exc()
        answer.send(FgvcError(f"{type(error).__name__}: {error}"))
