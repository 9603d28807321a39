"""Opening an image by its content, and what decoding it will take."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from fgvc._support.files import open_regular
from fgvc._support.memory import can_allocate
from fgvc.errors import ImageError
from fgvc.images.colour import Pixels
from fgvc.images.pixel_limit import allow_avif, own_pixel_limit
from fgvc.limits import MAX_PIXELS, MAX_SIDE

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | Pixels

JPEG_FORMATS = ("JPEG", "MPO")
# Each format, with the most bytes per pixel that its decoder holds at once. AVIF and HEIF share
# a signature, and only AVIF's reader passes on the files that are not its own.
FORMATS = {"JPEG": 8, "PNG": 5, "WEBP": 17, "AVIF": 17, "HEIF": 17, "TIFF": 13, "BMP": 5, "GIF": 3}
# Pillow passes on whatever a malformed field makes its parsers raise.
DECODER_FAULTS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error),
    *(TypeError, LookupError, ArithmeticError, AssertionError, cv2.error),
)
_LARGEST_THUMBNAIL = 512
# What is often sent by mistake, in place of an image.
_MISTAKES = {
    rb"https?://": "a URL. Download the image, and send its bytes",
    rb"/9j/|iVBORw0K|data:image/": "Base64 text. Decode it, and send the image's bytes",
    rb"(?i)[^\0\n]+\.(jpe?g|png|webp|heic|avif|tiff?|bmp|gif)\Z": (
        "a file's name. Send its bytes: with curl, put @ before the name"
    ),
    rb"%PDF-": "a PDF. Export its photo as a JPEG",
    rb"PK\x03\x04": "a ZIP archive. Unpack it, and use its photos",
    rb"(?is)\s*(<\?xml.*)?<svg": "an SVG drawing. Export it as a PNG",
    rb"(?i)\s*<(!doctype|html|head|\?xml)": "a web page or XML. Download the image itself",
    rb"(?s)....ftyp(isom|mp4|qt|M4V|3gp)|\x1aE\xdf\xa3": "a video. Save one frame as a JPEG",
    rb"\x93NUMPY": "a NumPy file. Save its pixels as a PNG",
    rb"\xef\xbf\xbd|\xc3\xbf\xc3\x98|\xc2\x89PNG|b'\\x": "a file that was read as text. Use bytes",
    rb"\[object \w+\]\Z|undefined\Z": "a JavaScript value as text. Send the File or Blob itself",
}

# Its options are process-wide, so they are left to the program. The defaults decode no extra image.
pillow_heif.register_heif_opener()


@contextmanager
def opened(source: ImageSource) -> Iterator[tuple[Image.Image, BinaryIO | None]]:
    """An image whose header has been read.

    Whatever fails in the block becomes an `ImageError`, or a `MemoryError` if the image is not at
    fault.
    """
    is_path, counts = isinstance(source, str | os.PathLike), [0]
    try:
        with own_pixel_limit(counts), ExitStack() as stack:
            file: BinaryIO | None = None
            if isinstance(source, str | os.PathLike):
                file = stack.enter_context(_open_file(Path(source)))
            elif isinstance(source, bytes | bytearray | memoryview):
                file = io.BytesIO(source)
            image = stack.enter_context(_open(file)) if file else _wrap(source)
            _require_size(image)
            yield image, file
    except (ImageError, Image.DecompressionBombError, *DECODER_FAULTS) as cause:
        if isinstance(cause, DECODER_FAULTS) and _lacked_memory(cause, max(counts)):
            raise MemoryError from cause
        error = _as_image_error(cause)
        raise ImageError(f"{source!s}: {error}" if is_path else str(error), error.code) from cause


def require_image(source: ImageSource) -> None:
    """Raise what decoding would for the header alone."""
    with opened(source):
        pass


def too_many_pixels(limit: int = MAX_PIXELS) -> ImageError:
    return ImageError(
        f"The image has more than {limit / 10**6:g} megapixels, or a side of more than "
        f"{MAX_SIDE:,} pixels. Scale it down.",
        "too_many_pixels",
    )


def too_large_for_memory(source: object, error: MemoryError) -> ImageError:
    path = f"{source!s}: " if isinstance(source, str | os.PathLike) else ""
    detail = f" ({error})" if error.args else ""
    return ImageError(
        f"{path}There is not enough memory to decode the image{detail}. Scale it down, or allow "
        "more memory.",
        "too_many_pixels",
    )


def _open_file(path: Path) -> BinaryIO:
    try:
        return open_regular(path)
    except OSError as error:
        raise ImageError(
            f"The file cannot be read: {error.strerror}.", "unreadable_file"
        ) from error


def _lacked_memory(fault: BaseException, pixels: int) -> bool:
    """Several decoders report an allocation that failed as they report damage."""
    if re.search("cut short|truncated", str(fault)):
        return False
    is_named = re.search("(?i)(out of|insufficient) memory|bad_alloc", str(fault))
    return bool(is_named) or not can_allocate(max(FORMATS.values()) * pixels)


def _as_image_error(error: BaseException) -> ImageError:
    if isinstance(error, ImageError):
        return error
    if isinstance(error, Image.DecompressionBombError):
        return too_many_pixels()
    cause = str(error).strip().rstrip(".") or "it is damaged"
    return ImageError(
        f"The image cannot be decoded: {cause}. Save or copy it again.", "broken_image"
    )


def _open(file: BinaryIO) -> Image.Image:
    if not (start := file.read(512)):
        raise ImageError("The image is empty (0 bytes).", "empty_image")
    try:
        image = Image.open(file, formats=list(FORMATS))
    except UnidentifiedImageError as error:
        if any((accepts := Image.OPEN[name][1]) and accepts(start[:16]) for name in FORMATS):
            raise ValueError("its header is cut short, damaged or of a rare kind") from error
        for pattern, mistake in _MISTAKES.items():
            if re.match(pattern, start):
                message = f"The content is not an image, but {mistake}."
                raise ImageError(message, "not_an_image") from error
        text = "" if re.search(rb"[\0-\x08\x0e-\x1f]", start) else "text, and "
        raise ImageError(
            f"The content is {text}not an image in a supported format. Use JPEG, PNG, WebP, HEIC, "
            "AVIF, TIFF, BMP or GIF.",
            "not_an_image",
        ) from error
    if image.format == "AVIF":
        allow_avif(image)
    if image.format == "TIFF" and max(image.size) < _LARGEST_THUMBNAIL:
        is_preview = image.getexif().get(ExifTags.Base.NewSubfileType) == 1
        if is_preview:
            raise ImageError(
                "Only a thumbnail of this file can be read, as with a camera's RAW files. Export "
                "the photo as a JPEG.",
                "not_an_image",
            )
    return image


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


def _require_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise too_many_pixels()
    if 0 in image.size:
        raise ImageError("The image has no pixels.", "empty_image")
