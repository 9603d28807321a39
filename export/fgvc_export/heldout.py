"""The photos that export checks and calibrates on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fgvc._support.files import sha256
from fgvc._support.progress import progress_bar
from fgvc.bundle.probes import probe_images
from fgvc.cascade import shrink
from fgvc.images import decode
from fgvc.images.colour import Pixels
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Frame
from fgvc_train.config import RunConfig
from fgvc_train.data import Photo, PhotoSet, find_photos
from fgvc_train.data.augment import glance_frame, random_crop
from fgvc_train.data.photos import class_numbers
from fgvc_train.data.screening import screen
from fgvc_train.errors import DataError

MOST_PHOTOS = 256
MOST_VIEWS = 1024
_VIEWS_EACH = 6
# A view's longer side, in sides of the input: enough to zoom in on a far subject.
_VIEW_SIDES = 8
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 4, 8
_GENERATED = 16


class HeldOut(NamedTuple):
    pixels: Pixels  # [N,S,S,3]
    labels: NDArray[np.int64] | None  # None for generated images
    # Of which the pixels are the first few.
    photos: PhotoSet
    # False for a data set's training split beside an imported run, which has probably learnt it.
    surely_unseen: bool = True


def held_out_photos(
    config: RunConfig, own: PhotoSet, data: Path | None, required: bool = True
) -> HeldOut:
    """Generated images stand in for an imported run's, and for lost ones that are not required."""
    found = find_photos(data) if data else None
    photos = _find(config, own, found, required)
    if not (first := photos.photos[:MOST_PHOTOS]):
        return HeldOut(probe_images(_GENERATED, config.size, config.size), None, photos)
    pixels = [
        decode(
            photos.source(photo), partial(config.preprocessing.frame, subject=photo.subject)
        ).pixels
        for photo in first
    ]
    labels = class_numbers(first, config.labels)
    is_learnt = config.imported_from and found and found.split("test") and not found.split("val")
    return HeldOut(np.stack(pixels), np.array(labels), photos, not is_learnt)


def example_photos(own: PhotoSet, moved_to: Path) -> PhotoSet:
    """A few training photos of each class, as far as they are still there."""
    # By hash, since neighbours in a folder are often shots of one scene.
    shuffled = own.holding(sorted(own.split("train"), key=lambda photo: photo.digest))
    counts = Counter(photo.label for photo in shuffled.photos)
    each = max(_FEWEST_EXAMPLES, min(_MOST_EXAMPLES, MOST_VIEWS // max(len(counts), 1)))
    examples = shuffled.spread(sum(min(count, each) for count in counts.values()))
    digests = {photo.digest for photo in examples.photos}
    for root in dict.fromkeys((own.root, moved_to)):
        readable = screen(examples.model_copy(update={"root": root}))
        if same := [photo for photo in readable.photos if photo.digest in digests]:
            return readable.holding(same)
    return own.holding([])


@dataclass(frozen=True)
class Views:
    """Each held-out photo as it is, and then in some random crops that might be photos too."""

    photos: PhotoSet
    config: RunConfig

    @property
    def each(self) -> int:
        return min(MOST_VIEWS // len(self._chosen), _VIEWS_EACH)

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.array(class_numbers(self._chosen, self.config.labels))

    def images(self) -> Iterator[ImageSource]:
        """The same ones on every call."""
        random = np.random.default_rng(0)
        whole = partial(Frame.whole, longest_side=_VIEW_SIDES * self.config.size)
        with progress_bar() as bar:
            for photo in bar.track(self._chosen, description="Measuring accuracy"):
                yield (source := self.photos.source(photo))
                if self.each > 1:
                    pixels = decode(source, whole).pixels
                    for _ in range(self.each - 1):
                        yield random_crop(pixels, self.config.recipe.flip, random)

    @cached_property
    def _chosen(self) -> tuple[Photo, ...]:
        return self.photos.spread(MOST_VIEWS).photos


def first_stage_photos(held_out: HeldOut, config: RunConfig, size: int) -> HeldOut:
    """As a first stage of that size is given them."""
    if not config.glances or held_out.labels is None:
        return held_out._replace(pixels=np.stack([shrink(p, size) for p in held_out.pixels]))
    photos = held_out.photos
    pixels = [
        decode(photos.source(photo), partial(glance_frame, photo.subject, size)).pixels
        for photo in photos.photos[:MOST_PHOTOS]
    ]
    return held_out._replace(pixels=np.stack(pixels))


def _find(config: RunConfig, own: PhotoSet, found: PhotoSet | None, required: bool) -> PhotoSet:
    """The run's validation photos or, if `found` holds others, those outside its test split."""
    validation = own.holding(own.split("val")).spread(MOST_VIEWS)
    if found is None:
        if _all_present(validation):
            return validation
        if required:
            raise DataError(
                f"The run's held-out photos are gone from {own.root}, or changed. Name their "
                "new folder, or other labelled photos, with --data DIR."
            )
        return own.holding([])
    moved = found.holding(validation.photos)
    if moved.photos and _all_present(moved):
        return moved
    return _others(config, own, found).spread(max(MOST_VIEWS, 5 * len(config.labels)))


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
