"""A trained method's scores on the test split."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import fgvc
from fgvc._support.files import Record
from fgvc.answers import Answer
from fgvc.bundle import Bundle
from fgvc.bundle.manifest import PAIR_GRAPH
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import unavailable
from fgvc_bench.harness.client import classify_all
from fgvc_bench.harness.serving import running_server
from fgvc_export.checks.stages import results_of
from fgvc_train.data import Photo, PhotoSet
from fgvc_train.data.feed import Feed
from fgvc_train.data.photos import class_numbers
from fgvc_train.engine.device import choose_device
from fgvc_train.engine.evaluation import accuracies
from fgvc_train.run import Run

PARTNER_DRAWS = 10


class Scores(Record):
    weights_sha256: str  # of what was scored
    variant: str = "fp32"  # of all but `int8_correct`
    correct: tuple[bool, ...]  # over HTTP, for each test photo
    own: dict[str, float]  # the training model's top-1, and each branch's
    regions: list[dict[str, Any]]
    pairs: dict[str, float]
    int8_correct: tuple[bool, ...]


def float_variant() -> str:
    """The float variant that is scored."""
    return "fp32" if unavailable("cuda", RuntimeOptions()) else "fp16"


def are_correct(answers: Sequence[Answer], labels: Sequence[str]) -> NDArray[np.bool_]:
    return np.array([answer.label == label for answer, label in zip(answers, labels, strict=True)])


def score(run: Run, bundle: Bundle) -> Scores:
    """Of the method itself, so a glance only finds the subject, and never answers."""
    photos = run.photos()
    test = photos.split("test")
    upload = partial(_upload, photos)
    with running_server(bundle.folder, "--variant", float_variant(), "--no-cascade") as server:
        answers = classify_all(server.url, map(upload, test))
    with fgvc.load(bundle.folder, runtime="cpu", variant="int8", cascade=False) as classifier:
        int8_answers = classifier.classify(map(photos.source, test))
    labels = [photo.label for photo in test]
    device = choose_device()
    model = run.load_model().to(device.place)
    return Scores(
        weights_sha256=bundle.manifest.weights_sha256,
        variant=float_variant(),
        correct=tuple(are_correct(answers, labels).tolist()),
        int8_correct=tuple(are_correct(int8_answers, labels).tolist()),
        own=accuracies(model, Feed(photos, run.config, model.normalise, device).plain("test")),
        regions=_score_regions(photos, answers, bundle),
        pairs=_score_pairs(photos, bundle) if PAIR_GRAPH in bundle.manifest.graphs else {},
    )


def _upload(photos: PhotoSet, photo: Photo) -> Path | bytes:
    """As the training model sees it, without a data set's banner."""
    source = photos.source(photo)
    if not isinstance(source, np.ndarray):
        return photos.root / photo.path
    Image.fromarray(source).save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _score_regions(
    photos: PhotoSet, answers: Sequence[Answer], bundle: Bundle
) -> list[dict[str, Any]]:
    """Each region against the data set's boxes, beside a box of its size in the photo's centre."""
    marked = [(p, a) for p, a in zip(photos.split("test"), answers, strict=True) if p.box]
    names = ("zoom",) * bundle.manifest.glances + bundle.manifest.regions
    if not marked or not names:
        return []
    sizes = np.array([answer.size for _, answer in marked])
    subject = np.array([photo.box for photo, _ in marked])
    rows = []
    for index, name in enumerate(names):
        boxes = np.array([answer.regions[index].box for _, answer in marked], dtype=np.float64)
        half = (boxes[:, 2:] - boxes[:, :2]) / 2
        central = np.hstack([sizes / 2 - half, sizes / 2 + half])
        truth = np.array([photo.parts.get(name, photo.box) for photo, _ in marked])
        rows.append(
            {
                "Region": name,
                "Hits %": _hits(boxes, subject),
                "Central box hits %": _hits(central, subject),
                "IoU": _mean_iou(boxes, truth),
                "Central box IoU": _mean_iou(central, truth),
            }
        )
    return rows


def _area(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    area: NDArray[np.float64] = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)
    return area


def _overlap(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    return _area(np.hstack([np.maximum(first, second)[:, :2], np.minimum(first, second)[:, 2:]]))


def _hits(boxes: NDArray[np.float64], subject: NDArray[np.float64]) -> float:
    return 100 * float((_overlap(boxes, subject) > _area(boxes) / 2).mean())


def _mean_iou(boxes: NDArray[np.float64], truth: NDArray[np.float64]) -> float:
    overlap = _overlap(boxes, truth)
    return float((overlap / (_area(boxes) + _area(truth) - overlap)).mean())


def _score_pairs(photos: PhotoSet, bundle: Bundle) -> dict[str, float]:
    """Partners are drawn without labels or list order, except in the separate two-photo task."""
    test, random = photos.split("test"), np.random.default_rng(0)
    labels = np.array(class_numbers(test, bundle.manifest.labels))

    def top1(
        pairs: NDArray[np.int64], first: NDArray[np.float32], second: NDArray[np.float32]
    ) -> float:
        guesses = np.stack([first.argmax(1), second.argmax(1)], axis=1)
        return 100 * float((guesses == labels[pairs]).mean())

    with fgvc.load(bundle.folder, variant=float_variant(), cascade=False) as classifier:
        served = results_of(classifier, map(photos.source, test))
        pixels = [result.picture.pixels for result in served]

        def paired(pairs: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
            sides = ([pixels[index] for index in side] for side in pairs.T)
            outputs = classifier.runtimes[PAIR_GRAPH].run(*sides)
            return outputs["logits"], outputs["partner_logits"]

        draws = [_pair_up(np.arange(len(test)), random) for _ in range(PARTNER_DRAWS)]
        scores = {
            "Random partner": float(np.mean([top1(pairs, *paired(pairs)) for pairs in draws]))
        }
        same = np.concatenate([_pair_up(members, random) for members in _by_class(test)])
        if len(same):
            first, second = paired(same)
            averaged = classifier.runtime.run(pixels)["logits"][same].mean(1)
            scores["Two photos of one class: paired graph"] = top1(
                same, first + second, first + second
            )
            scores["Two photos of one class: mean of single logits"] = top1(
                same, averaged, averaged
            )
    return scores


def _pair_up(indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[np.int64]:
    return random.permutation(indices)[: len(indices) // 2 * 2].reshape(-1, 2)


def _by_class(photos: Sequence[Photo]) -> list[NDArray[np.int64]]:
    members = defaultdict(list)
    for index, photo in enumerate(photos):
        members[photo.label].append(index)
    return [np.array(indices) for indices in members.values()]
