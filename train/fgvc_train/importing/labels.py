"""The names of a checkpoint's outputs."""

import unicodedata
from collections import Counter
from importlib.resources import files
from pathlib import Path

from fgvc_train.data.official import readable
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
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise DataError(f"{file} lists '{repeated[0]}' more than once. Give each class one line.")
    return tuple(labels)
