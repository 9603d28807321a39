"""Choosing the photos to score a bundle on, and classifying them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fgvc._support.progress import progress_bar
from fgvc.answers import Answer, Heatmap
from fgvc.bundle import Bundle
from fgvc.classifier import Classifier
from fgvc.classify.inputs import find_files
from fgvc.errors import BundleError
from fgvc.images.framing import Box
from fgvc_export.trained_on import read_trained_on
from fgvc_train.data import Photo, PhotoSet, find_photos, only_classes
from fgvc_train.data.findings import report_skipped
from fgvc_train.data.photos import Split
from fgvc_train.data.screening import screen
from fgvc_train.errors import DataError

TOP_K = 5
_BEST_FIRST: tuple[Split, ...] = ("test", "val", "train")


class Outcome(NamedTuple):
    photo: Photo
    answer: str
    probability: float
    rank: int | None  # of the photo's label, if it is among the `TOP_K`
    stage: str
    familiarity: float | None = None
    peak: tuple[float, float] | None = None  # of the heat map, in the photo
    # Where a zoom places the map. It aims at the subject, so even a useless map would often hit.
    map_centre: tuple[float, float] | None = None


def unseen_photos(bundle: Bundle, data: Path, split: Split | None) -> tuple[PhotoSet, list[str]]:
    """The photos that the model was not trained on, and notes for the report."""
    found, manifest = find_photos(data), bundle.manifest
    if manifest.imported_from:  # Those programs train on a photo with its banner.
        found = found.model_copy(update={"banner": 0})
    split = split or next((name for name in _BEST_FIRST if found.split(name)), "test")
    photos = screen(only_classes(found.holding(found.split(split)), manifest.labels))
    trained_on, notes = read_trained_on(bundle), []
    unseen = [photo for photo in photos.photos if not trained_on(photo)] if trained_on else None
    if unseen is None:
        notes.append(
            "This bundle does not list its training photos, so they cannot be left out. If the "
            "data includes any, the scores are too high."
        )
    elif seen := len(photos.photos) - len(unseen):
        notes.append(f"{seen:,} photos that the model was trained on are left out.")
        photos = photos.holding(unseen)
    if split != "test":
        notes.append(
            "These photos are not a test split. Export may have calibrated the bundle on them, so "
            "the scores may be slightly optimistic."
        )
    report_skipped(photos.skipped)
    if photos.skipped:
        notes.append(f"{len(photos.skipped):,} files or folders are skipped; see skipped.csv.")
    if not photos.photos:
        raise DataError(
            f"{data} has no {split} photos to score. Use readable photos that the model was not "
            "trained on, in folders that are named after its classes, such as "
            f"{manifest.labels[0]}/."
        )
    return photos, notes


def classify_photos(classifier: Classifier, photos: PhotoSet) -> list[Outcome]:
    explain, outcomes = any(photo.box for photo in photos.photos), []
    with progress_bar() as bar:
        tracked = bar.track(photos.photos, description="Classifying")
        answers = classifier.classify_each(map(photos.source, tracked), TOP_K, explain)
        for photo, answer in zip(photos.photos, answers, strict=True):
            if not isinstance(answer, Answer):
                raise answer
            ranks = {prediction.label: n for n, prediction in enumerate(answer.predictions, 1)}
            said = answer.label, answer.probability, ranks.get(photo.label), answer.stage
            heatmap, glances = answer.heatmap, classifier.manifest.glances
            peak = _peak(heatmap) if heatmap else None
            centre = Box(*heatmap.box).centre if heatmap and glances else None
            outcomes.append(Outcome(photo, *said, answer.familiarity, peak, centre))
    return outcomes


def classify_unknown(classifier: Classifier, folder: Path) -> list[Answer]:
    """Files that are not readable images are skipped."""
    if not classifier.manifest.detects_unknown:
        raise BundleError(
            f'{classifier.name} is not calibrated, so it cannot flag photos as "unknown". Export '
            "its run again, and add --data DIR if the run has no photos."
        )
    with progress_bar() as bar:
        files = bar.track([file.path for file in find_files([folder])], description="Classifying")
        answers = [a for a in classifier.classify_each(files, 1) if isinstance(a, Answer)]
    if not answers:
        raise DataError(f"{folder} has no readable photo. Pass another folder to --unknown.")
    return answers


def _peak(heatmap: Heatmap) -> tuple[float, float]:
    grid, (x1, y1, x2, y2) = np.array(heatmap.grid), heatmap.box
    down, across = (np.array(np.unravel_index(grid.argmax(), grid.shape)) + 0.5) / grid.shape
    return x1 + across * (x2 - x1), y1 + down * (y2 - y1)
