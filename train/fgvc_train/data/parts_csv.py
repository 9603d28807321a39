"""`parts.csv` in a data set's root: the user's own boxes around parts.

    path,part,x1,y1,x2,y2
    Wren/001.jpg,head,212,80,301,166

A path starts at the root, and corners are in pixels of the upright photo. A photo may lack any
part, or all. Part names are read in lower case.
"""

import unicodedata
from collections import defaultdict
from pathlib import Path

from fgvc_train.data.photos import Corners, Photo
from fgvc_train.data.spreadsheet import Row, read_rows
from fgvc_train.errors import DataError

# Each part costs a backbone.
MOST_PARTS = 4
_CORNERS = ("x1", "y1", "x2", "y2")


def with_listed_parts(root: Path, photos: tuple[Photo, ...], data: Path) -> tuple[Photo, ...]:
    """`photos` with the parts that the file lists, or as they are if there is no file."""
    files = sorted(path for path in root.iterdir() if path.name.lower() == "parts.csv")
    if not files or files[-1].samefile(data):
        return photos
    if files[-1].is_fifo():
        raise DataError(f"{files[-1]} is a named pipe. Put a file in its place, or remove it.")
    spellings: dict[str, list[str]] = defaultdict(list)
    for photo in photos:
        spellings[_folded(photo.path)].append(photo.path)

    parts: dict[str, dict[str, Corners]] = defaultdict(dict)
    names: set[str] = set()
    is_empty = True
    for row in read_rows(files[-1], ("path", "part", *_CORNERS)):
        if not any(row.cells[corner] for corner in _CORNERS):
            continue  # The part is hidden in this photo.
        is_empty, listed = False, row.path("path")
        if data.is_file() and _folded(listed) not in spellings and (root / listed).is_file():
            continue  # Of another list beside this one, such as train.csv beside test.csv.
        path, name = _photo_path(row, root, spellings), _folded(row.cells["part"])
        if not name:
            raise row.error("the part has no name. Give it one, such as head.")
        if name in parts[path]:
            raise row.error(f"{path} already has a box for '{name}'. Keep one of the two.")
        names.add(name)
        if len(names) > MOST_PARTS:
            raise row.error(
                f"the part '{name}' is new, but there can be at most {MOST_PARTS} parts, and the "
                f"file already has {', '.join(sorted(names - {name}))}. Check its spelling, or "
                "remove a part."
            )
        parts[path][name] = _box(row)
    if is_empty:
        raise DataError(f"{files[-1]} lists no box. Add a row for each, or remove the file.")
    return tuple(photo.model_copy(update={"parts": parts[photo.path]}) for photo in photos)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _photo_path(row: Row, root: Path, spellings: dict[str, list[str]]) -> str:
    path = row.path("path")
    matches = spellings.get(_folded(path), [])
    if path in matches:
        return path
    if len(matches) > 1:
        raise row.error(f"'{path}' could be {' or '.join(matches)}. Use the exact letter case.")
    if not matches:
        raise row.error(
            f"there is no photo '{path}' among the labelled ones. Write its path relative to "
            f"{root}, or remove the row."
        )
    return matches[0]


def _box(row: Row) -> Corners:
    x1, y1, x2, y2 = (row.number(corner) for corner in _CORNERS)
    if min(x2 - x1, y2 - y1) <= 1:
        raise row.error(
            f"the box from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) must be more than one pixel wide "
            "and high. Give its top left and bottom right corners in pixels, not sizes or "
            "fractions."
        )
    return x1, y1, x2, y2
