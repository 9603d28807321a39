"""Boxes for a bird's head and body, from its keypoints."""

from collections.abc import Iterable, Mapping

from fgvc_train.data.photos import Box

Point = tuple[float, float]

# By the last word of a keypoint's name, so that "left eye" and "right eye" are both "eye".
_GROUPS = {
    "head": {"beak", "bill", "crown", "forehead", "eye", "nape", "throat"},
    "body": {"back", "belly", "breast", "leg", "wing", "tail"},
}
_BORDER = 0.15  # of the part's longer side
_SMALLEST = 0.15  # of the bird's longer side


def part_boxes(visible: Mapping[str, Point], bird: Box | None) -> dict[str, Box]:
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


def _around(points: Iterable[Point]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _longer_side(box: Box) -> float:
    return max(box[2] - box[0], box[3] - box[1])
