"""Class folders: `CLASS/**/photo`, directly or below `train/`, `val/` and `test/`."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fgvc._support.walking import HIDDEN, entries, is_visible, printable, walk
from fgvc_train.data.photos import SPLIT_NAMES, Photo, PhotoSet, Skipped, Split
from fgvc_train.errors import DataError

Found = Iterator[Photo | Skipped]


def read(root: Path) -> PhotoSet:
    folders = _subfolders(root)
    splits = {name: split for name in folders if (split := SPLIT_NAMES.get(name.lower()))}
    if [*splits.values()] == ["train"] and len(folders) > 1:
        (train,) = splits
        if not _subfolders(root / train):
            return PhotoSet.of(root, _unsplit(root))
        raise DataError(
            f"In {root}, '{train}' could be one class among the folders beside it, or the training "
            f"split. If it is the split, pass {root / train} as --data. If it is a class, rename "
            "its folder."
        )
    if "train" in splits.values() or (folders and len(splits) == len(folders)):
        return PhotoSet.of(root, _splits(root, splits))
    return PhotoSet.of(root, _unsplit(root))


def _unsplit(root: Path) -> Found:
    return _classes(root, "", "train", _class_folders(root))


def _splits(root: Path, splits: dict[str, Split]) -> Found:
    tops = _class_folders(*(root / name for name in splits))
    for name, is_folder in entries(root):
        if name in splits:
            yield from _classes(root, f"{name}/", splits[name], tops)
        elif is_folder and is_visible(name):
            yield Skipped(printable(name), "It is not in train/, val/ or test/.")


def _classes(root: Path, parent: str, split: Split, tops: set[Path]) -> Found:
    for name, is_folder in entries(root / parent):
        path = parent + name
        if not is_visible(name):
            yield Skipped(printable(path), HIDDEN)
        elif is_folder:
            # macOS stores accents as separate characters; the same name must be the same class.
            found = list(_files(root, path, unicodedata.normalize("NFC", name), split, tops))
            yield from found or [Skipped(printable(path), "The folder is empty.")]
        elif name.lower() != "parts.csv":
            yield Skipped(printable(path), "It is not inside a class folder.")


def _files(root: Path, folder: str, label: str, split: Split, tops: set[Path]) -> Found:
    # Each class starts afresh, so that a folder which two of them link to shows as a conflict.
    for path, problem in walk(root, folder, tops, {root}):
        if problem or path != printable(path):
            yield Skipped(printable(path), problem or "Its name is not UTF-8. Rename it.")
        else:
            yield Photo(path=path, label=label, split=split)


def _class_folders(*parents: Path) -> set[Path]:
    return {(parent / name).resolve() for parent in parents for name in _subfolders(parent)}


def _subfolders(folder: Path) -> list[str]:
    return [name for name, is_folder in entries(folder) if is_folder and is_visible(name)]
