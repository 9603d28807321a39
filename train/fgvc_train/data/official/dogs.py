"""Stanford Dogs."""

from pathlib import Path

from fgvc_train.data.official import readable
from fgvc_train.data.official.matlab import variables
from fgvc_train.data.photos import Photo, PhotoSet, Split

_SPLITS: tuple[Split, ...] = ("train", "test")


def recognises(root: Path) -> bool:
    return _lists(root) is not None and (root / "Images").is_dir()


def read(root: Path) -> PhotoSet:
    listed = [
        (path, path.partition("/")[0], split)
        for split in _SPLITS
        for path in variables((_lists(root) or root) / f"{split}_list.mat")["file_list"]
    ]
    names = readable({folder: folder for _, folder, _ in listed})
    photos = (
        Photo(path=f"Images/{path}", label=names[f], split=split) for path, f, split in listed
    )
    return PhotoSet.of(root, photos)


def _lists(root: Path) -> Path | None:
    return next((f for f in (root, root / "lists") if (f / "train_list.mat").is_file()), None)
