"""The names of a checkpoint's outputs."""

import unicodedata
from importlib.resources import files
from pathlib import Path

from fgvc_train.data.official import readable
from fgvc_train.data.spelling import first_twins
from fgvc_train.data.spreadsheet import read_lines
from fgvc_train.errors import DataError


def benchmark_labels(dataset: str, by_folder: bool) -> tuple[str, ...]:
    """In the set's own order or, as the official Cross-X code has it, that of its class folders."""
    lines = (files(__package__) / "classes" / f"{dataset}.txt").read_text("utf-8").splitlines()
    if dataset == "nabirds":  # Its folders are its ids, so that 1000 sorts before 295.
        names = dict(line.split(" ", 1) for line in lines)
    else:
        names = {line.replace("/", ""): line for line in lines}
    plain = readable(names)
    return tuple(plain[folder] for folder in (sorted(plain) if by_folder else plain))


def listed_labels(file: Path) -> tuple[str, ...]:
    labels = [unicodedata.normalize("NFC", line.strip()) for line in read_lines(file)]
    labels = list(filter(None, labels))
    if twins := first_twins(labels):
        raise DataError(
            f"{file} lists {twins[0]!r} more than once, the second time as {twins[1]!r}. Give each "
            "class one line, and tell classes apart by more than case and spaces."
        )
    return tuple(labels)
