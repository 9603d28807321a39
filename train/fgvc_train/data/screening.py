"""Reading every photo once before training, so that a broken one cannot stop it later."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fgvc.errors import ImageError
from fgvc.files import sha256
from fgvc.framing import Preprocessing
from fgvc.images import decode
from fgvc.machine import usable_cores
from fgvc_train.data.photos import Box, Photo, PhotoSet
from fgvc_train.progress import progress_bar

logger = logging.getLogger(__name__)

_THUMBNAIL = Preprocessing(size=16)


def screen(found: PhotoSet) -> PhotoSet:
    """The photos that decode, with their digests and with their parts clipped to them.

    The others are listed with the reason.
    """
    readable = []
    with ThreadPoolExecutor(usable_cores()) as pool, progress_bar() as bar:
        results = pool.map(partial(_inspect, found.root), found.photos)
        for result in bar.track(results, len(found.photos), description="Reading photos"):
            if isinstance(result, Photo):
                readable.append(result)
            else:
                logger.warning("Skipped %s", result)
    return found.holding(readable)


def _inspect(root: Path, photo: Photo) -> Photo | str:
    try:
        picture = decode(root / photo.path, _THUMBNAIL.frame)
    except ImageError as error:
        return str(error)
    parts = _parts_within(photo, picture.width, picture.height)
    return photo.model_copy(update={"digest": sha256(root / photo.path)[:32], "parts": parts})


def _parts_within(photo: Photo, width: int, height: int) -> dict[str, Box]:
    parts = {}
    for name, (x1, y1, x2, y2) in photo.parts.items():
        x1, y1, x2, y2 = max(x1, 0.0), max(y1, 0.0), min(x2, float(width)), min(y2, float(height))
        if x1 < x2 and y1 < y2:
            parts[name] = x1, y1, x2, y2
        else:
            logger.warning(
                "Skipped the box of '%s' in %s: it covers none of the photo's %d x %d pixels.",
                *(name, photo.path, width, height),
            )
    return parts
