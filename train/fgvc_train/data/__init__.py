"""Labelled photos on disk: recognising their layout, checking them, and splitting them."""

from collections.abc import Collection
from pathlib import Path

from fgvc_train.data import folders, listing
from fgvc_train.data.cache import PhotoCache
from fgvc_train.data.findings import abbreviate, report_skipped
from fgvc_train.data.official import read_official
from fgvc_train.data.parts_csv import with_listed_parts
from fgvc_train.data.photos import Photo, PhotoSet, Skipped
from fgvc_train.data.screening import screen
from fgvc_train.data.spelling import first_near_duplicate, spelling_key
from fgvc_train.data.split import hold_out, without_leaks
from fgvc_train.errors import DataError

__all__ = ["Photo", "PhotoSet", "find_photos", "only_classes", "prepare_photos", "reopen_photos"]

_LAYOUTS = (
    "Put each class's photos in a folder, as DIR/CLASS/photo.jpg, or name a CSV of path,label."
)


def find_photos(data: Path) -> PhotoSet:
    """All that `data` lists or holds, unchecked and with the splits that it came with."""
    if not data.exists():
        raise DataError(f"{data} does not exist. {_LAYOUTS}")
    if data.is_dir():
        found = read_official(data.resolve()) or folders.read(data.resolve())
    else:
        found = listing.read(data.parent.resolve() / data.name)
    return found.holding(with_listed_parts(found.root, found.photos, data))


def prepare_photos(
    data: Path,
    val_fraction: float,
    seed: int,
    cache: PhotoCache | None = None,
    already_trained: Collection[str] = (),
) -> PhotoSet:
    """The readable photos, with a validation split that avoids the digests `already_trained`."""
    found = find_photos(data)
    if twins := first_near_duplicate(found.labels):
        first, second = (next(p.path for p in found.photos if p.label == twin) for twin in twins)
        raise DataError(
            f"In {data}, the class {twins[0]!r} of {first!r} is nearly {twins[1]!r} of {second!r}. "
            "Put them in one folder if they are one class, or else tell them apart by more than "
            "case and spaces."
        )
    found = screen(found, cache)
    if found.photos and not found.labels:
        raise DataError(
            f"{data} has validation or test photos, but no train folder or split with readable "
            "photos. Add one, or name the folder that holds the class folders."
        )
    if len(found.labels) < 2:
        report_skipped(found.skipped)
        raise DataError(
            f"Training needs two classes or more, but {data} has {len(found.labels)} with "
            f"readable photos. {_LAYOUTS}"
        )
    found = found.model_copy(update={"inherited": tuple(sorted(already_trained))})
    found = without_leaks(only_classes(found, found.labels))
    return found if found.split("val") else hold_out(found, val_fraction, seed)


def reopen_photos(data: Path, before: PhotoSet, cache: PhotoCache) -> PhotoSet:
    """The photos that a run began with, in its split, from wherever they are now."""
    found = screen(find_photos(data), cache)
    now = {(photo.path, photo.label, photo.digest, photo.split): photo for photo in found.photos}
    kept, changes = [], []
    for photo in before.photos:
        key = photo.path, photo.label, photo.digest
        twin = now.get((*key, photo.split))
        if not twin and photo.split == "val":  # It was held out.
            twin = now.get((*key, "train"))
        if twin and twin.parts == photo.parts:
            kept.append(twin.model_copy(update={"split": photo.split, "subject": photo.subject}))
        else:
            changes.append(photo.path)
    # What was skipped when the run began is skipped again.
    found = found.model_copy(update={"inherited": before.inherited})
    usable = without_leaks(only_classes(found, found.labels))
    known = {photo.path for photo in before.photos}
    added = [p.path for p in usable.photos if p.path not in known and p.split != "test"]
    if changes or added:
        differences = {"Gone or changed": changes, "New": added}
        raise DataError(
            f"The photos in {data} are not those that the run began with. "
            + "".join(
                f"{kind}: {abbreviate(paths)}. " for kind, paths in differences.items() if paths
            )
            + "Restore them, or train in a new folder."
        )
    return before.model_copy(update={"root": found.root}).holding(kept)


def only_classes(found: PhotoSet, labels: Collection[str]) -> PhotoSet:
    """Skips the photos of other classes, unless one of those looks like a misspelling."""
    known, spellings = set(labels), {spelling_key(label): label for label in labels}
    for stranger in sorted({photo.label for photo in found.photos} - known):
        if twin := spellings.get(spelling_key(stranger)):
            raise DataError(
                f"The class {stranger!r} has no training photos, but {twin!r} has. If they are "
                "one class, spell it alike everywhere."
            )
    return found.holding(
        photo
        if photo.label in known
        else Skipped(photo.path, f"Its class, {photo.label}, has no training photos.")
        for photo in found.photos
    )
