"""CSV files as spreadsheets save them, whatever the program and its language."""

import codecs
import csv
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fgvc_train.errors import DataError

_DELIMITERS = ",;\t"


class Row(NamedTuple):
    file: Path
    line: int
    cells: dict[str, str]
    # Where commas do not part the cells, they may stand for the decimal point.
    decimal_comma: bool

    def error(self, cause: str) -> DataError:
        return _error(self.file, self.line, cause)

    def number(self, column: str) -> float:
        cell = self.cells[column]
        try:
            value = float(cell.replace(",", ".") if self.decimal_comma else cell)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is '{cell}'. Write a plain number, such as 120.5.")
        return value


def read_rows(file: Path, columns: Sequence[str]) -> Iterator[Row]:
    """The rows under the header, which names `columns` in any order and case, and maybe others."""
    text = _text(file)
    # Only the header can tell: cells below it may hold any of the three.
    first = next((line for line in text.splitlines() if any(map(str.isalnum, line))), "")
    delimiter = max(_DELIMITERS, key=first.count)
    records = _records(file, text, delimiter)
    line, header = next(records, (1, []))
    if first.lower().startswith("sep="):  # a hint for Excel
        line, header = next(records, (line + 1, []))
    header = [name.lower() for name in header]
    if wrong := [column for column in columns if header.count(column) != 1]:
        raise _error(
            file,
            line,
            f"the header lacks or repeats {', '.join(wrong)}. Make it {','.join(columns)}.",
        )
    for line, cells in records:
        if any(cells[len(header) :]):
            raise _error(
                file,
                line,
                f"there are more cells than the header's {len(header)}. Put quotes around a cell "
                f"that holds {delimiter!r}.",
            )
        named = dict(zip(header, cells, strict=False))
        yield Row(file, line, {name: named.get(name, "") for name in columns}, delimiter != ",")


def _text(file: Path) -> str:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}. Mend or remove it.") from error
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _error(file, line, "the text is not UTF-8. Save it as 'CSV UTF-8'.") from error


def _records(file: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it begins."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _error(file, line, f"this is not CSV ({error}). Check its quotes.") from error


def _error(file: Path, line: int, cause: str) -> DataError:
    return DataError(f"{file}, line {line}: {cause}")
