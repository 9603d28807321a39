"""Class folders: `CLASS/**/photo`, directly or below `train/`, `val/` and `test/`."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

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
    for folder in _subfolders(parent):
        # macOS stores accents as separate characters; the same name must be the same class.
        label = unicodedata.normalize("NFC", folder.name)
        for path in _files(folder, ancestors=frozenset({root})):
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
