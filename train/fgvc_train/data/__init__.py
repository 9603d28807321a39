"""Labelled photos on disk: recognising their layout, checking them, and splitting them."""

from collections import Counter
from pathlib import Path

from fgvc_train.data import cub, folders
from fgvc_train.data.parts_csv import with_listed_parts
from fgvc_train.data.photos import Photo, PhotoSet
from fgvc_train.data.screening import screen
from fgvc_train.data.split import hold_out, without_leaks
from fgvc_train.errors import DataError

__all__ = ["Photo", "PhotoSet", "find_photos", "prepare_photos"]


def find_photos(root: Path) -> PhotoSet:
    """All that `root` lists or holds, unchecked and with the splits that it came with."""
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise DataError(f"{root} {cause}. Name a folder that holds one folder of photos per class.")
    root = root.resolve()
    photos = (cub if cub.recognises(root) else folders).read(root)
    return PhotoSet(root=root, photos=with_listed_parts(root, photos))


def prepare_photos(root: Path, val_fraction: float, seed: int) -> PhotoSet:
    """The readable photos under `root`, with a validation split."""
    found = screen(find_photos(root))
    if len(found.labels) < 2:
        raise DataError(
            f"Training needs two classes or more, but {root} has {len(found.labels)} with "
            "readable photos. Put each class's photos in its own folder, as in DIR/CLASS/photo.jpg."
        )
    if strangers := Counter(p.label for p in found.photos).keys() - set(found.labels):
        raise DataError(
            f"These classes have validation or test photos but no training photos: "
            f"{', '.join(sorted(strangers))}. Give their folders the same names as in train/."
        )
    found = without_leaks(found)
    return found if found.split("val") else hold_out(found, val_fraction, seed)
