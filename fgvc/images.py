"""The one path from an image to pixels, for training, export, the library and the server."""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import ceil
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from fgvc.colour import Pixels, flatten, to_srgb
from fgvc.errors import ImageError
from fgvc.framing import Frame

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Pixels
Framing = Callable[[int, int], Frame]

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
MAX_PIXELS = 250_000_000
PADDING = (128, 128, 128)

# Pillow's only size setting is process-wide, and its default refuses a 200 MP phone photo.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# Photos are decoded side by side, so threads within one resize would only compete for the cores.
cv2.setNumThreads(0)

# EXIF orientation -> OpenCV's flip code. From 5 on, a transposition comes first.
_FLIPS: dict[object, int] = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_TRANSPOSED = (5, 6, 7, 8)
# Pillow passes on whatever a malformed field makes its parsers raise.
_DECODER_FAULTS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error),
    *(TypeError, LookupError, ArithmeticError),
)


class Picture(NamedTuple):
    """Upright sRGB pixels [H,W,3], and where in a photo of `width` x `height` they come from."""

    pixels: Pixels
    frame: Frame
    width: int
    height: int


def decode(source: ImageSource, framing: Framing) -> Picture:
    """Cut from an image the frame that `framing` chooses, given its upright width and height."""
    with _opened(source) as (image, file):
        if file is None or image.format not in ("JPEG", "MPO"):
            return _cut(image, framing, None)
        file.seek(0)
        return _cut(image, framing, file.read())


def require_image(source: ImageSource) -> None:
    """Raise what `decode` would for the header alone."""
    with _opened(source):
        pass


@contextmanager
def _opened(source: ImageSource) -> Iterator[tuple[Image.Image, BinaryIO | None]]:
    """An image whose header has been read. Whatever fails in the block becomes an `ImageError`."""
    is_path = isinstance(source, str | os.PathLike)
    try:
        with ExitStack() as stack:
            file: BinaryIO | None = None
            if isinstance(source, str | os.PathLike):
                file = stack.enter_context(_open_file(Path(source)))
            elif isinstance(source, bytes | bytearray | memoryview):
                file = io.BytesIO(source)
            yield stack.enter_context(_open(file)) if file else _wrap(source), file
    except (ImageError, Image.DecompressionBombError, *_DECODER_FAULTS) as cause:
        error = _as_image_error(cause)
        raise ImageError(f"{source!s}: {error}" if is_path else str(error), error.code) from cause


def _open_file(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise ImageError(
            f"The file cannot be read: {error.strerror}.", "unreadable_file"
        ) from error


def _as_image_error(error: BaseException) -> ImageError:
    if isinstance(error, ImageError):
        return error
    if isinstance(error, Image.DecompressionBombError):
        return _too_large()
    return ImageError(
        f"The image cannot be decoded: {error}. Save or copy it again.", "broken_image"
    )


def _open(file: BinaryIO) -> Image.Image:
    if not file.read(1):
        raise ImageError("The image is empty (0 bytes).", "empty_image")
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError as error:
        raise ImageError(
            f"The content is not an image in a supported format. Use {', '.join(FORMATS)}.",
            "not_an_image",
        ) from error


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except _DECODER_FAULTS:
        return None  # Viewers, too, show a photo with damaged EXIF as it is stored.


def _wrap(array: object) -> Image.Image:
    if isinstance(array, Image.Image):
        return array
    if not isinstance(array, np.ndarray):
        given = type(array).__name__
    elif array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        given = f"a {array.dtype} array of shape {list(array.shape)}"
    else:
        return Image.fromarray(array)
    raise ImageError(
        "Expected a path, bytes, a PIL image, or a uint8 array of shape [H,W], [H,W,3] (RGB) or "
        f"[H,W,4], but got {given}.",
        "not_an_image",
    )


def _too_large() -> ImageError:
    return ImageError(
        f"The image has more than {MAX_PIXELS // 10**6} megapixels. Scale it down.",
        "too_many_pixels",
    )


def _cut(image: Image.Image, framing: Framing, jpeg: bytes | None) -> Picture:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
    if 0 in image.size:
        raise ImageError("The image has no pixels.", "empty_image")
    if jpeg is None:
        image.load()  # Loading turns a TIFF upright and removes its tag, so it must come first.
    orientation = _orientation(image)
    width, height = image.size[::-1] if orientation in _TRANSPOSED else image.size
    frame = framing(width, height)

    pixels = flatten(image) if jpeg is None else _decode_jpeg(image, jpeg, _reduction(frame))
    if orientation in _TRANSPOSED:
        pixels = cast(Pixels, cv2.transpose(pixels))
    if orientation in _FLIPS:
        pixels = cast(Pixels, cv2.flip(pixels, _FLIPS[orientation]))

    rows, above, below = _span(frame.top / height, frame.bottom / height, len(pixels), frame.height)
    columns, before, after = _span(
        frame.left / width, frame.right / width, pixels.shape[1], frame.width
    )
    pixels = _resize(
        pixels[rows, columns], frame.width - before - after, frame.height - above - below
    )
    pixels = to_srgb(pixels, image)
    if above or below or before or after:
        padded = cv2.copyMakeBorder(
            pixels, above, below, before, after, cv2.BORDER_CONSTANT, value=PADDING
        )
        pixels = cast(Pixels, padded)
    return Picture(pixels, frame, width, height)


def _reduction(frame: Frame) -> int:
    """The most that a JPEG may shrink while it decodes, keeping at least the frame's detail."""
    spare = min((frame.right - frame.left) / frame.width, (frame.bottom - frame.top) / frame.height)
    return next((factor for factor in (8, 4, 2) if factor <= spare), 1)


def _decode_jpeg(image: Image.Image, content: bytes, reduction: int) -> Pixels:
    if image.mode != "CMYK":
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(
                content,
                min_width=ceil(image.width / reduction),
                min_height=ceil(image.height / reduction),
            )
            return pixels
        except ValueError:
            # simplejpeg is a third faster, but also stops at harmless flaws such as stray bytes
            # between markers. Pillow reads those, and refuses a file that is cut short.
            pass
    image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
    return flatten(image)


def _span(start: float, stop: float, source: int, target: int) -> tuple[slice, int, int]:
    """Along one axis: the pixels inside [start, stop] of 0..1, and the padding at either end."""
    first = min(round(max(start, 0) * source), source - 1)
    last = max(source - round(max(1 - stop, 0) * source), first + 1)
    before = min(int(max(-start, 0) / (stop - start) * target), target - 1)
    after = min(int(max(stop - 1, 0) / (stop - start) * target), target - 1 - before)
    return slice(first, last), before, after


def _resize(pixels: Pixels, width: int, height: int) -> Pixels:
    """Shrinks by area, which does not alias, and enlarges bilinearly."""
    shrunk = min(width, pixels.shape[1]), min(height, pixels.shape[0])
    for size, filter_ in (shrunk, cv2.INTER_AREA), ((width, height), cv2.INTER_LINEAR):
        if size != pixels.shape[1::-1]:
            pixels = cast(Pixels, cv2.resize(pixels, size, interpolation=filter_))
    return np.ascontiguousarray(pixels)
