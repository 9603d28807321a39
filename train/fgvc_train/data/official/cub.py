"""CUB-200-2011 and NABirds, which share a layout. Their keypoints give head and body boxes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from fgvc_train.data.official import lines, read_boxes, readable, table
from fgvc_train.data.photos import Corners, Photo, PhotoSet

Point = tuple[float, float]

# By the last word of a keypoint's name, so that "left eye" and "right eye" are both "eye".
_GROUPS = {
    "head": {"beak", "bill", "crown", "forehead", "eye", "nape", "throat"},
    "body": {"back", "belly", "breast", "leg", "wing", "tail"},
}
_BORDER = 0.15  # of the part's longer side
_SMALLEST = 0.15  # of the bird's longer side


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


def _corners(row: str) -> Corners:
    x, y, width, height = map(float, row.split())
    return x, y, x + width, y + height


def part_boxes(visible: Mapping[str, Point], bird: Corners | None) -> dict[str, Corners]:
    """A box for each part with two visible points or more. It may reach past the photo's edge."""
    boxes = {}
    for part, words in _GROUPS.items():
        points = [point for name, point in visible.items() if name.lower().split()[-1] in words]
        if len(points) < 2:
            continue
        x1, y1, x2, y2 = tight = _around(points)
        border = _BORDER * _longer_side(tight)
        smallest = _SMALLEST * _longer_side(bird or _around(visible.values()))
        across, down = (max(border, (smallest - side) / 2) for side in (x2 - x1, y2 - y1))
        boxes[part] = x1 - across, y1 - down, x2 + across, y2 + down
    return boxes


def _around(points: Iterable[Point]) -> Corners:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _longer_side(box: Corners) -> float:
    return max(box[2] - box[0], box[3] - box[1])
