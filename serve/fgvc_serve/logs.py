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

from fgvc_serve.settings import Logging

_LOGGERS = ("fgvc", "fgvc_serve", "uvicorn", "asyncio", "py.warnings")
_MOST_LINES = 10_000
_ATOMIC_BYTES = 4096
_STANDARD_OUTPUT = 1
_SECONDS_BETWEEN_WRITES = 0.05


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


class _Outbox(logging.Handler):
    """Writes from a thread, so a reader that stops costs the oldest lines and blocks no request."""

    def __init__(self) -> None:
        super().__init__()
        self._records: deque[logging.LogRecord] = deque(maxlen=_MOST_LINES)
        self._closing = False
        self._writer = threading.Thread(target=self._keep_writing, name="fgvc-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:  # Its frames may hold an upload.
            record.exc_text = "".join(traceback.format_exception(*record.exc_info)).rstrip()
            record.exc_info = None
        self._records.append(record)

    def close(self) -> None:
        self._closing = True
        self._writer.join(1)

    def _keep_writing(self) -> None:
        while self._records or not self._closing:
            time.sleep(_SECONDS_BETWEEN_WRITES)
            chunks = [b""]
            for _ in range(len(self._records)):
                line = self.format(self._records.popleft()).encode(errors="backslashreplace")
                # A pipe keeps writes up to this size whole, so workers' lines do not mix.
                if len(chunks[-1]) + len(line) >= _ATOMIC_BYTES:
                    chunks.append(b"")
                chunks[-1] += line + b"\n"
            with suppress(OSError):
                for chunk in filter(None, chunks):
                    os.write(_STANDARD_OUTPUT, chunk)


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
