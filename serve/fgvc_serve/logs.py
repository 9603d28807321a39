"""The server's log: a JSON object or a plain sentence on each line of standard output."""

import json
import logging
import os
import threading
import time
import traceback
import warnings
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

from fgvc_serve.settings import LogSettings

_LOGGERS = ("fgvc", "fgvc_serve", "uvicorn", "asyncio", "py.warnings")
_MAX_RECORDS = 10_000
_STANDARD_OUTPUT = 1
_POLL_SECONDS = 0.05


class JsonLines(logging.Formatter):
    """A record's `fields`, if it has any, become keys of its line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_text:
            line["traceback"] = record.exc_text
        return json.dumps(line)


class _RecordQueue(deque[logging.LogRecord]):
    """Drops its oldest record when full. The reader polls, as waking it would slow each request."""

    put_nowait = deque.append

    def get(self, block: bool = True) -> logging.LogRecord:
        while not self:
            time.sleep(_POLL_SECONDS)
        return self.popleft()


class _StdoutHandler(logging.Handler):
    """Unlike `StreamHandler` it holds no lock, so a write that blocks cannot hold up the exit."""

    def handle(self, record: logging.LogRecord) -> bool:
        # A pipe keeps a write of up to 4 KiB whole, so workers' lines do not mix.
        with suppress(OSError):
            os.write(_STANDARD_OUTPUT, f"{self.format(record)}\n".encode(errors="backslashreplace"))
        return True


class _BackgroundHandler(QueueHandler):
    """Leaves formatting and writing to a thread, so a stalled reader blocks no request."""

    def __init__(self, target: logging.Handler) -> None:
        super().__init__(_RecordQueue(maxlen=_MAX_RECORDS))
        self._listener, self._closing = QueueListener(self.queue, target), threading.Event()
        self._listener.start()
        # Started now, since newer Pythons start no thread while they exit.
        self._stopping = threading.Thread(target=self._stop, daemon=True)
        self._stopping.start()

    def prepare(self, record: logging.LogRecord) -> logging.LogRecord:
        if record.exc_info:  # Its frames may hold an upload.
            record.exc_text = "".join(traceback.format_exception(*record.exc_info)).rstrip()
            record.exc_info = None
        return record

    def close(self) -> None:
        self._closing.set()
        self._stopping.join(1)

    def _stop(self) -> None:
        self._closing.wait()
        self._listener.stop()  # It waits for the last write, which may never finish.


def start_logging(settings: LogSettings) -> None:
    stdout = _StdoutHandler()
    stdout.setFormatter(JsonLines() if settings.as_json else logging.Formatter())
    handler = _BackgroundHandler(stdout)
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO if name.startswith("fgvc") else logging.WARNING)
    logging.getLogger("fgvc_serve.requests").setLevel(settings.level.upper())
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module="PIL")  # Those are about uploads, and quote them.
