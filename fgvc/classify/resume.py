"""Reading a results file for `--resume`, after a killed job or an edit in a spreadsheet."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from fgvc._support.tables import csv_head
from fgvc.bundle.manifest import Precision
from fgvc.errors import FgvcError

logger = logging.getLogger(__name__)

Row = dict[str, Any]

# These options add a column that holds their value.
_RECORDED = {"--box": "box", "--no-cascade": "cascade"}
_OPTIONS = {"--top-k": r"(label|probability)_\d+", "--overlays": "overlay", **_RECORDED}
_SAVE_AGAIN = "Save it as 'CSV UTF-8' with commas"
_FOREIGN_ROW = "holds a row that this command did not write", "Remove that row"


class ExistingRows:
    """Iterates over the file's rows, without changing the file.

    Afterwards, `columns` holds its header, `variants` the variants that gave its answers, `top_k`
    the number of classes in a JSON Lines row, and `fragment` the bytes of an incomplete last row.
    """

    def __init__(self, path: Path, columns: list[str], source: Mapping[str, Any], cwd: str) -> None:
        """`source` is what every row must hold, and `cwd` is this job's working folder."""
        self._path, self._source, self._folders = path, source, {cwd}
        self.columns, self.fragment, self._was_edited = columns, b"", False
        self.variants: set[str] = set()
        self.top_k: int | None = None
        self._line, self._lines = 0, list[str]()  # of the row that is being read

    def __iter__(self) -> Iterator[Row]:
        with self._path.open("rb") as file:
            head = csv_head(self.columns)
            is_csv, start = self._path.suffix.lower() == ".csv", file.read(len(head))
        if is_csv and len(start) < len(head) and head.startswith(start):
            self.fragment = start
            return
        self._was_edited = is_csv and start != head
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as text:
            for row in (self._csv_rows if is_csv else self._json_rows)(self._tracked(text)):
                self._check(row)
                self._note_variant(row)
                self._folders.add(row["relative_to"] or "")
                yield row

    def _tracked(self, lines: Iterable[str]) -> Iterator[str]:
        for self._line, line in enumerate(lines, 1):
            if line.endswith(("\n", "\r")) and re.search("[\udc80-\udcff]", line):
                raise self._error("is not UTF-8", _SAVE_AGAIN)
            self._lines.append(line)
            yield line

    def _json_rows(self, lines: Iterable[str]) -> Iterator[Row]:
        for line in filter(str.strip, lines):
            self._lines = [line]
            try:
                row = json.loads(line)
            except ValueError:
                if self._ends_in_newline() or not '{"path": '.startswith(line[:9]):
                    raise self._error(*_FOREIGN_ROW) from None
                self._drop()
            else:
                if not isinstance(row, dict) or "relative_to" not in row:
                    raise self._error(*_FOREIGN_ROW)
                if isinstance(row.get("predictions"), list):
                    self.top_k = len(row["predictions"])
                yield row

    def _csv_rows(self, lines: Iterable[str]) -> Iterator[Row]:
        reader = csv.reader(lines, strict=True)
        try:
            self._take_header([name.strip().lower() for name in next(reader, [])])
            self._lines.clear()
            for cells in reader:
                # Some spreadsheets leave out the empty cells at a row's end.
                row = dict.fromkeys(self.columns, "") | dict(zip(self.columns, cells, strict=False))
                if any(map(str.strip, cells)):
                    if self._ends_in_newline() or not self._is_truncated(row):
                        yield row
                    else:
                        self._drop()
                self._lines.clear()
        except csv.Error as error:
            # A write may have stopped in a quoted cell, even just after a line break in it.
            if "end of data" not in str(error) or len(self._lines) > 2:
                raise self._error(f"is not CSV ({error})", "Check its quotes") from error
            self._drop()

    def _take_header(self, header: list[str]) -> None:
        """The user's own columns may stand among ours, in any order."""
        if "path" not in header:
            if re.search(r"\bpath\W?[;\t]", "".join(self._lines)):
                raise self._error("is separated by semicolons or tabs", _SAVE_AGAIN)
            cause = "is not the header that this command writes"
            raise self._error(cause, "Make its header the first line")
        for option, pattern in _OPTIONS.items():
            differing = set(header) ^ set(self.columns)
            if "relative_to" in header and any(re.fullmatch(pattern, name) for name in differing):
                raise self._other_option(option)
        wrong = [name for name in self.columns if header.count(name) != 1]
        if wrong == ["stage", "variant"]:
            raise self._error(
                "has no variant column, because an earlier fgvc wrote the file",
                "Add the columns stage and variant, and fill in each row's variant",
            )
        if wrong:
            cause = f"has the wrong columns: it lacks or repeats {', '.join(wrong)}"
            raise self._error(cause, "Restore its header")
        self.columns = header

    def _ends_in_newline(self) -> bool:
        return self._lines[-1].endswith(("\n", "\r"))

    def _is_truncated(self, row: Row) -> bool:
        """A spreadsheet may leave out the last line break, so its absence alone tells nothing."""
        if any(
            row[name] != value and value.startswith(row[name])
            for name, value in self._source.items()
        ):
            return True
        if "overlay" in row and not row["error"] and not row["overlay"].endswith(".jpg"):
            return True
        folder = row["relative_to"]
        if Path(row["path"]).is_absolute() or (folder and Path(folder, row["path"]).exists()):
            return False
        folder = re.sub("[\udc80-\udcff]+$", "", folder)  # the first bytes of a character
        return any(known != folder and known.startswith(folder) for known in self._folders)

    def _drop(self) -> None:
        if self._was_edited:  # Then it may be the user's own text.
            raise self._error("is not a complete row", "Remove it")
        self.fragment = "".join(self._lines).encode(errors="surrogateescape")
        logger.warning(
            "The last row of %s was incomplete, and is removed: %a",
            self._path,
            "".join(self._lines),
        )

    def _check(self, row: Row) -> None:
        if not all(isinstance(row.get(name), str) and row[name] for name in ("path", "version")):
            raise self._error(*_FOREIGN_ROW)
        theirs, ours = row["version"], self._source["version"]
        if theirs != ours:
            if _is_number(ours) and _is_number(theirs):
                cause = f"has the version {theirs!r}, as if a spreadsheet took {ours} for a number"
                raise self._error(cause, f"If it is this model's, write {ours} there as text")
            cause = f"comes from the model version {theirs!r}, not {ours!r}"
            raise self._error(cause, "Resume with the same bundle and options")
        for option, name in _RECORDED.items():
            if row.get(name) != self._source.get(name):
                raise self._other_option(option)

    def _note_variant(self, row: Row) -> None:
        if row.get("variant") in (known := get_args(Precision)):
            self.variants.add(row["variant"])
        elif not row.get("error"):
            cause = "does not say which variant gave its answer"
            raise self._error(cause, f"Set its variant to {' or '.join(known)}")

    def _other_option(self, option: str) -> FgvcError:
        return self._error(f"was written with a different {option}", "Use the same options")

    def _error(self, cause: str, remedy: str) -> FgvcError:
        return FgvcError(
            f"{self._path} cannot be resumed, because line {max(1, self._line)} {cause}. "
            f"{remedy}, or choose another --out. The file was not changed."
        )


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[\d.,]+(e[+-]?\d+)?", text, re.IGNORECASE))
