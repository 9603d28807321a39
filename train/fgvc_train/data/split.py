"""The seeded validation split."""

import hashlib
from collections import defaultdict

from fgvc_train.data.photos import Photo, PhotoSet, Skipped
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
    already_trained = set(photos.inherited)
    for members in digests.values():
        # A photo filed under two classes could not be scored.
        clear = [digest for digest in members if len(labels[digest]) == 1]
        count = max(0, min(max(1, round(fraction * len(members))), len(clear) - 1))
        candidates = [digest for digest in clear if digest not in already_trained]
        candidates.sort(key=lambda digest: hashlib.sha256(f"{seed} {digest}".encode()).digest())
        held_out.update(candidates[:count])
    if not held_out:
        raise DataError(
            f"No class in {photos.root} has a photo to spare for validation. That takes at least "
            "two different photos, one of which no earlier run was trained on. Add more photos."
        )
    return photos.holding(
        photo.model_copy(update={"split": "val"})
        if photo.split == "train" and photo.digest in held_out
        else photo
        for photo in photos.photos
    )


def without_leaks(photos: PhotoSet) -> PhotoSet:
    """Skip validation and test photos that were trained on, and validation copies of test ones."""
    trained, tested = ({p.digest: p.path for p in photos.split(s)} for s in ("train", "test"))
    already_trained = set(photos.inherited)

    def checked(photo: Photo) -> Photo | Skipped:
        if photo.split != "train" and photo.digest in trained:
            return Skipped(
                photo.path, f"It is a copy of the training photo {trained[photo.digest]}."
            )
        if photo.split == "val" and photo.digest in tested:
            return Skipped(photo.path, f"It is a copy of the test photo {tested[photo.digest]}.")
        if photo.split != "train" and photo.digest in already_trained:
            return Skipped(photo.path, "The run given as --init was trained on it.")
        return photo

    return photos.holding(map(checked, photos.photos))
