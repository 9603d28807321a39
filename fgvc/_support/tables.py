"""CSV that a spreadsheet opens correctly in any script, and in which no cell runs as a formula."""

import csv
import io
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from pathlib import Path

from fgvc._support.files import write_atomically


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    write_atomically(path, csv_table(header, rows))


def csv_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    return csv_head(header) + b"".join(map(csv_line, rows))


def csv_head(header: Sequence[str]) -> bytes:
    """Without the mark, Excel reads the file in the system's old code page."""
    return BOM_UTF8 + csv_line(header)


def csv_line(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue().encode(errors="backslashreplace")


def inert(text: str) -> str:
    runs = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if runs else text
