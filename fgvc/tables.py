"""CSV that a spreadsheet opens correctly in any script, and in which no cell runs as a formula."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from fgvc.files import write_atomically

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in (header, *rows))
    write_atomically(path, text.getvalue().encode("utf-8-sig"))


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
