"""Class folders: `CLASS/**/photo`, directly or below `train/`, `val/` and `test/`."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fgvc_train.data.photos import SPLIT_NAMES, Photo, PhotoSet, Skipped, Split
from fgvc_train.errors import DataError

_LEFT_BY_SYSTEMS = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}

Found = Iterator[Photo | Skipped]


def read(root: Path) -> PhotoSet:
    folders = _subfolders(root)
    splits = {name: split for name in folders if (split := SPLIT_NAMES.get(name.lower()))}
    if [*splits.values()] == ["train"] and len(folders) > 1:
        (train,) = splits
        if not _subfolders(root / train):
            return PhotoSet.of(root, _classes(root, "", "train"))
        raise DataError(
            f"In {root}, '{train}' could be one class among the folders beside it, or the training "
            f"split. If it is the split, name {root / train}. If it is a class, rename its folder."
        )
    if "train" in splits.values() or (folders and len(splits) == len(folders)):
        return PhotoSet.of(root, _splits(root, splits))
    return PhotoSet.of(root, _classes(root, "", "train"))


def _splits(root: Path, splits: dict[str, Split]) -> Found:
    for entry in _entries(root):
        if entry.name in splits:
            yield from _classes(root, f"{entry.name}/", splits[entry.name])
        elif _is_folder(entry) and _is_visible(entry.name):
            yield Skipped(_printable(entry.name), "It is not in train/, val/ or test/.")


def _classes(root: Path, parent: str, split: Split) -> Found:
    for entry in _entries(root / parent):
        path = parent + entry.name
        if not _is_visible(entry.name):
            yield _hidden(path)
        elif _is_folder(entry):
            # macOS stores accents as separate characters; the same name must be the same class.
            label = unicodedata.normalize("NFC", entry.name)
            found = list(_files(root, path, label, split, frozenset({root})))
            yield from found or [Skipped(_printable(path), "The folder is empty.")]
        elif entry.name.lower() != "parts.csv":
            yield Skipped(_printable(path), "It is in no class's folder.")


def _files(root: Path, folder: str, label: str, split: Split, ancestors: frozenset[Path]) -> Found:
    """Follows links, but not round in a circle."""
    real = (root / folder).resolve()
    if real in ancestors:
        return
    try:
        entries = _entries(real)
    except OSError as error:
        yield Skipped(_printable(folder), f"The folder cannot be read: {error.strerror}.")
        return
    for entry in entries:
        path = f"{folder}/{entry.name}"
        if not _is_visible(entry.name):
            yield _hidden(path)
        elif _is_folder(entry):
            yield from _files(root, path, label, split, ancestors | {real})
        elif path != _printable(path):
            yield Skipped(_printable(path), "Its name is not UTF-8. Rename it.")
        else:
            yield Photo(path=path, label=label, split=split)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[str]:
    return [e.name for e in _entries(folder) if _is_folder(e) and _is_visible(e.name)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads nowhere counts as a file, which screening then reports."""
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LEFT_BY_SYSTEMS


def _hidden(path: str) -> Skipped:
    return Skipped(_printable(path), "It is hidden, or the system's own.")


def _printable(path: str) -> str:
    return path.encode(errors="replace").decode()
