"""The photo cache's folder. It keeps to a size by dropping what was used longest ago."""

import errno
import logging
import os
import re
import shutil
import threading
import time
from contextlib import suppress
from functools import cache
from math import nan
from pathlib import Path

from fgvc._support.files import write_atomically
from fgvc_train.errors import SettingsError

logger = logging.getLogger(__name__)

_DEFAULT_GB = 20
# Left free for checkpoints.
_SPARE_BYTES = 5 * 10**9
# Of the size: what a process writes before it counts again, and so sees what others wrote.
_STEP = 0.02
# In seconds. A file's time may lag behind the clock by this much.
_CLOCK_TICK = 0.02
# The folder may be one of the user's, so only an entry or a part of one is ever deleted.
_ENTRY = re.compile(r"\d+-\d+-.+(jpg|png)/[0-9a-f]{2}/\.?[0-9a-f]{32}(\.[0-9a-f]{8}\.partial)?")


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder, self._size, self._opened = folder, _size(), time.time() - _CLOCK_TICK
        self._lock = threading.Lock()
        self._room, self._is_full, self._has_warned = 0.0, False, False

    def trim(self) -> None:
        """For a size that has been lowered."""
        with self._lock:
            self._drop_oldest(self._size)

    def add(self, entry: Path, content: bytes) -> None:
        try:
            # The photos may be private.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < _SPARE_BYTES:
                raise OSError(errno.ENOSPC, "its disk is nearly full")
            self._take_room(len(content))
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(entry, content)
        except OSError as error:
            if self._size and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "%s cannot take more photos (%s), so large ones are decoded in every epoch. "
                    "Make room, raise FGVC_CACHE_GB, or name another folder in FGVC_CACHE.",
                    *(self._folder, error.strerror),
                )

    def _take_room(self, size: int) -> None:
        with self._lock:
            if size > self._room and not self._is_full:
                step = max(size, _STEP * self._size)
                self._room = min(step, self._size - self._drop_oldest(self._size - step))
                self._is_full = size > self._room
            if size > self._room:
                raise OSError(errno.ENOSPC, f"this run's fill its {self._size / 10**9:g} GB")
            self._room -= size

    def _drop_oldest(self, most: float) -> int:
        """The bytes that are left. What this run has used stays, since each epoch needs it."""
        entries = []
        for path in self._folder.glob("*/??/*"):
            if _ENTRY.fullmatch(path.relative_to(self._folder).as_posix()):
                with suppress(OSError):  # Another process may be dropping it.
                    status = path.stat()
                    entries.append((status.st_mtime, status.st_size, path))
        total = sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            if total <= most or used >= self._opened:
                break
            with suppress(OSError):
                path.unlink(missing_ok=True)
                total -= size
        return total


@cache
def store_at(folder: Path) -> Store:
    return Store(folder)


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # A cache that is read-only still serves.
        os.utime(entry)


def _size() -> float:
    text = os.environ.get("FGVC_CACHE_GB") or _DEFAULT_GB
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = nan
    if not 0 <= gigabytes < 10**9:
        raise SettingsError(f"FGVC_CACHE_GB is '{text}'. Set it to a number, such as 50, or to 0.")
    return gigabytes * 10**9
