"""Our limit on an image's pixels in place of Pillow's, but only for the images that we open.

Pillow's one setting is process-wide, and its default refuses a 200 MP phone photo. Raising it would
take a program's own protection away. So we wrap the check that Pillow's readers call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from PIL import Image

from fgvc.limits import MAX_PIXELS

_counts: ContextVar[list[int] | None] = ContextVar("counts", default=None)
_pillows_check = Image._decompression_bomb_check


@contextmanager
def own_pixel_limit(counts: list[int]) -> Iterator[None]:
    """`counts` gets the pixels of each image that Pillow is about to allocate."""
    token = _counts.set(counts)
    try:
        yield
    finally:
        _counts.reset(token)


def allow_avif(image: Any) -> None:
    """AVIF's reader alone passes the setting straight to its decoder, which it limits to 45 MP."""
    get_frame, count = image._decoder.get_frame, image.width * image.height
    image._decoder = SimpleNamespace(get_frame=lambda n, limit: get_frame(n, max(limit, count)))


def _check(size: tuple[int, int], **options: Any) -> None:
    if (counts := _counts.get()) is None:
        _pillows_check(size, **options)
    elif size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
    else:
        counts.append(size[0] * size[1])


Image._decompression_bomb_check = _check
