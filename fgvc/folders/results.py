"""The file of results, as CSV or JSON Lines. It grows row by row, and can be taken up again."""

import csv
import hashlib
import json
import os
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from fgvc.errors import FgvcError
from fgvc.folders.job import Job, Result
from fgvc.tables import csv_head, csv_line, inert
from fgvc.walking import printable


class ResultFile:
    def __init__(self, path: Path, job: Job, version: str, resume: bool) -> None:
        if path.suffix.lower() not in (".csv", ".jsonl"):
            raise FgvcError(f"--out must end in .csv or .jsonl, unlike {path}.")
        if path.exists() and not resume:
            raise FgvcError(f"{path} exists. Add --resume to continue it, or choose another --out.")
        self._path, self._version, self._is_csv = path, version, path.suffix.lower() == ".csv"
        self._columns = ["path", "label", "probability", "unknown", "error"]
        for rank in range(2, job.top_k + 1):
            self._columns += [f"label_{rank}", f"probability_{rank}"]
        self._columns += ["familiarity", "version", "relative_to"]
        self._columns += ["overlay"] if job.overlays else []
        self._here = printable(str(Path.cwd()))
        self._head = csv_head(self._columns) if self._is_csv else b""

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b")
        try:
            self._lock()
            self._done = np.sort(array("q", self._take_up()))  # 8 bytes a row
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        """The rows that it had when it was opened."""
        return len(self._done)

    def has(self, path: str) -> bool:
        if not len(self._done):
            return False
        key = _key(self._here, inert(printable(path)) if self._is_csv else printable(path))
        return bool(self._done[self._done.searchsorted(key) % len(self._done)] == key)

    def add(self, result: Result) -> None:
        path, answer, error, overlay = result
        row: dict[str, Any] = dict.fromkeys(self._columns[:5])
        row |= {"path": path, "error": error, "version": self._version}
        # So that a job which goes on from another folder still knows which files are meant.
        row["relative_to"] = None if Path(path).is_absolute() else self._here
        row |= {"overlay": overlay} if overlay else {}
        if answer and self._is_csv:
            for rank, prediction in enumerate(answer.predictions, 1):
                suffix = f"_{rank}" if rank > 1 else ""
                row[f"label{suffix}"] = prediction.label
                row[f"probability{suffix}"] = f"{prediction.probability:.6f}"
            if answer.familiarity is not None:
                row["unknown"] = str(answer.unknown).lower()
                row["familiarity"] = round(answer.familiarity, 3)
        elif answer:
            row |= {"label": answer.label, "probability": answer.probability} | answer.model_dump()
        if self._is_csv:
            self._file.write(csv_line(map(row.get, self._columns)))
        else:
            self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FgvcError(f"Another job is writing {self._path}. Wait for it.") from None

    def _take_up(self) -> Iterator[int]:
        """The key of each whole row. A last row that was cut short is then removed."""
        self._file.seek(0)
        start = self._file.read(len(self._head))
        if not self._head.startswith(start):
            raise self._foreign("has other columns")
        self._file.write(self._head[len(start) :])
        self._file.seek(whole := len(self._head))
        pending = b""
        for line in self._file:
            pending += line
            # A quoted cell may hold a line break.
            if pending.endswith(b"\n") and not (self._is_csv and pending.count(b'"') % 2):
                yield self._key_of(pending)
                whole, pending = whole + len(pending), b""
        opening = b'{"path": '
        if pending.count(b"\r\n") > 1 or not (self._is_csv or opening.startswith(pending[:9])):
            raise self._foreign("has rows that this command did not write")
        self._file.truncate(whole)

    def _key_of(self, line: bytes) -> int:
        try:
            if self._is_csv:
                row = dict(zip(self._columns, next(csv.reader([line.decode()])), strict=True))
            else:
                row = json.loads(line)
            key, version = _key(row["relative_to"] or "", row["path"]), row["version"]
        except (ValueError, KeyError, TypeError, csv.Error) as error:
            raise self._foreign("has rows that this command did not write") from error
        if version != self._version:
            raise self._foreign(f"comes from the model version {version}, not {self._version}")
        return key

    def _foreign(self, cause: str) -> FgvcError:
        return FgvcError(
            f"{self._path} {cause}, so it is left as it is. Resume with the same bundle and "
            "options, or choose another --out."
        )


def _key(folder: str, path: str) -> int:
    whole = os.fsencode(os.path.normpath(Path(folder, path)))
    return int.from_bytes(hashlib.blake2b(whole, digest_size=8).digest(), signed=True)
