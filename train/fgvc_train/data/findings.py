"""The summary of a data set, and the warnings about it, that are logged before training."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from statistics import median_low

from fgvc.images.framing import Preprocessing
from fgvc_train.data.photos import Photo, PhotoSet, Skipped

logger = logging.getLogger(__name__)

_SHOWN = 5
_REASONS_SHOWN = 20
_RARE = 10
_UNEVEN = 5
# A crop that shows less of a photo than this, as of one at 16:9, cuts off much of it.
_LEAST_SEEN = 0.45
_MOST_CUT = 0.2


def report_photos(photos: PhotoSet, balanced: bool) -> None:
    counts = Counter(photo.label for photo in photos.split("train"))
    logger.info(
        "The data has %d training, %d validation and %d test photos.",
        *(len(photos.split(split)) for split in ("train", "val", "test")),
    )
    fewest, typical, most = min(counts.values()), median_low(counts.values()), max(counts.values())
    logger.info("There are %d classes: %s.", len(counts), abbreviate(photos.labels))
    if fewest < most:
        logger.info("A class has %d to %d training photos, typically %d.", fewest, most, typical)
    if most < _RARE:
        logger.warning(
            "Every class has fewer than %d training photos. Adding photos is the best way to "
            "improve accuracy.",
            _RARE,
        )
    elif rare := [f"{label} ({n})" for label, n in counts.most_common()[::-1] if n < _RARE]:
        logger.warning(
            "These classes have fewer than %d training photos: %s.", _RARE, abbreviate(rare)
        )
    if most >= _UNEVEN * fewest and not balanced:
        logger.warning(
            "The classes differ a lot in size, so the model will favour the large ones. To give "
            "every class the same weight, use --balance."
        )
    for split, name in ("val", "validation"), ("test", "test"):
        present = {photo.label for photo in photos.split(split)}  # type: ignore[arg-type]
        if present and (absent := sorted(counts.keys() - present)):
            logger.warning("These classes have no %s photo: %s.", name, abbreviate(absent))
    if conflicts := _conflicts(photos.photos):
        logger.warning(
            "%d photo(s) appear under more than one label. Keep only the correct copy: %s.",
            *(len(conflicts), abbreviate(conflicts, "; ")),
        )
    report_skipped(photos.skipped)


def report_cropping(photos: PhotoSet, preprocessing: Preprocessing) -> None:
    if preprocessing.resize != "crop":
        return
    sizes = [photo.size for photo in photos.split("train") if photo.size]
    shares = [prod(preprocessing.frame(*size).box.size) / prod(size) for size in sizes]
    long = [share for share in shares if share < _LEAST_SEEN]
    if len(long) > _MOST_CUT * len(shares):
        logger.warning(
            "--resize crop shows the model only the central square, which is typically %.0f %% of "
            "the photo in %d of the %d training photos. A subject outside it is never seen. To see "
            "the whole photo, use --resize pad, or the default backbone with --resize zoom.",
            *(100 * median_low(long), len(long), len(shares)),
        )


def report_skipped(skipped: Iterable[Skipped]) -> None:
    by_reason = defaultdict(list)
    for path, reason in skipped:
        by_reason[reason].append(path)
    commonest = sorted(by_reason.items(), key=lambda entry: -len(entry[1]))
    for reason, paths in commonest[:_REASONS_SHOWN]:
        logger.warning("Skipped %s: %s", abbreviate(paths), reason)
    if rest := [path for _, paths in commonest[_REASONS_SHOWN:] for path in paths]:
        logger.warning("Skipped for other reasons: %s", abbreviate(rest))


def abbreviate(names: Sequence[str], separator: str = ", ") -> str:
    """The first few names, with control characters escaped."""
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
