"""FGVC-Aircraft, by variant. As is usual, its `train` and `val` lists are both trained on."""

from pathlib import Path

from fgvc_train.data.official import read_boxes, table
from fgvc_train.data.photos import Corners, Photo, PhotoSet, Split

# Each photo ends in a strip with its photographer's name, which could give a class away.
_BANNER = 20
_LISTS: dict[Split, str] = {"train": "trainval", "test": "test"}


def recognises(root: Path) -> bool:
    return (root / "variants.txt").is_file() and (root / "images").is_dir()


def read(root: Path) -> PhotoSet:
    boxes = read_boxes(root / "images_box.txt", _corners)
    photos = (
        Photo(path=f"images/{image}.jpg", label=variant, split=split, box=boxes.get(image))
        for split, name in _LISTS.items()
        for image, variant in table(root / f"images_variant_{name}.txt").items()
    )
    return PhotoSet.of(root, photos, _BANNER)


def _corners(row: str) -> Corners:
    x1, y1, x2, y2 = map(float, row.split())
    return x1 - 1, y1 - 1, x2, y2
