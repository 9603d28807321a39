"""The seeded validation split."""

import hashlib
import logging
from collections import defaultdict

from fgvc_train.data.photos import PhotoSet
from fgvc_train.errors import DataError

logger = logging.getLogger(__name__)


def hold_out(photos: PhotoSet, fraction: float, seed: int) -> PhotoSet:
    """Move a share of each class's training photos to `val`.

    Photos are drawn by content, so copies stay together, and file names and their order do not
    matter. Each class keeps at least one training photo.
    """
    digests: dict[str, set[str]] = defaultdict(set)
    labels: dict[str, set[str]] = defaultdict(set)
    for photo in photos.split("train"):
        digests[photo.label].add(photo.digest)
        labels[photo.digest].add(photo.label)

    held_out: set[str] = set()
    for members in digests.values():
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        # A photo filed under two classes could not be scored.
        candidates = [digest for digest in members if len(labels[digest]) == 1]
        candidates.sort(key=lambda digest: hashlib.sha256(f"{seed} {digest}".encode()).digest())
        held_out.update(candidates[:count])
    if not held_out:
        raise DataError(
            f"No class in {photos.root} has two different photos, so none can be held out to "
            "check the model. Add more photos."
        )
    return photos.holding(
        photo.model_copy(update={"split": "val"})
        if photo.split == "train" and photo.digest in held_out
        else photo
        for photo in photos.photos
    )


def without_leaks(photos: PhotoSet) -> PhotoSet:
    """A copy of a training photo in `val` or `test` would flatter every score."""
    trained_on = {photo.digest for photo in photos.split("train")}
    leaks = {p.path for p in photos.photos if p.split != "train" and p.digest in trained_on}
    if leaks:
        logger.warning(
            "Left out, as copies of training photos: %d validation or test photo(s) such as %s",
            len(leaks),
            min(leaks),
        )
    return photos.holding(photo for photo in photos.photos if photo.path not in leaks)
