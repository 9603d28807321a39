"""CUB-200-2011, and NABirds, which took over its layout."""

from collections import defaultdict
from pathlib import Path

from fgvc_train.data.official import lines, read_boxes, readable, table
from fgvc_train.data.official.keypoints import Point, part_boxes
from fgvc_train.data.photos import Box, Photo, PhotoSet


def recognises(root: Path) -> bool:
    return (root / "images.txt").is_file() and (root / "images").is_dir()


def read(root: Path) -> PhotoSet:
    classes, listed = table(root / "image_class_labels.txt"), table(root / "classes.txt")
    # NABirds also lists the groups above its classes.
    names = readable({key: listed[key] for key in set(classes.values())})
    is_training = table(root / "train_test_split.txt")
    boxes = read_boxes(root / "bounding_boxes.txt", _corners)
    keypoints = _visible_keypoints(root / "parts")
    photos = (
        Photo(
            path=f"images/{path}",
            label=names[classes[image]],
            split="train" if int(is_training[image]) else "test",
            box=boxes.get(image),
            parts=part_boxes(keypoints.get(image, {}), boxes.get(image)),
        )
        for image, path in table(root / "images.txt").items()
    )
    return PhotoSet.of(root, photos)


def _visible_keypoints(folder: Path) -> dict[str, dict[str, Point]]:
    """Image id -> keypoint name -> place. Many copies of CUB come without them."""
    locations = folder / "part_locs.txt"
    if not locations.is_file():
        return {}
    names = table(folder / "parts.txt")
    keypoints: dict[str, dict[str, Point]] = defaultdict(dict)
    for image, keypoint, x, y, visible in map(str.split, lines(locations)):
        if float(visible):
            keypoints[image][names[keypoint]] = float(x), float(y)
    return keypoints


def _corners(row: str) -> Box:
    x, y, width, height = map(float, row.split())
    return x, y, x + width, y + height
