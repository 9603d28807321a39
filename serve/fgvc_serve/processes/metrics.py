"""Collects the workers' metrics through pipes, since temporary files could be cleaned away."""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from fgvc_serve.metrics import exposition, sum_metrics

_SECONDS_TO_REPORT = 1


def answer_polls(polls: Connection) -> None:
    """Runs in a worker, and sends its metrics whenever the collector asks."""
    with suppress(OSError, EOFError):
        while True:
            polls.recv()
            polls.send_bytes(exposition())


class MetricsCollector:
    """Runs in the model process. It keeps a dead or stuck worker's counts, so that none falls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[Connection, bytes] = {}
        self._awaited: set[Connection] = set()
        self._of_dead_workers = b""

    def serve_worker(self, polls: Connection, scrapes: Connection) -> None:
        """Until the worker ends, includes it in the reports, and sends it them all on request."""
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
                    last = self._of_dead_workers, self._latest.pop(polls)
                    self._of_dead_workers = sum_metrics(last, gauges=False)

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
            return [self._of_dead_workers, *self._latest.values()]
