"""CSV files as spreadsheets save them, whatever the program and its language."""

import codecs
import csv
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fgvc_train.errors import DataError

_DELIMITERS = ",;\t"
_MOST_TITLE_LINES = 100


class Row(NamedTuple):
    file: Path
    line: int
    cells: dict[str, str]
    # Where commas do not part the cells, they may stand for the decimal point.
    decimal_comma: bool

    def error(self, cause: str) -> DataError:
        return _error(self.file, self.line, cause)

    def path(self, column: str) -> str:
        """From the file's own folder where it lies within that, and with forward slashes."""
        path, root = PurePosixPath(self.cells[column].replace("\\", "/")), self.file.parent
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    def number(self, column: str) -> float:
        cell = self.cells[column]
        try:
            value = float(cell.replace(",", ".") if self.decimal_comma else cell)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is '{cell}'. Write a plain number, such as 120.5.")
        return value


def read_rows(file: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows under the header, which names `columns` in any order and case, and maybe others."""
    lines = read_lines(file)
    start, delimiter, header = _header(file, lines, columns)
    wanted = [*columns, *(name for name in optional if name in header)]
    if wrong := [column for column in wanted if header.count(column) != 1]:
        raise _error(
            file,
            start + 1,
            f"the header lacks or repeats {', '.join(wrong)}. It must have {','.join(wanted)}.",
        )
    records = _records(file, lines[start + 1 :], start + 2, delimiter)
    for line, cells in records:
        if any(cells[len(header) :]):
            raise _error(
                file,
                line,
                f"there are more cells than the header's {len(header)}. Put quotes around a cell "
                f"that contains {delimiter!r}.",
            )
        named = dict(zip(header, cells, strict=False))
        yield Row(file, line, {name: named.get(name, "") for name in wanted}, delimiter != ",")


def _header(file: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that give the most of `columns`: a title may stand above them."""
    candidates = (
        (number, delimiter, [name.strip().strip('"').lower() for name in line.split(delimiter)])
        for number, line in enumerate(lines[:_MOST_TITLE_LINES] or [""])
        for delimiter in _DELIMITERS
    )
    number, delimiter, _ = max(candidates, key=lambda found: len({*columns} & {*found[2]}))
    _, cells = next(
        _records(file, lines[number : number + 1], number + 1, delimiter), (0, list[str]())
    )
    return number, delimiter, [name.lower() for name in cells]


def read_lines(file: Path) -> list[str]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}. Fix or remove it.") from error
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return io.StringIO(content.decode("utf-16" if wide else "utf-8-sig"), "").readlines()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _error(file, line, "the text is not UTF-8. Save it as 'CSV UTF-8'.") from error


def _records(
    file: Path, lines: list[str], first: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it begins."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise _error(file, line, f"this is not CSV ({error}). Check its quotes.") from error


def _error(file: Path, line: int, cause: str) -> DataError:
    return DataError(f"{file}, line {line}: {cause}")
