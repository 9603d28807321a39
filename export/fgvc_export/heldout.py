"""The photos that export checks on, and the training model's own results on them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fgvc.agreement import Outputs
from fgvc.colour import Pixels
from fgvc.files import sha256
from fgvc.images import decode
from fgvc.manifest import PAIR_GRAPH
from fgvc.runtimes.base import concatenate
from fgvc_train.augment import plain_view, random_view
from fgvc_train.data import Photo, PhotoSet, find_photos
from fgvc_train.data.screening import screen
from fgvc_train.device import choose_device
from fgvc_train.errors import DataError
from fgvc_train.methods.base import Method, Tensors
from fgvc_train.progress import progress_bar
from fgvc_train.run import Run

MOST_PHOTOS = 256
MOST_VIEWS = 1024
_VIEWS_EACH = 6
_BATCH = 8


class HeldOut(NamedTuple):
    pixels: Pixels  # [N,S,S,3]
    labels: NDArray[np.int64]


class Reference(NamedTuple):
    inputs: Sequence[Pixels]  # one batch for each input of a graph
    labels: NDArray[np.int64]
    outputs: Outputs


def held_out_photos(run: Run, data: Path | None) -> HeldOut:
    photos, frame = _find(run, data, MOST_PHOTOS), run.config.preprocessing.frame
    pixels = [decode(photos.root / photo.path, frame).pixels for photo in photos.photos]
    labels = [run.config.labels.index(photo.label) for photo in photos.photos]
    return HeldOut(np.stack(pixels), np.array(labels))


def held_out_views(run: Run, data: Path | None) -> Iterator[tuple[Pixels, int]]:
    """Each photo as it is served and in some random training views, with its label."""
    photos, config = _find(run, data, MOST_VIEWS), run.config
    count, random = min(MOST_VIEWS // len(photos.photos), _VIEWS_EACH), np.random.default_rng(0)
    with progress_bar() as bar:
        for photo in bar.track(photos.photos, description="Judging accuracy"):
            path = photos.root / photo.path
            views = [plain_view(path, config.preprocessing)]
            views += [random_view(path, config, random) for _ in range(count - 1)]
            yield np.stack([view.pixels for view in views]), config.labels.index(photo.label)


def _find(run: Run, data: Path | None, most: int) -> PhotoSet:
    """The run's validation photos or, if `data` holds others, those outside its test split."""
    own = run.photos()
    validation = _spread(own.holding(own.split("val")), most)
    if data is None:
        if not _all_present(validation):
            raise DataError(
                f"The run's held-out photos are gone from {own.root}, or changed. Name their "
                "new folder, or other labelled photos, with --data DIR."
            )
        return validation
    moved = PhotoSet(root=data, photos=validation.photos)
    return moved if _all_present(moved) else _spread(_others(run, data), most)


def reference_for(model: Method, graph: str, photos: HeldOut) -> Reference:
    """In full FP32: on a GPU, convolutions would otherwise round to TF32."""
    device, parts = choose_device().place, []
    deployed = model.to(device).deploy().eval()

    def single(images: torch.Tensor) -> Tensors:
        # The training model has no heat map, so that output alone is the stripped module's.
        outputs: Tensors = model(images)
        return outputs | {"heatmap": deployed(images)["heatmap"]}

    forward: Callable[..., Tensors] = single
    inputs = [photos.pixels]
    if graph == PAIR_GRAPH:
        forward, inputs = model.forward_pair, [photos.pixels, np.roll(photos.pixels, 1, axis=0)]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for start in range(0, len(photos.labels), _BATCH):
            batch = (torch.from_numpy(pixels[start : start + _BATCH]) for pixels in inputs)
            outputs = forward(*(model.normalise(pixels.to(device)) for pixels in batch))
            parts.append({name: values.cpu().numpy() for name, values in outputs.items()})
    return Reference(inputs, photos.labels, concatenate(parts))


def _all_present(photos: PhotoSet) -> bool:
    """By content: another set of photos may use the same names."""
    paths = {photos.root / photo.path: photo.digest for photo in photos.photos}
    return all(path.is_file() and sha256(path).startswith(digest) for path, digest in paths.items())


def _others(run: Run, data: Path) -> PhotoSet:
    found = find_photos(data)
    found = found.holding(found.split("val") or found.split("train"))
    if unknown := {photo.label for photo in found.photos} - set(run.config.labels):
        raise DataError(
            f"{data} has classes that the run does not know: {', '.join(sorted(unknown))}. "
            "Give the folders the names that the run was trained with."
        )
    spent = {photo.digest for photo in run.photos().photos if photo.split != "val"}
    unseen = [photo for photo in screen(found).photos if photo.digest not in spent]
    if not unseen:
        raise DataError(
            f"{data} has no readable photo, in a class folder, outside the run's training and "
            "test photos. "
            "Name a folder of other labelled photos."
        )
    return found.holding(unseen)


def _spread(photos: PhotoSet, most: int) -> PhotoSet:
    """Taken from each class in turn."""
    seen: Counter[str] = Counter()

    def turn(photo: Photo) -> int:
        seen[photo.label] += 1
        return seen[photo.label]

    return photos.holding(sorted(photos.photos, key=turn)[:most])
