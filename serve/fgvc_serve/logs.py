"""The server's log: a JSON object or a plain sentence on each line of standard output."""

import json
import logging
import os
import select
import sys
import threading
import time
import warnings
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

from fgvc_serve.settings import Logging

_LOGGERS = ("fgvc", "fgvc_serve", "uvicorn", "asyncio", "py.warnings")
_MOST_LINES = 10_000
_SECONDS_BETWEEN_WRITES = 0.05


class JsonLines(logging.Formatter):
    """A record's `fields`, given through `extra`, become keys of its line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Outbox(logging.Handler):
    """Writes from a thread, so a reader that stops costs the oldest lines and blocks no request."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[bytes] = deque(maxlen=_MOST_LINES)
        self._closing = False
        self._writer = threading.Thread(target=self._keep_writing, name="fgvc-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record).encode(errors="backslashreplace") + b"\n")

    def close(self) -> None:
        self._closing = True
        self._writer.join(1)

    def _keep_writing(self) -> None:
        while self._lines or not self._closing:
            if not self._lines:
                time.sleep(_SECONDS_BETWEEN_WRITES)
                continue
            # A pipe keeps writes up to this size whole, so workers' lines do not mix.
            chunk = self._lines.popleft()
            while self._lines and len(chunk) + len(self._lines[0]) <= select.PIPE_BUF:
                chunk += self._lines.popleft()
            with suppress(OSError):
                os.write(sys.stdout.fileno(), chunk)


def start_logging(settings: Logging) -> None:
    outbox = _Outbox()
    outbox.setFormatter(JsonLines() if settings.as_json else logging.Formatter())
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [outbox], False
        logger.setLevel(logging.INFO if name.startswith("fgvc") else logging.WARNING)
    logging.getLogger("fgvc_serve.requests").setLevel(settings.level.upper())
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module="PIL")  # Those are about uploads, and quote them.
