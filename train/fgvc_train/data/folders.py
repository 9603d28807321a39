"""Class folders: `CLASS/**/photo`, directly or below `train/`, `val/` and `test/`."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from fgvc_train.data.photos import Photo, Split
from fgvc_train.errors import DataError

logger = logging.getLogger(__name__)

_SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_LEFT_BY_SYSTEMS = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def read(root: Path) -> tuple[Photo, ...]:
    folders = _subfolders(root)
    splits = {folder: _SPLIT_NAMES.get(folder.name.lower()) for folder in folders}
    if "train" not in splits.values():
        if folders and all(splits.values()):
            raise DataError(
                f"{root} has {' and '.join(folder.name for folder in folders)} but no train "
                "folder. Add one, or name the folder that holds the class folders."
            )
        return tuple(_classes(root, root, "train"))
    if others := [folder.name for folder, split in splits.items() if split is None]:
        logger.warning("Left out, as not in train/, val/ or test/: %s", ", ".join(others))
    return tuple(
        photo
        for folder, split in splits.items()
        if split
        for photo in _classes(root, folder, split)
    )


def _classes(root: Path, parent: Path, split: Split) -> Iterator[Photo]:
    suffixes = Image.registered_extensions()
    if loose := [p.name for p in _visible(parent) if p.is_file() and p.suffix.lower() in suffixes]:
        logger.warning(
            "Left out, as in no class's folder: %d photo(s) such as %s",
            len(loose),
            parent / loose[0],
        )
    for folder in _subfolders(parent):
        # macOS stores accents as separate characters; the same name must be the same class.
        label = unicodedata.normalize("NFC", folder.name)
        paths = list(_files(folder, ancestors=frozenset({root})))
        if not paths:
            logger.warning("Left out, as it is empty: %s", folder)
        for path in paths:
            relative = path.relative_to(root).as_posix()
            if relative != relative.encode(errors="replace").decode():
                raise DataError(f"The name {os.fsencode(path)!r} is not UTF-8. Rename it.")
            yield Photo(path=relative, label=label, split=split)


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Follows links, but not round in a circle."""
    real = folder.resolve()
    if real not in ancestors:
        for entry in _visible(folder):
            yield from _files(entry, ancestors | {real}) if entry.is_dir() else [entry]


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _visible(folder) if entry.is_dir()]


def _visible(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _LEFT_BY_SYSTEMS
    )
