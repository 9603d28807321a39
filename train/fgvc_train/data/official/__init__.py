"""The five benchmark sets in their official layouts, with readable class names."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from fgvc_train.data.photos import Corners, PhotoSet
from fgvc_train.errors import DataError

K = TypeVar("K")

# Each module's `recognises(root)` looks for its lists, and `read(root)` follows them.
_LAYOUTS = {
    "cub": "CUB or NABirds",
    "cars": "Stanford Cars",
    "aircraft": "FGVC-Aircraft",
    "dogs": "Stanford Dogs",
}
_NUMBER = re.compile(r"^(\d+\.|n\d{8}-)")
# Where the sets' archives unpack to.
_INNER_FOLDERS = ("", "CUB_200_2011", "nabirds", "data", "fgvc-aircraft-2013b/data")


def read_official(folder: Path) -> PhotoSet | None:
    for inner in _INNER_FOLDERS:
        for module, name in _LAYOUTS.items():
            layout, root = import_module(f"{__name__}.{module}"), folder / inner
            if not layout.recognises(root):
                continue
            try:
                photos: PhotoSet = layout.read(root)
            except (FileNotFoundError, LookupError, ValueError) as error:
                cause = f"there is no entry for {error}" if isinstance(error, KeyError) else error
                raise DataError(
                    f"{root} looks like {name}, but its annotation files are incomplete: {cause}. "
                    "Unpack it again."
                ) from error
            return photos
    return None


def lines(path: Path) -> Iterator[str]:
    return filter(None, map(str.strip, path.read_text(encoding="utf-8-sig").splitlines()))


def table(path: Path) -> dict[str, str]:
    """Id -> the rest of its line."""
    return dict(line.split(maxsplit=1) for line in lines(path))


def read_boxes(path: Path, corners: Callable[[str], Corners]) -> dict[str, Corners]:
    """By image id. A copy of a set may come without them."""
    return {image: corners(row) for image, row in table(path).items()} if path.is_file() else {}


def readable(names: Mapping[K, str]) -> dict[K, str]:
    """`001.Black_footed_Albatross` -> `Black footed Albatross`, but no two classes merge."""
    plain = {k: re.sub(r"[ _]+", " ", _NUMBER.sub("", n)) for k, n in names.items()}
    if len(set(plain.values())) < len(set(names.values())):
        plain = dict(names)
    uses = Counter(plain.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in plain.items()}
