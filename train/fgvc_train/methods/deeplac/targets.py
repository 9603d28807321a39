"""The boxes that the localiser learns: those that people marked, or a classifier's own."""

from collections.abc import Iterable, Sequence
from math import nan

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fgvc_train.backbones import Backbone
from fgvc_train.data import Photo
from fgvc_train.data.feed import Batch
from fgvc_train.methods.deeplac.geometry import corners, into_photo
from fgvc_train.methods.plain import activation_map

# Not "body" and "head": an activation map knows no anatomy.
ACTIVATION_PARTS = ("object", "detail")
_THRESHOLD = 0.3
# Maps are enlarged to this side, or boxes would have only a few sizes and places.
_MAP_SIDE = 56


def marked_boxes(photos: Sequence[Photo], parts: Sequence[str]) -> Tensor:
    """[N,P,4], in each photo's pixels."""
    return torch.tensor([[photo.parts.get(part, (nan,) * 4) for part in parts] for photo in photos])


def activation_boxes(batches: Iterable[Batch], backbone: Backbone, head: nn.Linear) -> Tensor:
    """[N,2,4], in each photo's pixels: where the classifier sees the photo's true class."""
    boxes = []
    for batch in batches:
        maps = activation_map(backbone(batch.images).map, head.weight, batch.labels)
        maps = F.interpolate(maps.unsqueeze(1), _MAP_SIDE, mode="bicubic").squeeze(1)
        in_view = torch.stack([object_and_detail(map_) for map_ in maps.cpu()])
        boxes.append(into_photo(in_view, batch.transforms.cpu()))
    return torch.cat(boxes)


def object_and_detail(map_: Tensor) -> Tensor:
    """[2,4] in 0..1: the active region that holds the peak, and a square on the peak."""
    side = len(map_)
    row, column = divmod(int(map_.argmax()), side)
    active = map_ - map_.min() >= _THRESHOLD * (map_.max() - map_.min())
    _, regions, extents, _ = cv2.connectedComponentsWithStats(active.numpy().astype(np.uint8))
    left, top, width, height = extents[regions[row, column], :4].tolist()
    whole = torch.tensor([left, top, left + width, top + height])
    detail = corners(torch.tensor([column, row]) + 0.5, torch.tensor(max(width, height) / 2))
    return torch.stack([whole, detail]) / side
