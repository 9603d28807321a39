"""Accuracy when the subject is far away, or anywhere in a wide or a tall photo."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fgvc._support.progress import progress_bar
from fgvc.classifier import Classifier
from fgvc.images import decode, resized
from fgvc.images.colour import Pixels
from fgvc.images.formats import ImageSource
from fgvc.images.framing import Frame
from fgvc_bench.harness.scoring import are_correct
from fgvc_bench.report.sections import Chart, Section
from fgvc_export.checks.statistics import paired_difference
from fgvc_train.data import Photo, PhotoSet


class Version(NamedTuple):
    width: int
    height: int
    # The subject's longer side in pixels. With None, the photo spans the scene's short side.
    subject: int | None = None


VERSIONS = {
    "Far": Version(1500, 1125, subject=300),
    "Wide": Version(2400, 400),
    "Tall": Version(500, 1500),
}
# Where a data set marks no box, its subjects are taken to span this share of the photo.
_USUAL_SUBJECT = 0.6
# The share of a photo's side over which it fades into the background.
_FADE = 0.12
_BACKGROUND_SIDE = 3000


def measure_framing(
    classifier: Classifier, photos: PhotoSet, backgrounds: Sequence[Path]
) -> Section:
    whole = partial(Frame.whole, longest_side=_BACKGROUND_SIDE)
    scenes = [decode(path, whole).pixels for path in backgrounds]
    labels = [photo.label for photo in photos.photos]
    uploads: dict[str, Iterator[ImageSource]] = {"As they are": map(photos.source, photos.photos)}
    uploads |= {name: versions_of(photos, scenes, version) for name, version in VERSIONS.items()}
    rows, correct = list[dict[str, object]](), []
    for name, images in uploads.items():
        with progress_bar() as bar:
            answers = classifier.classify(bar.track(images, len(labels), description=name))
        correct.append(are_correct(answers, labels))
        rows.append(
            {
                "Photos": name,
                "Top-1 %": 100 * float(correct[-1].mean()),
                "Change (95 %)": paired_difference(correct[-1], correct[0]) if rows else "",
                "Unknown %": 100 * float(np.mean([bool(a.unknown) for a in answers])),
                "Full model %": 100 * float(np.mean([a.stage == "full" for a in answers])),
            }
        )
    note = (
        f"{classifier}. Each of {len(labels)} photos is blended into a random part of one of "
        f"{len(scenes)} backgrounds, at a random place. Far: 1500 x 1125 px, with the subject a "
        "fifth of that width. Wide: 6:1. Tall: 1:3."
    )
    chart = Chart(kind="bars", x="Top-1 %", label="Photos")
    return Section(title=f"Framing: {classifier.name}", notes=[note], rows=rows, chart=chart)


def versions_of(photos: PhotoSet, scenes: Sequence[Pixels], version: Version) -> Iterator[bytes]:
    """As JPEGs, the same ones on every call."""
    random = np.random.default_rng(0)
    for number, photo in enumerate(photos.photos):
        scene = _part_of(scenes[number % len(scenes)], version, random)
        pixels = _scaled(decode(photos.source(photo), Frame.whole).pixels, photo, version)
        height, width = pixels.shape[:2]
        top, left = random.integers(np.subtract(scene.shape[:2], (height, width)) + 1)
        opacity = np.outer(_fade(height, version.height), _fade(width, version.width))
        place = scene[top : top + height, left : left + width]
        place[:] = cv2.blendLinear(pixels, place, opacity, 1 - opacity)
        yield simplejpeg.encode_jpeg(scene, 90, colorsubsampling="420")


def _part_of(scene: Pixels, version: Version, random: np.random.Generator) -> Pixels:
    size, room = np.array(version[:2]), np.array(scene.shape[1::-1])
    width, height = (size * min(room / size) * random.uniform(0.5, 1)).astype(int).clip(1)
    left, top = random.integers(room - (width, height) + 1)
    return resized(scene[top : top + height, left : left + width], *version[:2]).copy()


def _scaled(pixels: Pixels, photo: Photo, version: Version) -> Pixels:
    height, width = pixels.shape[:2]
    scale = min(version.width / width, version.height / height)
    if version.subject:
        left, top, right, bottom = photo.box or (0, 0, _USUAL_SUBJECT * max(width, height), 0)
        scale = min(scale, version.subject / max(right - left, bottom - top))
    return resized(pixels, max(1, int(scale * width)), max(1, int(scale * height)))


def _fade(length: int, room: int) -> NDArray[np.float32]:
    """Along one axis. A photo that spans the scene has no seam there to hide."""
    from_edge = np.minimum(np.arange(length), np.arange(length)[::-1])
    ramp = (from_edge / (_FADE * length)).clip(0, 1) if length < room - 1 else np.ones(length)
    return ramp.astype(np.float32)
