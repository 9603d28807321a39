"""CUB-200-2011 in its official layout."""

import re
from pathlib import Path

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
        boxes = _table(box_file) if box_file.is_file() else {}
        return tuple(
            Photo(
                path=f"images/{path}",
                label=names[classes[image]],
                split="train" if int(is_training[image]) else "test",
                box=_corners(boxes[image]) if image in boxes else None,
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


def _readable(names: dict[str, str]) -> dict[str, str]:
    """`001.Black_footed_Albatross` -> `Black footed Albatross`, unless classes would merge."""
    plain = {key: re.sub(r"^\d+\.", "", name).replace("_", " ") for key, name in names.items()}
    return plain if len(set(plain.values())) == len(set(names.values())) else names


def _corners(row: str) -> Box:
    x, y, width, height = map(float, row.split())
    return x, y, x + width, y + height
