"""The metrics of all workers. They travel through pipes, as a cleaner could delete a file."""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from fgvc_serve.metrics import exposition, summed

_SECONDS_TO_REPORT = 1


def keep_reporting(polls: Connection) -> None:
    """In a worker."""
    with suppress(OSError, EOFError):
        while True:
            polls.recv()
            polls.send_bytes(exposition())


class Totals:
    """In the model's process. A dead or stuck worker's last report stands, so no count falls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[Connection, bytes] = {}
        self._awaited: set[Connection] = set()
        self._of_the_dead = b""

    def attend(self, polls: Connection, scrapes: Connection) -> None:
        """Until this worker ends, count it, and send it everyone's reports whenever it asks."""
        with self._lock:
            self._latest[polls] = b""
        with polls, scrapes, suppress(OSError, EOFError):
            try:
                while True:
                    scrapes.recv()
                    scrapes.send(self._reports())
            finally:
                with self._lock:
                    self._awaited.discard(polls)
                    last = self._of_the_dead, self._latest.pop(polls)
                    self._of_the_dead = summed(last, gauges=False)

    def _reports(self) -> list[bytes]:
        with self._lock:
            for polls in self._latest.keys() - self._awaited:
                with suppress(OSError):
                    polls.send(None)
                    self._awaited.add(polls)
            while self._awaited and (ready := wait(self._awaited, _SECONDS_TO_REPORT)):
                for polls in cast(list[Connection], ready):
                    self._awaited.remove(polls)
                    with suppress(OSError, EOFError):
                        self._latest[polls] = polls.recv_bytes()
            return [self._of_the_dead, *self._latest.values()]
