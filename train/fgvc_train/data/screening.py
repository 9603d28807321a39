"""Reading every photo once before training, so that a broken one cannot stop it later."""

from collections.abc import Iterator
from itertools import chain

from fgvc._support.files import sha256
from fgvc._support.machine import usable_cores
from fgvc._support.parallel import chunks, map_ahead
from fgvc._support.progress import progress_bar
from fgvc.errors import ImageError
from fgvc.images import Picture, decode
from fgvc.images.formats import require_image, too_large_for_memory
from fgvc_train.data.cache import THUMBNAIL, Copy, PhotoCache
from fgvc_train.data.photos import Photo, PhotoSet, Skipped

_CHUNK = 16
DIGEST_LENGTH = 32


def screen(found: PhotoSet, cache: PhotoCache | None = None) -> PhotoSet:
    """The photos that decode, with their digests and sizes, and their parts clipped to them."""

    def inspect(photos: list[Photo]) -> list[list[Photo | Skipped]]:
        return [list(_inspect(found, photo, cache)) for photo in photos]

    if cache:
        cache.trim()
    cores = usable_cores()
    results = chain.from_iterable(
        map_ahead(inspect, chunks(found.photos, _CHUNK), cores, 2 * cores)
    )
    with progress_bar() as bar:
        tracked = bar.track(results, len(found.photos), description="Reading photos")
        return found.holding(chain.from_iterable(tracked))


def _inspect(found: PhotoSet, photo: Photo, cache: PhotoCache | None) -> Iterator[Photo | Skipped]:
    path = found.root / photo.path
    try:
        require_image(path)  # first, so that a video among the photos is not hashed
        photo = photo.model_copy(update={"digest": sha256(path)[:DIGEST_LENGTH]})
        seen: Copy | Picture
        if cache and photo.split != "test":
            seen = cache.read(found, photo)
        else:
            seen = decode(found.source(photo), THUMBNAIL.frame)
    except ImageError as error:
        yield Skipped(photo.path, str(error).removeprefix(f"{path}: "))
        return
    except MemoryError as error:  # Skipping it would make the run depend on the machine.
        raise too_large_for_memory(path, error) from error
    width, height, parts = seen.width, seen.height, {}
    for name, (x1, y1, x2, y2) in photo.parts.items():
        x1, y1, x2, y2 = max(x1, 0.0), max(y1, 0.0), min(x2, float(width)), min(y2, float(height))
        if x1 < x2 and y1 < y2:
            parts[name] = x1, y1, x2, y2
        else:
            yield Skipped(
                photo.path, f"Its box for '{name}' lies outside the photo. Only the box is skipped."
            )
    yield photo.model_copy(update={"parts": parts, "size": (width, height)})
