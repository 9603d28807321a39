"""A CSV of `path,label[,split]`. Paths start at the file's own folder, unless they are absolute."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fgvc_train.data.photos import SPLIT_NAMES, Photo, PhotoSet, Skipped
from fgvc_train.data.spelling import spelling_key
from fgvc_train.data.spreadsheet import read_rows


def read(file: Path) -> PhotoSet:
    # In the order of class folders, so that sorting the rows does not change a run.
    return PhotoSet.of(file.parent, sorted(_rows(file), key=lambda row: row.path.split("/")))


def _rows(file: Path) -> Iterator[Photo | Skipped]:
    spellings: dict[str, tuple[str, int]] = {}
    listed: set[tuple[str, str, str]] = set()
    for row in read_rows(file, ("path", "label"), optional=("split",)):
        if not row.cells["path"]:
            raise row.error("the path is empty. Fill it in, or remove the row.")
        path, label = row.path("path"), unicodedata.normalize("NFC", row.cells["label"])
        if not label:
            yield Skipped(path, "It has no label.")
            continue
        first, line = spellings.setdefault(spelling_key(label), (label, row.line))
        if label != first:
            raise row.error(
                f"the label {label!r} is nearly the same as {first!r} on line {line}. If they are "
                "one class, spell them the same. If not, make them differ by more than letter "
                "case and spaces."
            )
        split = SPLIT_NAMES.get(row.cells.get("split", "train").lower())
        if split is None:
            raise row.error(f"the split is '{row.cells['split']}'. Write train, val or test.")
        if (path, label, split) in listed:
            yield Skipped(path, "It is listed twice, and is used only once.")
        else:
            listed.add((path, label, split))
            yield Photo(path=path, label=label, split=split)
