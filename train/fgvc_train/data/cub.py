"""CUB-200-2011 in its official layout."""

import re
from collections import defaultdict
from pathlib import Path

from fgvc_train.data.keypoints import Point, part_boxes
from fgvc_train.data.photos import Box, Photo
from fgvc_train.errors import DataError


def recognises(root: Path) -> bool:
    return (root / "images.txt").is_file() and (root / "images").is_dir()


def read(root: Path) -> tuple[Photo, ...]:
    try:
        names = _readable(_table(root / "classes.txt"))
        classes = _table(root / "image_class_labels.txt")
        is_training = _table(root / "train_test_split.txt")
        box_file = root / "bounding_boxes.txt"
        rows = _table(box_file) if box_file.is_file() else {}
        boxes = {image: _corners(row) for image, row in rows.items()}
        keypoints = _visible_keypoints(root / "parts")
        return tuple(
            Photo(
                path=f"images/{path}",
                label=names[classes[image]],
                split="train" if int(is_training[image]) else "test",
                box=boxes.get(image),
                parts=part_boxes(keypoints.get(image, {}), boxes.get(image)),
            )
            for image, path in _table(root / "images.txt").items()
        )
    except (FileNotFoundError, KeyError, ValueError) as error:
        cause = f"a list has no row for the id {error}" if isinstance(error, KeyError) else error
        raise DataError(
            f"{root} looks like CUB, but its lists are incomplete: {cause}. Unpack it again."
        ) from error


def _table(path: Path) -> dict[str, str]:
    """Id -> the rest of its line."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())


def _visible_keypoints(folder: Path) -> dict[str, dict[str, Point]]:
    """Image id -> keypoint name -> place. Many copies of CUB come without them."""
    locations = folder / "part_locs.txt"
    if not locations.is_file():
        return {}
    names = _table(folder / "parts.txt")
    keypoints: dict[str, dict[str, Point]] = defaultdict(dict)
    lines = locations.read_text(encoding="utf-8-sig").splitlines()
    for image, keypoint, x, y, visible in filter(None, map(str.split, lines)):
        if float(visible):
            keypoints[image][names[keypoint]] = float(x), float(y)
    return keypoints


def _readable(names: dict[str, str]) -> dict[str, str]:
    """`001.Black_footed_Albatross` -> `Black footed Albatross`, unless classes would merge."""
    plain = {key: re.sub(r"^\d+\.", "", name).replace("_", " ") for key, name in names.items()}
    return plain if len(set(plain.values())) == len(set(names.values())) else names


def _corners(row: str) -> Box:
    x, y, width, height = map(float, row.split())
    return x, y, x + width, y + height
