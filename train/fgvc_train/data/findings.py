"""What a person should know of their photos before a week of training on them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low

from fgvc_train.data.photos import Photo, PhotoSet, Skipped

logger = logging.getLogger(__name__)

_SHOWN = 5
_REASONS_SHOWN = 20
_RARE = 10
_UNEVEN = 5


def report_photos(photos: PhotoSet, balanced: bool) -> None:
    counts = Counter(photo.label for photo in photos.split("train"))
    logger.info(
        "%d training, %d validation and %d test photos.",
        *(len(photos.split(split)) for split in ("train", "val", "test")),
    )
    fewest, typical, most = min(counts.values()), median_low(counts.values()), max(counts.values())
    logger.info("%d classes: %s.", len(counts), some(photos.labels))
    if fewest < most:
        logger.info("A class has %d to %d training photos, typically %d.", fewest, most, typical)
    if most < _RARE:
        logger.warning("No class has %d training photos. More would help the most.", _RARE)
    elif rare := [f"{label} ({n})" for label, n in counts.most_common()[::-1] if n < _RARE]:
        logger.warning("Rare classes, with under %d training photos: %s.", _RARE, some(rare))
    if most >= _UNEVEN * fewest and not balanced:
        logger.warning(
            "The model will favour the large classes. To count all alike, use --balance."
        )
    for split, name in ("val", "validation"), ("test", "test"):
        present = {photo.label for photo in photos.split(split)}  # type: ignore[arg-type]
        if present and (absent := sorted(counts.keys() - present)):
            logger.warning("Classes with no %s photo: %s.", name, some(absent))
    if conflicts := _conflicts(photos.photos):
        logger.warning(
            "%d photo(s) stand under several labels. Keep the right one of each: %s.",
            *(len(conflicts), some(conflicts, "; ")),
        )
    report_skipped(photos.skipped)


def report_skipped(skipped: Iterable[Skipped]) -> None:
    by_reason = defaultdict(list)
    for path, reason in skipped:
        by_reason[reason].append(path)
    commonest = sorted(by_reason.items(), key=lambda entry: -len(entry[1]))
    for reason, paths in commonest[:_REASONS_SHOWN]:
        logger.warning("Skipped %s: %s", some(paths), reason)
    if rest := [path for _, paths in commonest[_REASONS_SHOWN:] for path in paths]:
        logger.warning("Skipped for other reasons: %s", some(rest))


def some(names: Sequence[str], separator: str = ", ") -> str:
    """The first few, with no character that a terminal would obey."""
    shown = separator.join(name if name.isprintable() else repr(name) for name in names[:_SHOWN])
    return shown + (f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else "")


def _conflicts(photos: Iterable[Photo]) -> list[str]:
    paths: dict[str, dict[str, str]] = defaultdict(dict)
    for photo in photos:
        paths[photo.digest].setdefault(photo.label, photo.path)
    return [
        " = ".join(f"{path} ({label})" for label, path in copies.items())
        for copies in paths.values()
        if len(copies) > 1
    ]
