"""A JPEG's pixels, and whether a flawed file holds all of them."""

import io
import re
from collections.abc import Iterator
from itertools import product
from math import ceil
from operator import mul

import simplejpeg
from PIL import Image

from fgvc.images.colour import Pixels, flatten

# ITU-T T.81, table B.1. Within a scan's data, only restart markers and stuffed zeros follow 0xFF.
_MARKER = re.compile(rb"\xff[^\0\xff\xd0-\xd7]")
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _FIRST_METADATA = 0xDA, 0xE0
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA)
_MOST_SEGMENTS = 10_000
# A download that broke off may be padded with zeros, which would decode as if they were data.
_MOST_FINAL_ZEROS = 4


def decode_jpeg(image: Image.Image, content: bytes, reduction: int) -> Pixels:
    """`image` is the header of `content`."""
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(
            content,
            colorspace="CMYK" if image.mode == "CMYK" else "RGB",
            min_width=ceil(image.width / reduction),
            min_height=ceil(image.height / reduction),
        )
        if image.mode != "CMYK":  # Pillow knows which of those are stored inverted.
            return pixels
    except ValueError:
        # simplejpeg is a third faster, but also stops at harmless flaws, which Pillow reads.
        image = Image.open(io.BytesIO(_ended(content, image.mode)), formats=["JPEG"])
    image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
    return flatten(image)


def held_bytes(image: Image.Image, content: bytes) -> int:
    """A file of several scans is held whole, as 16-bit coefficients, however far it shrinks."""
    _, across, down, _ = zip(*image.layer, strict=True)  # type: ignore[attr-defined]
    if not image.info.get("progressive") and _first_scans_components(content) == len(across):
        return 0
    samples = sum(map(mul, across, down)) / (max(across) * max(down))  # for each pixel
    return int(2 * samples * image.width * image.height)


def _first_scans_components(content: bytes) -> int:
    position = len(_START)
    for _ in range(_MOST_SEGMENTS):
        if not (marker := _MARKER.search(content, position)):
            break
        start = marker.end()
        if marker[0][1] == _SCAN:
            return int.from_bytes(content[start + 2 : start + 3])
        position = start + int.from_bytes(content[start : start + 2])
    return 0


def _ended(content: bytes, mode: str) -> bytes:
    """With an end marker after its last pixel, which phones leave out of panoramas.

    Pillow would fill in with grey what is missing before that marker, so this raises if any is.
    """
    parts, ends = zip(*_bare_segments(content), strict=True)
    try:
        simplejpeg.decode_jpeg(
            b"".join((*parts, _END)), "CMYK" if mode == "CMYK" else "RGB", min_width=1, min_height=1
        )
    except ValueError as error:  # Only the first flaw is told.
        if re.search("premature end|instead of RST", str(error), re.IGNORECASE):
            raise ValueError("it is cut short") from error
        if "before marker 0xd9" not in str(error):
            return content
    return content[: ends[-1]] + _END


def _bare_segments(content: bytes) -> Iterator[tuple[bytes, int]]:
    """What the pixels depend on, with where each part ends. No flaw of the header is left in it."""
    yield _START, (position := len(_START))
    is_progressive, missing = False, set[tuple[int, int]]()  # of components and coefficients
    for _ in range(_MOST_SEGMENTS):
        if not (marker := _MARKER.search(content, position)):
            raise ValueError("it is cut short")
        if marker[0] == _END:
            return
        code, start = marker[0][1], marker.end()
        position = start + int.from_bytes(content[start : start + 2])
        segment = content[marker.start() : position]
        if code in _SEQUENTIAL + _PROGRESSIVE:
            is_progressive, missing = code in _PROGRESSIVE, set(product(segment[10::3], range(64)))
        if code == _SCAN:
            if not is_progressive:  # These three bytes mean nothing then, and phones write zeros.
                segment = segment[:-3] + bytes([0, 63, 0])
            first, last, bits = segment[-3:]
            if not bits & 0x0F:  # It brings these coefficients' last bit.
                missing -= set(product(segment[5:-3:2], range(first, last + 1)))
            start, position = position, _scan_end(content, position)
            yield segment + content[start:position], position
            if not missing:
                return
        elif code < _FIRST_METADATA:
            yield segment, position
    raise ValueError("it has too many segments")


def _scan_end(content: bytes, start: int) -> int:
    if marker := _MARKER.search(content, start):
        return marker.start()
    return len(content.rstrip(b"\0")) + _MOST_FINAL_ZEROS
