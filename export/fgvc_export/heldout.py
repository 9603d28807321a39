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
from fgvc.probes import probe_images
from fgvc.progress import progress_bar
from fgvc.runtimes.base import concatenate
from fgvc_train.augment import random_view
from fgvc_train.config import RunConfig
from fgvc_train.data import PhotoSet, find_photos
from fgvc_train.data.screening import screen
from fgvc_train.device import choose_device
from fgvc_train.errors import DataError
from fgvc_train.methods.base import Method, Tensors

MOST_PHOTOS = 256
MOST_VIEWS = 1024
_VIEWS_EACH = 6
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 4, 8
_BATCH = 8
_GENERATED = 16


class HeldOut(NamedTuple):
    pixels: Pixels  # [N,S,S,3]
    labels: NDArray[np.int64] | None  # None for generated images
    # Of which the pixels are the first few.
    photos: PhotoSet


class Reference(NamedTuple):
    inputs: Sequence[Pixels]  # one batch for each input of a graph
    labels: NDArray[np.int64] | None
    outputs: Outputs


def held_out_photos(config: RunConfig, own: PhotoSet, data: Path | None) -> HeldOut:
    """Generated images stand in for an imported run's, unless `data` names some."""
    photos = _find(config, own, data)
    if not (first := photos.photos[:MOST_PHOTOS]):
        return HeldOut(probe_images(_GENERATED, config.size, config.size), None, photos)
    pixels = [decode(photos.source(photo), config.preprocessing.frame).pixels for photo in first]
    labels = [config.labels.index(photo.label) for photo in first]
    return HeldOut(np.stack(pixels), np.array(labels), photos)


def example_photos(own: PhotoSet, moved_to: Path) -> PhotoSet:
    """A few training photos of each class, or none if they are gone."""
    # By hash, since neighbours in a folder are often shots of one scene.
    shuffled = own.holding(sorted(own.split("train"), key=lambda photo: photo.digest))
    counts = Counter(photo.label for photo in shuffled.photos)
    each = max(_FEWEST_EXAMPLES, min(_MOST_EXAMPLES, MOST_VIEWS // max(len(counts), 1)))
    examples = shuffled.spread(sum(min(count, each) for count in counts.values()))
    for root in own.root, moved_to:
        if _all_present(found := examples.model_copy(update={"root": root})):
            return found
    return own.holding([])


def held_out_views(config: RunConfig, photos: PhotoSet) -> Iterator[tuple[Pixels, int]]:
    """Each photo as it is served and in some random training views, with its label."""
    count, random = min(MOST_VIEWS // len(photos.photos), _VIEWS_EACH), np.random.default_rng(0)
    with progress_bar() as bar:
        for photo in bar.track(photos.photos, description="Judging accuracy"):
            source = photos.source(photo)
            views = [decode(source, config.preprocessing.frame).pixels]
            views += [random_view(source, config, random).pixels for _ in range(count - 1)]
            yield np.stack(views), config.labels.index(photo.label)


def _find(config: RunConfig, own: PhotoSet, data: Path | None) -> PhotoSet:
    """The run's validation photos or, if `data` holds others, those outside its test split."""
    validation = own.holding(own.split("val")).spread(MOST_VIEWS)
    if data is None:
        if not _all_present(validation):
            raise DataError(
                f"The run's held-out photos are gone from {own.root}, or changed. Name their "
                "new folder, or other labelled photos, with --data DIR."
            )
        return validation
    found = find_photos(data)
    moved = found.holding(validation.photos)
    if moved.photos and _all_present(moved):
        return moved
    return _others(config, own, found).spread(MOST_VIEWS)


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
        for start in range(0, len(photos.pixels), _BATCH):
            batch = (torch.from_numpy(pixels[start : start + _BATCH]) for pixels in inputs)
            outputs = forward(*(model.normalise(pixels.to(device)) for pixels in batch))
            parts.append({name: values.cpu().numpy() for name, values in outputs.items()})
    return Reference(inputs, photos.labels, concatenate(parts))


def _all_present(photos: PhotoSet) -> bool:
    """By content: another set of photos may use the same names."""
    paths = {photos.root / photo.path: photo.digest for photo in photos.photos}
    return all(path.is_file() and sha256(path).startswith(digest) for path, digest in paths.items())


def _others(config: RunConfig, own: PhotoSet, found: PhotoSet) -> PhotoSet:
    found = found.holding(found.split("val") or found.split("train"))
    if unknown := {photo.label for photo in found.photos} - set(config.labels):
        raise DataError(
            f"{found.root} has classes that the run does not know: {', '.join(sorted(unknown))}. "
            "Give the folders the names that the run was trained with."
        )
    spent = own.trained_on() | {photo.digest for photo in own.split("test")}
    unseen = [photo for photo in screen(found).photos if photo.digest not in spent]
    if not unseen:
        raise DataError(
            f"{found.root} has no readable, labelled photo outside the run's training and test "
            "photos. Name a folder of other labelled photos."
        )
    return found.holding(unseen)
