"""Where results go: a CSV or JSON Lines file, or a table in the terminal."""

import hashlib
import json
import os
import sys
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.cells import cell_len

from fgvc._support.tables import csv_head, csv_line, inert
from fgvc._support.walking import printable
from fgvc.classify.job import Job, Result
from fgvc.classify.resume import ExistingRows
from fgvc.errors import FgvcError

_FIRST_COLUMNS = ("path", "label", "probability", "unknown", "error")
_WIDEST_LABEL = 40


class ResultFile:
    """Written row by row, so that a job that was stopped can be resumed."""

    def __init__(
        self, path: Path, job: Job, version: str, resume: bool, cascade_off: bool = False
    ) -> None:
        if path.suffix.lower() not in (".csv", ".jsonl"):
            raise FgvcError(f"--out must end in .csv or .jsonl, but it is {path}.")
        if path.exists() and not resume:
            raise FgvcError(f"{path} exists. Add --resume to continue it, or choose another --out.")
        if path.exists() and not path.is_file():
            raise FgvcError(f"{path} is not a file. Choose another --out.")
        self._path, self._is_csv = path, path.suffix.lower() == ".csv"
        # The columns that say how a row was made, which must be the same in every row.
        self._source: dict[str, Any] = {"version": version}
        if job.box:
            edges = [int(edge) if edge == int(edge) else edge for edge in job.box]
            # Without the brackets, a spreadsheet would take 100,200,300,400 for one number.
            self._source["box"] = json.dumps(edges) if self._is_csv else edges
        if cascade_off:
            self._source["cascade"] = "off"
        self._columns = [*_FIRST_COLUMNS]
        for rank in range(2, job.top_k + 1):
            self._columns += [f"label_{rank}", f"probability_{rank}"]
        self._columns += ["familiarity", "stage", "variant", *self._source, "relative_to"]
        self._columns += ["overlay"] if job.overlays else []
        self._cwd = printable(str(Path.cwd()))

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b")
        try:
            self._lock()
            self._done = np.sort(array("q", self._read_existing()))  # 8 bytes a row
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        """The number of rows that the file had when it was opened."""
        return len(self._done)

    def has(self, path: str) -> bool:
        if not len(self._done):
            return False
        key = self._key(self._cwd, printable(path))
        return bool(self._done[self._done.searchsorted(key) % len(self._done)] == key)

    def add(self, result: Result) -> None:
        path, answer, error, overlay = result
        if answer and self._variants and answer.variant not in self._variants:
            kept = " or ".join(sorted(self._variants))
            raise FgvcError(
                f"{self._path} has answers from the {kept} variant, but this job uses "
                f"{answer.variant}. Add --variant {kept}, or choose another --out."
            )
        if answer and self._top_k not in (None, len(answer.predictions)):
            raise FgvcError(
                f"{self._path} was written with a different --top-k. Add --top-k {self._top_k}, or "
                "choose another --out."
            )
        row: dict[str, Any] = dict.fromkeys(_FIRST_COLUMNS)
        row |= {"path": path, "error": error, **self._source}
        # So that a job which is resumed from another folder can still match the paths.
        row["relative_to"] = None if Path(path).is_absolute() else self._cwd
        row |= {"overlay": overlay} if overlay else {}
        if answer and self._is_csv:
            row |= {"stage": answer.stage, "variant": answer.variant}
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

    def _read_existing(self) -> Iterator[int]:
        """Yield the key of each existing row, then prepare the file's end for the next row."""
        existing = ExistingRows(self._path, self._columns, self._source, self._cwd)
        yield from (self._key(row["relative_to"] or "", row["path"]) for row in existing)
        self._columns, self._variants = existing.columns, existing.variants
        self._top_k = existing.top_k
        end = self._file.seek(0, os.SEEK_END) - len(existing.fragment)
        self._file.truncate(end)
        if not end:
            self._file.write(csv_head(self._columns) if self._is_csv else b"")
            return
        self._file.seek(end - 1)
        if (last := self._file.read(1)) != b"\n":
            self._file.write(b"\r\n" if self._is_csv and last != b"\r" else b"\n")

    def _key(self, folder: str, path: str) -> int:
        # A spreadsheet may have kept the apostrophe before a formula's sign, or dropped it.
        whole = os.path.normpath(Path(folder, inert(path) if self._is_csv else path))
        digest = hashlib.blake2b(os.fsencode(whole), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)


class TerminalTable:
    """Prints each result as it comes."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._width = min(_WIDEST_LABEL, max(cell_len(label) for label in (*labels, "Label")))
        self._print("Label", "Probability", "Unknown", "Path")

    def add(self, result: Result) -> None:
        if answer := result.answer:
            unknown = {True: "yes", False: "no", None: "-"}[answer.unknown]
            self._print(answer.label, f"{answer.probability:.1%}", unknown, result.path)
        else:
            self._print("-", "-", "-", f"{result.path}: {result.error}")

    def _print(self, label: str, probability: str, unknown: str, path: str) -> None:
        label, path = _escaped(label), _escaped(path)
        padding = " " * (self._width - cell_len(label))
        print(f"{label}{padding}  {probability:>11}  {unknown:<7}  {path}", flush=True)


def _escaped(text: str) -> str:
    """Escape control characters, so that a file or class name cannot control the terminal."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" else ascii(c)[1:-1] for c in text)
