"""The seeded validation split."""

import hashlib
from collections import defaultdict

from fgvc_train.data.photos import PhotoSet
from fgvc_train.errors import DataError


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
